//! Compiles the kernels and generates their launchers.

use cuda_replay_build::{Kernels, Toolkit};

fn main() {
    Kernels::new()
        .folder("kernels")
        .flag("--ftz=true")
        .compile();
    // The last place in which to look for cuBLAS at run time.
    if let Ok(toolkit) = Toolkit::find() {
        println!(
            "cargo::rustc-env=BUILD_TOOLKIT={}",
            toolkit.root().display()
        );
    }
}
