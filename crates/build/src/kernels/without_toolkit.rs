//! Preprocesses with the host compiler alone, for documentation built where there is no nvcc.

use super::{KernelError, read, run, write};
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Expands the macros of `source` and of its own headers. Other headers are left out.
pub fn preprocess(
    source: &Path,
    includes: &[PathBuf],
    scratch: &Path,
) -> Result<String, KernelError> {
    let mut text = String::new();
    inline(source, includes, &mut HashSet::new(), &mut text)?;
    write(scratch, &text)?;
    Ok(run(Command::new("c++")
        .args(["-E", "-P", "-w", "-x", "c++"])
        .arg(scratch))?
    .stdout)
}

fn inline(
    file: &Path,
    includes: &[PathBuf],
    seen: &mut HashSet<PathBuf>,
    text: &mut String,
) -> Result<(), KernelError> {
    if !seen.insert(file.canonicalize().map_err(KernelError::io(file))?) {
        return Ok(());
    }
    for line in read(file)?.trim_start_matches('\u{feff}').lines() {
        let directive = line.trim_start().strip_prefix('#').map(str::trim_start);
        if let Some(name) = directive.and_then(|directive| directive.strip_prefix("include")) {
            let name = name.split(['"', '<', '>']).nth(1).unwrap_or_default();
            let folders = file
                .parent()
                .into_iter()
                .chain(includes.iter().map(PathBuf::as_path));
            if let Some(header) = folders
                .map(|folder| folder.join(name))
                .find(|h| h.is_file())
            {
                inline(&header, includes, seen, text)?;
            }
        } else if !directive.is_some_and(|directive| directive.starts_with("pragma")) {
            text.extend([line, "\n"]);
        }
    }
    Ok(())
}
