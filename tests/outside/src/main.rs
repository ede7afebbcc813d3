//! A dependent crate with a kernel of its own, and its own choice of cudarc's features.

use std::error::Error;
use std::process::ExitCode;

use cuda_replay::{Device, LaunchConfig, Replayer};

mod advance {
    cuda_replay::include_kernels!("advance");
}

/// Tells scripts/check-packages that the program started, and found no GPU.
const NO_GPU: u8 = 3;

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let device = match Device::new(0) {
        Ok(device) => device,
        Err(error) => {
            eprintln!("{error}");
            return Ok(NO_GPU.into());
        }
    };
    let kernels = advance::Kernels::load(&device)?;
    let theirs = cudarc::driver::CudaContext::new(0)?.default_stream();
    // SAFETY: cudarc's stream is dropped last.
    let mut stream = unsafe { cuda_replay_cudarc::stream(&theirs) }?;
    let mut sums = stream.zeros::<u32>(32)?;
    let mut replayer = Replayer::new();
    for position in 0..100 {
        // SAFETY: the kernel checks its index.
        replayer.run(&mut stream, |q| unsafe {
            kernels.advance(q, LaunchConfig::new(1, 32), &mut sums, position)
        })?;
    }
    assert_eq!(stream.read(&sums)?, [4950; 32]);
    println!("{:?}", replayer.stats());
    Ok(ExitCode::SUCCESS)
}
