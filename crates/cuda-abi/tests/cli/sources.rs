//! `check` on crates and files as they really come.

use std::fs;

use cuda_abi::MAX_FILE_BYTES;
use cuda_abi::check::{MAX_BRACKET_DEPTH, MAX_EXPRESSION_TOKENS};

use crate::{
    HEADERS, TOOLKIT, assert_clean, assert_unresolved, check, check_path, errors, folder_of,
};

const WRONG: &str = "extern \"C\" {\n    fn cuInit(flags: u64) -> u32;\n}\n";

#[test]
fn modules_includes_and_sibling_crates_are_followed() {
    let folder = folder_of(&[
        ("types/Cargo.toml", "[package]\nname = \"my-types\""),
        ("types/src/lib.rs", "mod a; pub use a::b::*;"),
        ("types/src/a.rs", "pub mod b;"),
        ("types/src/a/b/mod.rs", r#"include!("../../width.in");"#),
        ("types/src/width.in", "pub type Flags = u64;"),
        ("app/Cargo.toml", "[package]\nname = \"app\""),
        (
            "app/src/main.rs",
            r#"#[path = "x/y.rs"] mod ffi; #[cfg(any())] mod off; use my_types::Flags;"#,
        ),
        (
            "app/src/x/y.rs",
            r#"extern "C" { fn cuInit(flags: super::Flags) -> u32; }"#,
        ),
        ("app/src/off.rs", WRONG),
        ("app/target/CACHEDIR.TAG", ""),
        ("app/target/generated.rs", WRONG),
    ]);
    let report = check_path(folder.path());
    assert_eq!(errors(&report), ["cuInit"]);
    assert!(report.findings[0].location.file.ends_with("y.rs") && report.unresolved.is_empty());
}

#[test]
fn one_file_sees_its_crates_names_and_none_of_its_faults() {
    let folder = folder_of(&[
        ("Cargo.toml", "[package]\nname = \"app\""),
        ("src/lib.rs", &format!("mod ffi; type Flags = u32; {WRONG}")),
        (
            "src/ffi.rs",
            r#"extern "C" { fn cuInit(flags: crate::Flags) -> u32; }"#,
        ),
    ]);
    let report = check_path(&folder.path().join("src/ffi.rs"));
    assert_eq!(
        (
            report.checked.functions,
            report.findings.len(),
            report.unresolved.len()
        ),
        (1, 0, 0)
    );
}

#[test]
fn a_file_brings_its_modules_with_it() {
    let folder = folder_of(&[("lib.rs", "mod ffi;"), ("ffi.rs", WRONG)]);
    assert_eq!(
        errors(&check_path(&folder.path().join("lib.rs"))),
        ["cuInit"]
    );
}

#[test]
fn the_feature_named_for_the_headers_release_is_on() {
    let ours = TOOLKIT.version().0;
    let right = WRONG.replace("u64", "u32");
    assert_clean(&format!(
        r#"#[cfg(feature = "cuda-{ours}")] {right} #[cfg(feature = "cuda-11040")] {WRONG}"#
    ));
    assert_eq!(
        check(&format!(r#"#[cfg(feature = "cuda-11040")] {WRONG}"#)).written_for,
        ["11.4"]
    );
}

#[test]
fn other_features_are_all_checked_unless_they_are_given() {
    let gated = format!(r#"#[cfg(feature = "gpu")] {WRONG}"#);
    let folder = folder_of(&[("ffi.rs", &gated)]);
    let with = |features: Option<&[String]>| {
        HEADERS
            .check(&[folder.path().to_owned()], features)
            .unwrap()
            .errors()
    };
    assert_eq!(
        [
            with(None),
            with(Some(&["gpu".into()])),
            with(Some(&["cpu".into()]))
        ],
        [1, 1, 0]
    );

    let twins = format!(
        r#"{gated} #[cfg(not(feature = "gpu"))] {}"#,
        WRONG.replace("u64", "u32")
    );
    assert_unresolved(&twins, "cuInit", "its twin");
}

#[test]
fn a_bom_crlf_and_a_shebang_change_nothing() {
    let finding = |source: &str| {
        let finding = check(source).findings.remove(0);
        (
            finding.location.line,
            finding.location.column,
            finding.declared,
        )
    };
    let plain = format!("// é\n{WRONG}");
    assert_eq!(
        finding(&format!("\u{feff}{}", plain.replace('\n', "\r\n"))),
        finding(&plain)
    );
    assert_eq!(
        finding(&format!("#!/usr/bin/env cargo\n{WRONG}")),
        finding(&plain)
    );
}

#[test]
fn a_file_that_cannot_be_checked_is_named_and_the_rest_still_are() {
    let many = |text: &str| text.repeat(100_000);
    for (source, phrase) in [
        ("\nfn broken( {".to_owned(), "line 2"),
        ("// A\rfn f() {}\r".to_owned(), "CR alone"),
        ("struct 5;".to_owned(), "line 1, column 8"),
        (
            format!("type T = {}u8{};", many("("), many(")")),
            "brackets nest",
        ),
        (format!("type T = {}u8;", many("*mut ")), "over the limit"),
        (
            format!("type T = {}u8{};", many("Map<u8, "), many(">")),
            "over the limit",
        ),
        (
            format!("const N: u8 = 1{};", many(" + 1")),
            "over the limit",
        ),
        (
            format!("fn f() {{ {} 1 }}", many("|a, b| ")),
            "over the limit",
        ),
        (" ".repeat(MAX_FILE_BYTES as usize + 1), "32 MiB"),
    ] {
        let report = check_path(folder_of(&[("bad.rs", &source), ("good.rs", WRONG)]).path());
        assert_eq!(errors(&report), ["cuInit"]);
        let unreadable = &report.unreadable[0];
        assert!(
            unreadable.file.ends_with("bad.rs") && unreadable.reason.contains(phrase),
            "{unreadable:?}"
        );
    }
    let folder = folder_of(&[]);
    fs::write(folder.path().join("latin1.rs"), b"// caf\xe9").unwrap();
    assert!(
        check_path(folder.path()).unreadable[0]
            .reason
            .contains("UTF-8")
    );
}

#[test]
fn input_just_inside_the_limits_is_checked() {
    let (depth, length) = (MAX_BRACKET_DEPTH - 1, MAX_EXPRESSION_TOKENS - 16);
    assert_clean(&format!(
        "const CU_EVENT_DEFAULT: u32 = {}0{};",
        "(".repeat(depth),
        ")".repeat(depth)
    ));
    assert_clean(&format!(
        "const CU_EVENT_DEFAULT: u32 = {}0;",
        "-".repeat(length)
    ));
    assert_clean(&format!(
        "type CUstream = *mut u8; type T = {}u8;",
        "&".repeat(length)
    ));
}

#[test]
fn a_long_flat_list_is_no_deep_expression() {
    let (array, table) = ("1 << 2, ".repeat(10_000), "NAME 1 ".repeat(10_000));
    assert_clean(&format!(
        "type CUdevice = i32; const A: [u8; 10000] = [{array}]; table! {{ {table} }}"
    ));
}

#[test]
fn definitions_that_double_at_each_step_are_worked_out_once() {
    let steps = (1..60).map(|n| {
        let m = n - 1;
        format!("const C{n}: u32 = C{m} & C{m}; #[repr(C)] union U{n} {{ a: U{m}, b: U{m} }}")
    });
    assert_clean(&format!(
        "const C0: u32 = 1; type U0 = u32; {}
        const CU_STREAM_NON_BLOCKING: u32 = C59;
        #[repr(C)] struct CUmemLocation {{ kind: U59, id: i32 }}",
        String::from_iter(steps)
    ));
}
