//! What the command prints, and how it exits.

use std::process::Command;

use serde_json::Value;

use crate::diff::LOCK;
use crate::{TOOLKIT, folder_of};

/// The exit status, and all that was printed.
fn run(files: &[(&str, &str)], arguments: &[&str]) -> (i32, String) {
    let folder = folder_of(files);
    let mut command = Command::new(env!("CARGO_BIN_EXE_cuda-abi"));
    let output = command
        .args(arguments)
        .current_dir(&folder)
        .output()
        .unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn check_finds_the_faults_of_a_real_engine_and_none_once_they_are_mended() {
    let files = [
        ("wrong.rs", include_str!("cases/graph_wrong.rs")),
        ("right.rs", include_str!("cases/graph_right.rs")),
    ];
    let faults = |file| {
        let (status, text) = run(&files, &["check", "--format", "json", file]);
        let report: Value = serde_json::from_str(&text).unwrap();
        let lines = report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .map(|finding| finding["line"].as_u64().unwrap());
        (status, Vec::from_iter(lines))
    };
    assert_eq!(faults("wrong.rs"), (1, vec![9, 13, 22, 24, 26, 28, 30]));
    // The mended file has CUDA 13's `cudaGraphAddNode`.
    let expected = if TOOLKIT.version().major() >= 13 {
        (0, vec![])
    } else {
        (1, vec![20])
    };
    assert_eq!(faults("right.rs"), expected);
}

#[test]
fn a_finding_reads_like_rustcs() {
    let source = "extern \"C\" {\n    fn cuInit(flags: u64) -> u32;\n}";
    let (_, text) = run(&[("my ffi.rs", source)], &["check", "my ffi.rs"]);
    let expected = format!(
        "error: `cuInit` does not match CUDA {}
 --> my ffi.rs:2:8
  |
2 |     fn cuInit(flags: u64) -> u32;
  |        ^^^^^^        ^^^ the header has `c_uint`
  |
  = note: the header has `CUresult cuInit(unsigned int Flags)`
  = help: declare it as `fn cuInit(Flags: c_uint) -> CUresult`
",
        TOOLKIT.version()
    );
    assert!(text.starts_with(&expected), "{text}");
}

#[test]
fn what_cannot_run_exits_2_and_names_the_cause() {
    let files = [("broken.rs", "fn"), ("empty/notes.txt", "")];
    for (arguments, phrase) in [
        (&["check", "broken.rs"][..], "not checked: broken.rs"),
        (&["check", "absent.rs"], "absent.rs"),
        (&["check", "empty"], "holds no Rust file"),
        (&["check", "--toolkit", "empty", "broken.rs"], "no cuda.h"),
        (&["diff", "broken.rs"], "lock file broken.rs"),
        (&["verify", "--driver", "./absent.so"], "absent.so"),
    ] {
        let (status, text) = run(&files, arguments);
        assert!(
            status == 2 && text.contains(phrase),
            "{arguments:?}: {text}"
        );
    }
}

#[test]
fn diff_exits_1_on_a_breaking_change_alone() {
    let windows = format!(
        "\u{feff}{}",
        LOCK.replace("MAX 2", "MAX 3").replace('\n', "\r\n")
    );
    let files = [
        ("old", LOCK),
        ("grown", &windows),
        ("broken", &LOCK.replace("FAST 1", "FAST 0")),
    ];
    assert_eq!(run(&files, &["diff", "old", "grown"]).0, 0);
    let (status, text) = run(&files, &["diff", "old", "broken"]);
    assert!(
        status == 1 && text.contains("CU_MODE_FAST: was 1, is 0"),
        "{text}"
    );
}

#[test]
fn a_toolkits_lock_file_equals_its_include_folder() {
    let (_, lock) = run(&[], &["lock"]);
    let (status, text) = run(
        &[("abi.lock", &lock)],
        &[
            "diff",
            "abi.lock",
            TOOLKIT.include_dirs()[0].to_str().unwrap(),
        ],
    );
    assert!(
        status == 0 && text.ends_with("0 added, 0 compatible, 0 breaking\n"),
        "{text}"
    );
}

#[test]
fn verify_prints_the_headers_release_and_the_driver() {
    let (status, text) = run(&[], &["verify"]);
    let release = format!("CUDA {}", TOOLKIT.version());
    assert!(
        status == 0
            && [&*release, " signatures", "driver"]
                .iter()
                .all(|part| text.contains(part)),
        "{text}"
    );
}

#[test]
#[cfg(unix)]
fn verify_lists_what_a_driver_lacks_and_fails_on_an_address_of_another_version() {
    let folder = folder_of(&[("driver.c", include_str!("cases/driver.c"))]);
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o", "driver.so", "driver.c"]);
    assert!(compiler.current_dir(&folder).status().unwrap().success());
    let driver = folder.path().join("driver.so");
    let (status, text) = run(&[], &["verify", "--driver", driver.to_str().unwrap()]);
    assert_eq!(status, 1, "{text}");
    for line in [
        "for CUDA 12.4",
        "lacks     cuGraphAddNode_v2 (CUDA 12.3)",
        "WRONG     cuMemFree_v2",
        "3 of 4 confirmed",
    ] {
        assert!(text.contains(line), "{text}");
    }
}
