//! Where starting a kernel early costs more than it saves.
//!
//! An early kernel's blocks go wherever the kernel before it leaves room first. That is harmless
//! for a grid of several waves, or of one block to a multiprocessor. In between, short kernels lose
//! up to several times what they can gain: the `step/gpu/waves` benchmark shows it.

use rustc_hash::FxHashMap;

use crate::driver::{Usage, Work};
use crate::plan::Plan;
use crate::record::{Command, Recording};

/// The recording's plan, with an ordinary edge wherever a programmatic one may be slower.
pub(super) fn plan(recording: &Recording) -> Plan {
    let mut capacities = FxHashMap::default();
    let mut plan = Plan::of(recording);
    plan.make_ordinary(|edge| {
        let Command::Work(Work::Launch { kernel, config, .. }) = recording.command(edge.to) else {
            return false;
        };
        let multiprocessors = kernel.device().properties().multiprocessors;
        let [blocks, threads] =
            [config.grid, config.block].map(|size| size.into_iter().fold(1, u32::saturating_mul));
        // A kernel that loads its weights before the wait gains more than it can lose.
        let mut accesses = recording.accesses_of(edge.to).iter();
        if blocks <= multiprocessors || accesses.any(|access| access.usage == Usage::EarlyRead) {
            return false;
        }
        let capacity = capacities
            .entry((kernel.raw(), threads, config.shared_memory))
            .or_insert_with(|| {
                kernel
                    .blocks_per_multiprocessor(threads, config.shared_memory)
                    .unwrap_or(0)
            });
        blocks.div_ceil(multiprocessors) <= *capacity
    });
    plan
}
