//! The command and its library, on the real headers.

mod command;
mod declarations;
mod diff;
mod loaders;
mod sources;

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use cuda_abi::check::{Headers, Level, Report};
use cuda_replay_build::Toolkit;
use tempfile::TempDir;

static TOOLKIT: LazyLock<Toolkit> = LazyLock::new(|| Toolkit::find().unwrap());
static HEADERS: LazyLock<Headers> = LazyLock::new(|| Headers::read(&TOOLKIT).unwrap());

fn folder_of(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::Builder::new()
        .prefix("a crate ")
        .tempdir()
        .unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    folder
}

fn check_path(path: &Path) -> Report {
    HEADERS.check(&[path.to_owned()], None).unwrap()
}

fn check(source: &str) -> Report {
    check_path(folder_of(&[("ffi.rs", source)]).path())
}

fn errors(report: &Report) -> Vec<&str> {
    let errors = report
        .findings
        .iter()
        .filter(|finding| finding.level == Level::Error);
    errors
        .map(|finding| finding.location.item.as_str())
        .collect()
}

/// Asserts that something was compared, and that nothing is wrong or in doubt.
#[track_caller]
fn assert_clean(source: &str) {
    let report = check(source);
    let is_clean =
        report.findings.is_empty() && report.unresolved.is_empty() && report.unreadable.is_empty();
    assert!(
        is_clean && report.checked != Default::default(),
        "{source}\n{}",
        report.render(false)
    );
}

/// Asserts that `item` is the one fault, and that its finding says `phrase`.
#[track_caller]
fn assert_fault(source: &str, item: &str, phrase: &str) {
    let report = check(source);
    let text = report.render(false);
    assert!(
        errors(&report) == [item] && text.contains(phrase),
        "{source}\n{text}"
    );
}

/// Asserts that nothing is a fault, and that `item` is listed with a reason that says `phrase`.
#[track_caller]
fn assert_unresolved(source: &str, item: &str, phrase: &str) {
    let report = check(source);
    let is_listed = report
        .unresolved
        .iter()
        .any(|entry| entry.location.item == item && entry.reason.contains(phrase));
    assert!(
        is_listed && report.findings.is_empty(),
        "{source}\n{}",
        report.render(false)
    );
}
