//! The sampler, selection and the indexer, beside their peers and the read-once floor.

#[path = "../../tests/ops/data.rs"]
mod data;
mod sample;
mod sparse;
mod timing;

use test_support::bench::Bench;

fn main() -> cuda_replay::Result<()> {
    let mut results = timing::Results::new(Bench::from_args()?)?;
    sample::run(&mut results)?;
    sparse::run(&mut results)?;
    results.report();
    Ok(())
}
