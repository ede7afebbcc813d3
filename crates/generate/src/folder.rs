//! A model's files, in a local folder or on the Hugging Face Hub.

use crate::hub::Snapshot;
use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use std::fs;
use std::path::{Path, PathBuf};

/// Where a model's files are. Those on the Hub are downloaded to its cache when first asked for.
pub struct Folder {
    name: String,
    path: PathBuf,
    hub: Option<Snapshot>,
}

impl Folder {
    /// Opens the folder of that name if there is one, and else the model of that name on the Hub.
    pub fn open(name: &str) -> Result<Self> {
        let (path, hub) = match Path::new(name) {
            path if path.is_dir() => (path.to_owned(), None),
            _ if is_hub_name(name) => {
                let snapshot = Snapshot::open(name).with_context(|| {
                    format!("`{name}` is not a folder, and cannot be fetched from the Hub")
                })?;
                (snapshot.folder(), Some(snapshot))
            }
            _ => bail!("`{name}` is neither a folder nor a Hub name such as OWNER/MODEL"),
        };
        let name = name.to_owned();
        Ok(Self { name, path, hub })
    }

    /// The path of `file`, or `None` if the model has no such file.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        let path = self.path.join(file);
        if let Some(hub) = &self.hub
            && !path.exists()
        {
            hub.download(file)
                .with_context(|| format!("cannot download {file} of {}", self.name))?;
        }
        Ok(path.exists().then_some(path))
    }

    /// The text of `file`, less any byte order mark.
    pub fn text(&self, file: &str) -> Result<Option<String>> {
        let Some(path) = self.find(file)? else {
            return Ok(None);
        };
        let text = fs::read_to_string(path).with_context(|| self.damaged(file))?;
        Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
    }

    /// The contents of the JSON `file`.
    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        let parse = |text: String| serde_json::from_str(&text).with_context(|| self.damaged(file));
        self.text(file)?.map(parse).transpose()
    }

    pub(crate) fn damaged(&self, file: &str) -> String {
        format!("cannot read {file} of {}", self.name)
    }

    pub(crate) fn lacks(&self, file: &str) -> String {
        format!("{} has no {file}", self.name)
    }
}

fn is_hub_name(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/')
        .is_some_and(|(owner, model)| is_word(owner) && is_word(model))
}
