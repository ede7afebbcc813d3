//! Where starting a kernel early costs more than it saves.
//!
//! An early kernel's blocks go wherever the kernel before it leaves room first. If the two do not
//! fit on the GPU together, and the later grid fills only a part of it, some multiprocessors get
//! all the blocks that they can hold and others none.

use rustc_hash::FxHashMap;

use crate::driver::{Usage, Work};
use crate::plan::Plan;
use crate::record::{Command, Recording};

/// A grid's blocks on each multiprocessor if they are spread evenly, and how many would fit.
#[derive(Clone, Copy)]
struct Load {
    blocks: f64,
    capacity: f64,
}

/// The recording's plan, with an ordinary edge wherever a programmatic one would be slower.
pub(super) fn plan(recording: &Recording) -> Plan {
    let mut capacities = FxHashMap::default();
    let mut load = |index| {
        let Command::Work(Work::Launch { kernel, config, .. }) = recording.command(index) else {
            return None;
        };
        let threads = config.block.into_iter().fold(1, u32::saturating_mul);
        let capacity = *capacities
            .entry((kernel.raw(), threads, config.shared_memory))
            .or_insert_with(|| {
                kernel
                    .blocks_per_multiprocessor(threads, config.shared_memory)
                    .ok()
            });
        let blocks: f64 = config.grid.into_iter().map(f64::from).product();
        Some(Load {
            blocks: blocks / f64::from(kernel.device().properties().multiprocessors),
            capacity: capacity?.into(),
        })
    };
    let mut plan = Plan::of(recording);
    plan.make_ordinary(|edge| {
        // A kernel that loads its weights before the wait gains more than it can lose.
        let prefetches =
            (recording.accesses_of(edge.to).iter()).any(|a| a.usage == Usage::EarlyRead);
        !prefetches
            && load(edge.from)
                .zip(load(edge.to))
                .is_some_and(|(a, b)| spreads_unevenly(a, b))
    });
    plan
}

fn spreads_unevenly(earlier: Load, later: Load) -> bool {
    let fit_together = earlier.blocks / earlier.capacity + later.blocks / later.capacity <= 1.0;
    !fit_together && later.blocks > 1.0 && later.blocks.ceil() < later.capacity
}
