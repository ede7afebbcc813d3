//! Kernels that do nothing, where the driver needs a body to take some time.
//!
//! When a trip ends, driver 580 starts the WHILE node's own kernel again. If the run that began the
//! trip has not retired by then, the GPU faults (Xid 13) or hangs. Work on other streams delays that
//! run, and so does a switch to another process, each by about as long as one or two launches take.

use super::decide;
use crate::Result;
use crate::driver::{Dependency, Node, RawGraph};

/// A trip takes at least as long as this many launches, each after the last has finished.
const IDLE_LAUNCHES: usize = 8;
/// A chain of this many operations takes that long by itself, even if each starts early.
const LONG_ENOUGH: usize = 2 * IDLE_LAUNCHES;

/// What the end of a trip must also wait for, when `depth` operations in a row lead to it. The idle
/// kernels run beside the trip's work, so they add nothing to a trip that takes longer.
pub(super) fn pad_trip(body: &mut RawGraph, depth: usize) -> Result<Option<Dependency>> {
    let count = if depth < LONG_ENOUGH {
        IDLE_LAUNCHES
    } else {
        0
    };
    Ok(add_idle_chain(body, count)?.map(Node::into))
}

/// A body with no work, or only an empty node, can hang the driver.
pub(super) fn pad_empty(body: &mut RawGraph) -> Result<()> {
    add_idle_chain(body, 1).map(drop)
}

/// Returns the last node.
fn add_idle_chain(graph: &mut RawGraph, count: usize) -> Result<Option<Node>> {
    let device = graph.device().clone();
    (0..count).try_fold(None, |last: Option<Node>, _| {
        let after = last.map(Dependency::from);
        // SAFETY: the only dependency was just added to this graph.
        decide::with_idle_launch(&device, |work| unsafe {
            graph.add_work(after.as_slice(), work)
        })
        .map(Some)
    })
}
