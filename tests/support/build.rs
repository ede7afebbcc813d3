//! Compiles every file in `kernels`, and gives each a module.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    cuda_replay_build::Kernels::new()
        .folder("kernels")
        .compile();
    let mut modules = String::new();
    for entry in fs::read_dir("kernels")? {
        if let Some(stem) = entry?.file_name().to_string_lossy().strip_suffix(".cu") {
            modules += &format!(
                "/// `kernels/{stem}.cu`\npub mod {stem} {{ cuda_replay::include_kernels!({stem:?}); }}\n"
            );
        }
    }
    let out = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    fs::write(Path::new(&out).join("modules.rs"), modules)
}
