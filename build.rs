//! Generates the driver bindings with their asserts, and compiles the kernels.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use cuda_replay_build::abi::Bindings;
use cuda_replay_build::{Kernels, Toolkit, Version};

fn main() -> ExitCode {
    match build() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn build() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=wrapper.h");
    let root = env::var("CARGO_MANIFEST_DIR")?;
    println!("cargo::metadata=include={root}/kernels/include");
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    println!("cargo::rerun-if-env-changed=DOCS_RS");
    println!("cargo::rustc-check-cfg=cfg(snapshot)");
    declare_releases(match env::var_os("DOCS_RS") {
        Some(_) => copy_snapshot(&out)?,
        None => generate(&out)?,
    });
    if env::var_os("CARGO_FEATURE_KERNELS").is_some() {
        compile_kernels()?;
    }
    Ok(())
}

/// Selection is exact only with subnormals and IEEE division. Asking for both overrides a
/// `--use_fast_math` in the environment, but nvcc lets an appended flag of the same name win.
fn compile_kernels() -> Result<(), Box<dyn Error>> {
    let appended = env::var("NVCC_APPEND_FLAGS").unwrap_or_default();
    if let Some(flag) = ["-ftz", "-prec-div"]
        .iter()
        .find(|flag| appended.contains(**flag))
    {
        let advice = "cuda-replay's kernels set it themselves; put it in NVCC_PREPEND_FLAGS";
        return Err(format!("NVCC_APPEND_FLAGS has {flag}, but {advice}").into());
    }
    let mut kernels = Kernels::new();
    kernels.flag("-ftz=false").flag("-prec-div=true");
    Ok(kernels.folder("kernels").try_compile()?)
}

fn generate(out: &Path) -> Result<Version, Box<dyn Error>> {
    let toolkit = Toolkit::find()?;
    let bindings = Bindings::generate(&toolkit, include_str!("wrapper.h"))?;
    bindings.assert_in_c(&mut cc::Build::new(), out)?;
    fs::write(out.join("types.rs"), &bindings.types)?;
    fs::write(out.join("asserts.rs"), bindings.rust_asserts())?;
    fs::write(out.join("functions.rs"), bindings.rust_functions())?;
    Ok(toolkit.version())
}

/// docs.rs has no toolkit. Nothing checks the snapshot, so no program may link with it.
fn copy_snapshot(out: &Path) -> Result<Version, Box<dyn Error>> {
    println!("cargo::rerun-if-changed=snapshot");
    println!("cargo::rustc-link-lib=cuda_replay_was_built_for_documentation__unset_DOCS_RS");
    fs::write(out.join("types.rs"), fs::read("snapshot/types.in")?)?;
    fs::write(out.join("functions.rs"), fs::read("snapshot/functions.in")?)?;
    println!("cargo::rustc-cfg=snapshot");
    Ok(Version(
        fs::read_to_string("snapshot/release")?.trim().parse()?,
    ))
}

/// Sets `cfg(cuda_at_least = "X.Y")` for every release up to the header's.
fn declare_releases(header: Version) {
    println!("cargo::rustc-check-cfg=cfg(cuda_at_least, values(any()))");
    for major in Version::OLDEST_SUPPORTED.major()..=header.major() {
        let last = if major == header.major() {
            header.minor()
        } else {
            9
        };
        for minor in 0..=last {
            println!("cargo::rustc-cfg=cuda_at_least=\"{major}.{minor}\"");
        }
    }
}
