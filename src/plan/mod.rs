//! Pure functions on recordings: their edges, and when one plan serves another recording.

mod clock;
mod difference;
mod edges;
mod history;
mod layout;
#[cfg(test)]
mod tests;

pub(crate) use difference::Difference;
pub(crate) use edges::Edge;
pub(crate) use layout::Layout;

use std::ops::Range;

use crate::record::{Access, Command, Recording};
use edges::Task;

/// The edges of a recording, at every depth, by operation index and sorted by their targets.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Plan(Vec<Edge>);

impl Plan {
    pub(crate) fn of(recording: &Recording) -> Self {
        let mut all = Vec::new();
        let mut levels: Vec<Range<usize>> = Vec::new();
        levels.push(0..recording.len());
        while let Some(level) = levels.pop() {
            let members: Vec<_> = recording.siblings(level).collect();
            let task = |&index: &usize| Task {
                accesses: match recording.command(index) {
                    // A trip has one last operation, so that no short path leads round the loop.
                    Command::Repeat(_) => &[Access::BARRIER],
                    _ => recording.accesses_of(index),
                },
                waits: recording.waits(index),
            };
            let tasks: Vec<_> = members.iter().map(task).collect();
            all.extend(edges::order(&tasks).into_iter().map(|edge| Edge {
                from: members[edge.from],
                to: members[edge.to],
                ..edge
            }));
            levels.extend(members.iter().flat_map(|&index| recording.bodies(index)));
        }
        all.sort_by_key(|edge| edge.to);
        Self(all)
    }

    /// Makes some programmatic edges ordinary, which is always safe.
    pub(crate) fn make_ordinary(&mut self, mut chosen: impl FnMut(&Edge) -> bool) {
        for edge in self.0.iter_mut().filter(|edge| edge.programmatic) {
            edge.programmatic = !chosen(edge);
        }
    }

    pub(crate) fn edges(&self) -> &[Edge] {
        &self.0
    }

    pub(crate) fn edges_into(&self, index: usize) -> &[Edge] {
        let rest = &self.0[self.0.partition_point(|edge| edge.to < index)..];
        &rest[..rest.iter().take_while(|edge| edge.to == index).count()]
    }

    /// For each operation, how many lie on the longest chain of edges that leads to it.
    pub(crate) fn depths(&self, operations: usize) -> Vec<usize> {
        let mut depths = vec![0; operations];
        for edge in &self.0 {
            depths[edge.to] = depths[edge.to].max(depths[edge.from] + 1);
        }
        depths
    }

    /// An order of these siblings that the edges allow, as far from program order as it can be.
    pub(crate) fn contrary_order(&self, siblings: &[usize]) -> Vec<usize> {
        let mut placed = vec![false; siblings.len()];
        let (mut order, mut stack) = (Vec::new(), Vec::from_iter(0..siblings.len()));
        while let Some(&top) = stack.last() {
            let before = (self.edges_into(siblings[top]).iter())
                .filter_map(|edge| siblings.binary_search(&edge.from).ok());
            match before.filter(|&earlier| !placed[earlier]).max() {
                Some(latest) => stack.push(latest),
                None => {
                    stack.pop();
                    if !std::mem::replace(&mut placed[top], true) {
                        order.push(siblings[top]);
                    }
                }
            }
        }
        order
    }
}
