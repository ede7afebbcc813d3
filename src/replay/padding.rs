//! Kernels that do nothing, where the driver needs a body to take some time.
//!
//! With driver 580, a WHILE node whose trips are only a few microseconds long faults the GPU (Xid 13,
//! `INVALIDATE_ACTIVE_QMD`) or hangs it, once other streams or processes compete with it. The node's
//! own kernel seems to be started again before its last run has retired.

use super::decide;
use crate::Result;
use crate::driver::{Dependency, Node, RawGraph};

/// Kernels in a row, each after the last has finished. A trip of one still faults; two did not.
const IDLE_LAUNCHES: usize = 4;
/// A chain of this many operations needs no padding, even if each starts early. Four do need it.
const LONG_ENOUGH: usize = 16;

/// What the end of a trip must also wait for, when `depth` operations in a row lead to it. The idle
/// kernels run beside the trip's work, so they add little to a trip that takes longer.
pub(super) fn pad_trip(body: &mut RawGraph, depth: usize) -> Result<Option<Dependency>> {
    if depth >= LONG_ENOUGH {
        return Ok(None);
    }
    Ok(add_idle_chain(body, IDLE_LAUNCHES)?.map(Node::into))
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
