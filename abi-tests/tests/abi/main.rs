//! The ABI, from the header to the arguments that reach a driver. None of it needs nvcc or a GPU.

mod calls;
mod failures;
mod guard;
mod pins;
mod planted;
mod symbols;

use std::sync::LazyLock;

use cuda_replay::sys::CUstream;
use cuda_replay::{
    Arg, Buffer, Device, Kernel, LaunchConfig, Module, Queue, Result, View, ViewMut,
};
use cuda_replay_build::Toolkit;

static TOOLKIT: LazyLock<Toolkit> = LazyLock::new(|| Toolkit::find().unwrap());

/// The kernel that the test driver can run: `to[i] = from[i] + n`.
struct Add(Kernel);

impl Add {
    fn load(device: &Device) -> Result<Self> {
        let ptx = b".entry add(.param .u64 from, .param .u64 to, .param .u32 n) {}";
        Ok(Self(Module::load(device, ptx)?.kernel("add")?))
    }

    fn launch(
        &self,
        q: &mut Queue<'_>,
        from: View<'_, u32>,
        to: ViewMut<'_, u32>,
        n: u32,
    ) -> Result<()> {
        let config = LaunchConfig::new(1, from.len().min(to.len()) as u32);
        // SAFETY: the kernel has a thread to a word, and both views have that many.
        unsafe {
            q.launch(
                &self.0,
                config,
                &[Arg::reads(from), Arg::writes(to), Arg::value(&n)],
            )
        }
    }

    /// Adds 1 to each word, as a C library would.
    unsafe fn launch_in_place(&self, stream: CUstream, words: &Buffer<u32>) -> Result<()> {
        let (mut address, mut one) = (words.address(), 1u32);
        let (address, one) = ((&raw mut address).cast(), (&raw mut one).cast());
        let config = LaunchConfig::new(1, words.len() as u32);
        // SAFETY: the arguments are the kernel's, and the caller vouches for the stream.
        unsafe {
            self.0
                .launch_raw(stream, config, &mut [address, address, one])
        }
    }
}
