//! The library behind the `cuda-abi` command: lock files, the changes between CUDA releases, and a
//! check of hand-written Rust FFI against the headers.

pub mod check;
pub mod diff;
pub mod headers;
pub mod lock;
mod members;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use walkdir::{DirEntry, WalkDir};

/// The largest source or lock file that is read.
pub const MAX_FILE_BYTES: u64 = 32 << 20;

/// A file's text as rustc reads it: with no byte-order mark, and LF for CRLF.
fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(MAX_FILE_BYTES + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "it is over the limit of {} MiB",
        MAX_FILE_BYTES >> 20
    );
    let text = String::from_utf8(bytes).context("it is not UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// `path` if it is a file, or else the Rust files under it, outside hidden and build folders.
fn rust_files(path: &Path) -> Result<Vec<PathBuf>> {
    let is_source = |entry: &DirEntry| {
        let hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        entry.depth() == 0 || !(hidden || entry.path().join("CACHEDIR.TAG").exists())
    };
    let mut files = Vec::new();
    for entry in WalkDir::new(path)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(is_source)
    {
        let entry = entry?;
        let is_rust = entry
            .path()
            .extension()
            .is_some_and(|ending| ending == "rs");
        if entry.path().is_file() && (is_rust || entry.depth() == 0) {
            files.push(entry.into_path());
        }
    }
    ensure!(!files.is_empty(), "{} holds no Rust file", path.display());
    Ok(files)
}
