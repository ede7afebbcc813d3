use cuda_replay::{Buffer, LaunchConfig, Queue, Result};
use test_support::kernels::graphs::Kernels;

fn step(q: &mut Queue, k: &Kernels, x: &Buffer<i64>, y: &mut Buffer<u32>) -> Result<()> {
    unsafe { k.stir_plain(q, LaunchConfig::new(1, 1), x.view(), 1, y, 1, 0) }
}

fn main() {}
