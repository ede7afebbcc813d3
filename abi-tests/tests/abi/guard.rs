//! Compares the toolkit's headers with the reviewed ABI in `abi.lock`.

use std::fs;

use abi_tests::{LOCK_FILE, in_repository};
use cuda_abi::diff::{Change, Kind, Severity, Usage, diff};
use cuda_abi::lock;
use cuda_replay::sys;
use cuda_replay_build::abi::Abi;

use crate::TOOLKIT;

const ACCEPT: &str =
    "Review that, then run `scripts/with-cuda cargo run -p abi-tests --bin accept`.";

fn reviewed() -> Abi {
    lock::read(&in_repository(LOCK_FILE)).unwrap()
}

/// What breaks for the library between the reviewed ABI and another, from the older to the newer.
fn broken_by(other: &Abi) -> Vec<Change> {
    let reviewed = reviewed();
    let usage = Usage::of(&reviewed, &[in_repository("src")]).unwrap();
    let mut changes = match other.version < reviewed.version {
        true => diff(other, &reviewed),
        false => diff(&reviewed, other),
    };
    // The library calls symbols and not names, and would not have compiled if one were gone.
    let is_silent = |change: &Change| !change.removed && change.kind != Kind::Name;
    changes.retain(|change| {
        change.severity == Severity::Breaking && is_silent(change) && usage.includes(change)
    });
    changes
}

#[test]
fn nothing_that_the_library_uses_has_broken() {
    let broken = broken_by(&abi_tests::bindings(&TOOLKIT).unwrap().abi);
    let lines = String::from_iter(broken.iter().map(|change| format!("{change}\n")));
    assert!(
        broken.is_empty(),
        "CUDA {} differs from {LOCK_FILE}:\n{lines}{ACCEPT}",
        TOOLKIT.version()
    );
    // scripts/abi-matrix reads this line.
    let sys::Verified {
        records,
        fields,
        enum_values,
        signatures,
        ..
    } = sys::VERIFIED;
    println!("verified: {records} {fields} {enum_values} {signatures}");
}

#[test]
fn the_guard_sees_a_break_in_what_is_used_and_no_other() {
    let mut abi = reviewed();
    abi.records
        .get_mut("CUDA_TEXTURE_DESC_st")
        .unwrap()
        .layout
        .size += 8;
    assert_eq!(broken_by(&abi), []);
    abi.records
        .get_mut("CUDA_CONDITIONAL_NODE_PARAMS")
        .unwrap()
        .fields[4]
        .offset = 32;
    assert_eq!(broken_by(&abi)[0].item, "CUDA_CONDITIONAL_NODE_PARAMS");
}

#[test]
fn the_lock_file_and_the_snapshot_are_of_the_pinned_release() {
    let read = |path| fs::read_to_string(in_repository(path)).unwrap();
    let (pinned, locked) = (read(".cuda-version"), reviewed().version);
    assert!(
        pinned.starts_with(&format!("{locked}.")),
        "{LOCK_FILE} is of CUDA {locked}, and the pin is {pinned}{ACCEPT}"
    );
    assert_eq!(
        read("snapshot/release").trim(),
        locked.0.to_string(),
        "{ACCEPT}"
    );
}
