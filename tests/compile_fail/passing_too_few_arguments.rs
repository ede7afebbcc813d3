use cuda_replay::{Buffer, LaunchConfig, Queue, Result};
use test_support::kernels::graphs::Kernels;

fn step(q: &mut Queue, k: &Kernels, y: &mut Buffer<u32>) -> Result<()> {
    unsafe { k.stall(q, LaunchConfig::new(1, 1), y) }
}

fn main() {}
