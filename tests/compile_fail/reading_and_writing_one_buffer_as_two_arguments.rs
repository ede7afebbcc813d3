use cuda_replay::{Buffer, LaunchConfig, Queue, Result};
use test_support::kernels::graphs::Kernels;

fn step(q: &mut Queue, k: &Kernels, mut x: Buffer<u32>) -> Result<()> {
    unsafe { k.mix(q, LaunchConfig::new(1, 1), &x, &mut x, 0, 0) }
}

fn main() {}
