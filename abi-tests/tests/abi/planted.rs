//! Plants faults in the bindings, and sees each half of the asserts stop the build and name the item.

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use abi_tests::{WRAPPER, in_repository};
use cuda_replay_build::abi::{Bindings, run_bindgen};

use crate::TOOLKIT;

const PARAMS: &str = "CUDA_CONDITIONAL_NODE_PARAMS";

/// The item that a fault is in, and the first text after its start to replace, and with what.
struct Fault(&'static str, &'static str, &'static str);

const LAYOUT_FAULTS: [Fault; 4] = [
    // A dropped field, two swapped fields of one size, a changed width, and wrong packing.
    Fault(PARAMS, "pub ctx : CUcontext ,", ""),
    Fault(
        PARAMS,
        "pub phGraph_out : * mut CUgraph , pub ctx : CUcontext",
        "pub ctx : CUcontext , pub phGraph_out : * mut CUgraph",
    ),
    Fault(PARAMS, "c_uint", "c_ushort"),
    Fault(PARAMS, "repr (C)", "repr (C , packed (4))"),
];

const SIGNATURE_FAULTS: [Fault; 3] = [
    // A dropped argument, swapped arguments, and the prototype of another version.
    Fault(
        "cuGraphAddNode_v2",
        "dependencyData : * const CUgraphEdgeData ,",
        "",
    ),
    Fault(
        "cuGraphAddNode_v2",
        "phGraphNode : * mut CUgraphNode , hGraph : CUgraph",
        "hGraph : CUgraph , phGraphNode : * mut CUgraphNode",
    ),
    Fault("cuMemAlloc_v2", "usize", "u32"),
];

static SOURCE: LazyLock<String> = LazyLock::new(|| run_bindgen(&TOOLKIT, WRAPPER).unwrap());

fn bindings(source: &str) -> Bindings {
    Bindings::from_rust(&TOOLKIT, WRAPPER, source).unwrap()
}

impl Fault {
    fn planted(&self) -> Bindings {
        let Self(item, right, wrong) = self;
        let start = match SOURCE.find(&format!("struct {item} ")) {
            Some(name) => SOURCE[..name].rfind("# [repr").unwrap(),
            None => SOURCE.find(&format!("fn {item} ")).unwrap(),
        };
        let (before, rest) = SOURCE.split_at(start);
        bindings(&(before.to_owned() + &rest.replacen(right, wrong, 1)))
    }
}

fn c_verdict(bindings: &Bindings) -> Result<(), String> {
    let mut compiler = cc::Build::new();
    compiler
        .target(env!("TARGET"))
        .host(env!("TARGET"))
        .opt_level(0)
        .cargo_metadata(false);
    let scratch = tempfile::tempdir().unwrap();
    bindings
        .assert_in_c(&mut compiler, scratch.path())
        .map_err(|error| error.to_string())
}

/// Builds the library's own `sys/asserts.rs` over these types and asserts.
fn rust_verdict(types: &str, asserts: &str) -> Result<(), String> {
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("planted");
    let manifest = "[package]\nname = 'planted'\nedition = '2024'\n[lib]\npath = 'lib.rs'\n[workspace]\n\
                    [dependencies]\nmemoffset = '0.9'\nstatic_assertions = '1.1'";
    let library = format!(
        "#![allow(warnings)]\n#[path = {:?}] mod asserts;\n{types}",
        in_repository("src/sys/asserts.rs")
    );
    fs::create_dir_all(&folder).unwrap();
    for (name, text) in [
        ("Cargo.toml", manifest),
        ("lib.rs", &library),
        ("asserts.rs", asserts),
    ] {
        fs::write(folder.join(name), text).unwrap();
    }
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["check", "--offline", "--quiet", "--target-dir", "target"]);
    let output = cargo
        .current_dir(&folder)
        .env("OUT_DIR", &folder)
        .output()
        .unwrap();
    match output.status.success() {
        true => Ok(()),
        false => Err(String::from_utf8_lossy(&output.stderr).into_owned()),
    }
}

#[track_caller]
fn assert_stops_at(verdict: Result<(), String>, item: &str) {
    let errors = verdict.expect_err("the fault was not caught");
    assert!(errors.contains(item), "{errors}");
}

#[test]
fn the_c_compiler_stops_at_each_fault() {
    assert_eq!(c_verdict(&bindings(&SOURCE)), Ok(()));
    for fault in LAYOUT_FAULTS.iter().chain(&SIGNATURE_FAULTS) {
        assert_stops_at(c_verdict(&fault.planted()), fault.0);
    }
}

#[test]
fn the_c_compiler_stops_at_the_right_prototype_under_a_retired_symbol() {
    assert_stops_at(
        c_verdict(&Fault("cuMemAlloc_v2", "_v2", "").planted()),
        "cuMemAlloc",
    );
}

#[test]
fn rustc_stops_at_each_fault() {
    let right = bindings(&SOURCE);
    let asserts = right.rust_asserts();
    assert_eq!(rust_verdict(&right.types, &asserts), Ok(()));
    for fault in &LAYOUT_FAULTS {
        assert_stops_at(rust_verdict(&fault.planted().types, &asserts), fault.0);
    }
    for fault @ &Fault(symbol, ..) in &SIGNATURE_FAULTS {
        let mut wrong = fault.planted();
        wrong.abi.functions.get_mut(symbol).unwrap().since = right.abi.functions[symbol].since;
        assert_stops_at(rust_verdict(&right.types, &wrong.rust_asserts()), symbol);
    }
}
