//! Reads a toolkit's headers into the ABI model.

use std::{fs, thread};

use anyhow::Result;
use cuda_replay_build::Toolkit;
use cuda_replay_build::abi::{Abi, Bindings};

/// Which headers to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Apis {
    /// `cuda.h`, which cuda-replay binds.
    Driver,
    /// `cuda_runtime_api.h` as well.
    DriverAndRuntime,
}

/// What a C program sees of the toolkit's headers.
pub fn read(toolkit: &Toolkit, apis: Apis) -> Result<Abi> {
    parse(toolkit, apis, "")
}

/// What a C program sees, and then everything that the libraries export: retired symbols and
/// those for the per-thread stream too.
pub(crate) fn read_public_and_exported(toolkit: &Toolkit) -> Result<(Abi, Abi)> {
    let internal = "#define __CUDA_API_VERSION_INTERNAL\n#define __CUDA_API_VERSION_INTERNAL_ODR\n";
    thread::scope(|scope| {
        let exported = scope.spawn(|| parse(toolkit, Apis::DriverAndRuntime, internal));
        let public = read(toolkit, Apis::DriverAndRuntime)?;
        let exported = exported
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Ok((public, exported?))
    })
}

fn parse(toolkit: &Toolkit, apis: Apis, prelude: &str) -> Result<Abi> {
    let mut wrapper = format!("{prelude}#include <cuda.h>\n#include <cudaTypedefs.h>\n");
    if apis == Apis::DriverAndRuntime {
        wrapper += "#include <cuda_runtime_api.h>\n";
    }
    let spare = tempfile::tempdir()?;
    let crt = spare.path().join("crt");
    fs::create_dir(&crt)?;
    fs::write(crt.join("host_defines.h"), include_str!("host_defines.h"))?;
    let toolkit = toolkit.clone().with_include_dir(spare.path());
    Ok(Bindings::generate(&toolkit, &wrapper)?.abi)
}
