//! Which operations have touched any range of addresses, in logarithmic time.

use std::iter;

use super::clock::Clock;
use crate::record::Access;

pub(super) struct History {
    /// Every address at which some access starts or ends, sorted.
    cuts: Vec<u64>,
    writes: Tree,
    reads: Tree,
}

/// The intervals between cuts that an access covers.
#[derive(Clone, Copy)]
pub(super) struct Cells(usize, usize);

impl History {
    pub(super) fn new<'a>(accesses: impl Iterator<Item = &'a Access>) -> Self {
        let mut cuts: Vec<_> = accesses
            .flat_map(|access| [access.start, access.end])
            .collect();
        cuts.sort_unstable();
        cuts.dedup();
        Self {
            writes: Tree::new(cuts.len()),
            reads: Tree::new(cuts.len()),
            cuts,
        }
    }

    pub(super) fn cells(&self, access: &Access) -> Cells {
        let cell = |address| self.cuts.partition_point(|&cut| cut < address);
        Cells(cell(access.start), cell(access.end))
    }

    /// The operations that an access must follow.
    pub(super) fn conflicts(&self, cells: Cells, writes: bool) -> Clock {
        let mut earlier = self.writes.overlapping(cells);
        if writes {
            earlier.join(&self.reads.overlapping(cells));
        }
        earlier
    }

    pub(super) fn add(&mut self, cells: Cells, writes: bool, operation: &Clock) {
        let tree = if writes {
            &mut self.writes
        } else {
            &mut self.reads
        };
        tree.add(cells, operation);
    }
}

/// A segment tree. A range overlaps another if it holds its first cell, or starts inside it.
struct Tree {
    cells: usize,
    /// The ranges that cover all of a node.
    covering: Vec<Clock>,
    /// The ranges that start inside a node.
    starting: Vec<Clock>,
}

impl Tree {
    fn new(cells: usize) -> Self {
        Self {
            cells,
            covering: vec![Clock::default(); 2 * cells],
            starting: vec![Clock::default(); 2 * cells],
        }
    }

    fn add(&mut self, range: Cells, operation: &Clock) {
        for_each_piece(self.cells, range, |node| {
            self.covering[node].join(operation)
        });
        path(self.cells + range.0).for_each(|node| self.starting[node].join(operation));
    }

    fn overlapping(&self, range: Cells) -> Clock {
        let mut found = Clock::default();
        for_each_piece(self.cells, range, |node| found.join(&self.starting[node]));
        path(self.cells + range.0).for_each(|node| found.join(&self.covering[node]));
        found
    }
}

/// A leaf and its ancestors.
fn path(leaf: usize) -> impl Iterator<Item = usize> {
    iter::successors(Some(leaf), |node| {
        Some(node / 2).filter(|&parent| parent > 0)
    })
}

/// The fewest nodes that make up a range.
fn for_each_piece(cells: usize, Cells(start, end): Cells, mut visit: impl FnMut(usize)) {
    let (mut start, mut end) = (start + cells, end + cells);
    while start < end {
        if start % 2 == 1 {
            visit(start);
        }
        if end % 2 == 1 {
            visit(end - 1);
        }
        (start, end) = (start.div_ceil(2), end / 2);
    }
}
