//! Accepts the toolkit's ABI as the reviewed one: rewrites the lock file, and the snapshot that
//! documentation builds use where there is no toolkit.

use std::fs;

use abi_tests::{LOCK_FILE, in_repository};
use cuda_replay_build::Toolkit;

fn main() -> anyhow::Result<()> {
    let toolkit = Toolkit::find()?;
    let bindings = abi_tests::bindings(&toolkit)?;
    for (path, text) in [
        (LOCK_FILE, cuda_abi::lock::write(&bindings.abi)),
        ("snapshot/release", format!("{}\n", toolkit.version().0)),
        ("snapshot/functions.in", bindings.rust_functions()),
        ("snapshot/types.in", bindings.types),
    ] {
        fs::write(in_repository(path), text)?;
        println!("wrote {path} for CUDA {}", toolkit.version());
    }
    Ok(())
}
