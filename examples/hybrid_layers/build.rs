//! Builds the kernels as a cudarc engine does: PTX to load, and a C launcher to link.

use std::process::Command;

use anyhow::{Result, ensure};

fn main() -> Result<()> {
    let toolkit = cuda_replay_build::Toolkit::find()?;
    let out = std::env::var("OUT_DIR")?;
    for (kind, source, product) in [
        ("-ptx", "cuda/layers.cu", "layers.ptx"),
        ("-lib", "cuda/expert.cu", "libexpert.a"),
    ] {
        println!("cargo::rerun-if-changed={source}");
        let status = Command::new(toolkit.nvcc()?)
            .args([kind, source, "-arch=compute_80", "-Xcompiler=-fPIC", "-o"])
            .arg(format!("{out}/{product}"))
            .status()?;
        ensure!(status.success(), "nvcc failed on {source}");
    }
    println!("cargo::rustc-link-search={out}");
    for folder in ["lib64", "lib"] {
        println!(
            "cargo::rustc-link-search={}",
            toolkit.root().join(folder).display()
        );
    }
    for library in ["static=expert", "cudart_static", "stdc++"] {
        println!("cargo::rustc-link-lib={library}");
    }
    Ok(())
}
