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
        let endpoint = env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let agent = AgentBuilder::new()
            .try_proxy_from_env(true)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_read(Duration::from_secs(300))
            .build();
        let cache = Cache::from_env();
        let token = env::var("HF_TOKEN").ok().or_else(|| cache.token());
        Self::open_with(agent, &endpoint, token, &cache, name)
    }

    fn open_with(
        agent: Agent,
        endpoint: &str,
        token: Option<String>,
        cache: &Cache,
        name: &str,
    ) -> Result<Self> {
        let mut snapshot = Self {
            agent,
            token,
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

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{BufRead, BufReader};
    use std::net::TcpListener;
    use std::thread;

    /// Gives each reply to the request that it is paired with, in order, and then goes away.
    fn serve(exchanges: &'static [(&str, &str)]) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        thread::spawn(move || {
            for (request, reply) in exchanges {
                let (mut socket, _) = listener.accept().unwrap();
                let lines = BufReader::new(&socket).lines().map(Result::unwrap);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                assert_eq!(head[0], format!("{request} HTTP/1.1"));
                let reply = reply
                    .replacen('\n', "\nConnection: close\n", 1)
                    .replace('\n', "\r\n");
                write!(socket, "HTTP/1.1 {reply}").unwrap();
            }
        });
        endpoint
    }

    #[test]
    fn only_whole_files_are_kept_and_nothing_is_asked_twice() -> Result<()> {
        let endpoint = serve(&[
            (
                "HEAD /a/b/resolve/main/config.json",
                "200 OK\nX-Repo-Commit: c0\n\n",
            ),
            ("GET /a/b/resolve/c0/absent", "404 Not Found\n\n"),
            ("GET /a/b/resolve/c0/file", "401 Unauthorized\n\n"),
            (
                "GET /a/b/resolve/c0/file",
                "200 OK\nContent-Length: 5\n\nwh",
            ),
            (
                "GET /a/b/resolve/c0/file",
                "200 OK\nContent-Length: 5\n\nwhole",
            ),
        ]);
        let home = tempfile::tempdir()?;
        let cache = Cache::new(home.path().into());
        let open = || Snapshot::open_with(Agent::new(), &endpoint, None, &cache, "a/b");
        let snapshot = open()?;
        let file = snapshot.folder().join("file");
        snapshot.download("absent")?;
        assert!(
            snapshot
                .download("file")
                .unwrap_err()
                .to_string()
                .contains("HF_TOKEN")
        );
        assert!(snapshot.download("file").is_err() && !file.exists());
        snapshot.download("file")?;
        assert_eq!(fs::read_to_string(&file)?, "whole");
        assert_eq!(cache.model("a/b".into()).get("file"), Some(file));
        open()?.download("absent")
    }
}
