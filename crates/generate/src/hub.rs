//! Downloads into the Hugging Face Hub's usual cache.
//!
//! hf-hub's blocking client is not used: it reads a file's commit from a ranged GET, which mirrors
//! do not all answer as they do a HEAD.

use anyhow::{Context, Result};
use hf_hub::{Cache, Repo};
use indicatif::{ProgressBar, ProgressStyle};
use std::env;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::time::Duration;
use ureq::{Agent, AgentBuilder, RedirectAuthHeaders, Request};

const PROGRESS: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

/// One commit of a model: the one in the cache, or else the Hub's newest.
pub struct Snapshot {
    agent: Agent,
    token: Option<String>,
    /// The address of the model's files, less the revision and the name.
    url: String,
    /// The model's folder in the cache.
    root: PathBuf,
    commit: String,
}

impl Snapshot {
    pub fn open(name: &str) -> Result<Self> {
        let cache = Cache::from_env();
        let endpoint = env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let mut snapshot = Self {
            agent: AgentBuilder::new()
                .try_proxy_from_env(true)
                .redirect_auth_headers(RedirectAuthHeaders::SameHost)
                .timeout_read(Duration::from_secs(300))
                .build(),
            token: env::var("HF_TOKEN").ok().or_else(|| cache.token()),
            url: format!("{}/{name}/resolve", endpoint.trim_end_matches('/')),
            root: cache.path().join(Repo::model(name.into()).folder_name()),
            commit: "main".into(),
        };
        snapshot.commit = match fs::read_to_string(snapshot.root.join("refs/main")) {
            Ok(commit) => commit.trim().to_owned(),
            Err(_) => {
                let response = snapshot
                    .request("HEAD", "config.json")
                    .call()
                    .map_err(describe)?;
                let is_hash = |commit: &&str| commit.bytes().all(|byte| byte.is_ascii_hexdigit());
                let commit = response
                    .header("x-repo-commit")
                    .filter(is_hash)
                    .context("the Hub names no commit")?;
                cache.model(name.into()).create_ref(commit)?;
                commit.to_owned()
            }
        };
        Ok(snapshot)
    }

    pub fn folder(&self) -> PathBuf {
        self.root.join("snapshots").join(&self.commit)
    }

    /// Puts `file` in the folder, unless the model has none.
    pub fn download(&self, file: &str) -> Result<()> {
        // The cache remembers absent files too, so that a second run needs no network.
        let absent = self.root.join(".no_exist").join(&self.commit);
        if absent.join(file).exists() {
            return Ok(());
        }
        let response = match self.request("GET", file).call() {
            Err(ureq::Error::Status(404, _)) => {
                fs::create_dir_all(&absent)?;
                return Ok(fs::write(absent.join(file), "")?);
            }
            response => response.map_err(describe)?,
        };
        let length = response
            .header("content-length")
            .and_then(|length| length.parse().ok());
        let bar = ProgressBar::new(length.unwrap_or(0))
            .with_style(ProgressStyle::with_template(PROGRESS)?)
            .with_message(file.to_owned());

        // Never truncated: another process that is downloading it writes the same bytes.
        let (partial, whole) = (
            self.folder().join(format!("{file}.incomplete")),
            self.folder().join(file),
        );
        fs::create_dir_all(self.folder())?;
        let mut out = BufWriter::with_capacity(
            1 << 20,
            File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(&partial)?,
        );
        io::copy(&mut bar.wrap_read(response.into_reader()), &mut out)?;
        out.flush()?;
        match fs::rename(partial, &whole) {
            Err(error) if !whole.exists() => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn request(&self, method: &str, file: &str) -> Request {
        let request = self
            .agent
            .request(method, &format!("{}/{}/{file}", self.url, self.commit));
        match &self.token {
            Some(token) => request.set("Authorization", &format!("Bearer {token}")),
            None => request,
        }
    }
}

fn describe(error: ureq::Error) -> anyhow::Error {
    match error {
        ureq::Error::Status(401 | 403, _) => {
            anyhow::anyhow!("{error}: check the name; a gated model needs HF_TOKEN")
        }
        _ => anyhow::anyhow!("{error}"),
    }
}
