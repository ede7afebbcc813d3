//! Edges from data: two operations are ordered when their ranges overlap and one of them writes.
//!
//! A programmatic edge lets its target start early, and wait. Since every such target waits, an
//! operation that has finished still implies that all its ancestors have. Only an early read needs
//! more: its writer must have finished before the reader *starts*.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::clock::{Clock, LANES, Place};
use super::history::History;
use crate::driver::Usage;
use crate::record::Access;

pub(super) struct Task<'a> {
    pub(super) accesses: &'a [Access],
    /// `None` unless it is a kernel. Then, whether it waits.
    pub(super) waits: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Edge {
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) programmatic: bool,
}

/// What has finished at two moments of a task.
#[derive(Clone, Copy, Default)]
struct Finished {
    at_start: Clock,
    /// Itself included.
    at_end: Clock,
}

/// The edges among `tasks`, with none that the others imply, sorted by their targets.
pub(super) fn order(tasks: &[Task<'_>]) -> Vec<Edge> {
    let accesses = tasks.iter().flat_map(|task| task.accesses);
    let mut history = History::new(accesses.filter(|access| !access.is_barrier()));
    let (mut everything, mut last_barrier) = (Clock::default(), Clock::default());
    let (mut finished, mut edges) = (Vec::<Finished>::with_capacity(tasks.len()), Vec::new());
    let mut ranges = Vec::new();

    for (index, task) in tasks.iter().enumerate() {
        let is_barrier = task.accesses.iter().any(Access::is_barrier);
        let mut needs = if is_barrier { everything } else { last_barrier };
        let mut needs_at_start = Clock::default();
        ranges.clear();
        for access in task.accesses.iter().filter(|access| !access.is_barrier()) {
            let cells = history.cells(access);
            let conflicts = history.conflicts(cells, access.writes());
            needs.join(&conflicts);
            if access.usage == Usage::EarlyRead {
                needs_at_start.join(&conflicts);
                needs_at_start.join(&last_barrier);
            }
            ranges.push((cells, access.writes()));
        }

        let lane = choose_lane(&everything, needs, &finished);
        if let Some(tail) = everything.last_in(lane) {
            needs.join(&Clock::of(tail));
        }
        let mut own = connect(tasks, &finished, needs, needs_at_start, &mut edges);
        let itself = Clock::of(Place { lane, index });
        own.at_end.join(&itself);
        finished.push(own);
        everything.join(&itself);
        if is_barrier {
            last_barrier = itself;
        }
        for &(cells, writes) in &ranges {
            history.add(cells, writes, &itself);
        }
    }
    edges
}

/// A lane that adds no order if there is one, and otherwise the one that has rested longest.
fn choose_lane(everything: &Clock, needs: Clock, finished: &[Finished]) -> usize {
    let mut ancestors = Clock::default();
    (needs.frontier()).for_each(|place| ancestors.join(&finished[place.index].at_end));
    let free = everything
        .frontier()
        .filter(|&tail| ancestors.contains(tail));
    free.max_by_key(|tail| tail.index).map_or_else(
        || {
            (0..LANES)
                .min_by_key(|&lane| everything.last_in(lane).map(|tail| tail.index))
                .unwrap_or(0)
        },
        |tail| tail.lane,
    )
}

/// Adds the edges into the next task, latest source first, so that each may imply the rest.
fn connect(
    tasks: &[Task<'_>],
    finished: &[Finished],
    needs: Clock,
    needs_at_start: Clock,
    edges: &mut Vec<Edge>,
) -> Finished {
    let to = finished.len();
    let mut sources: SmallVec<[Place; 2 * LANES]> =
        needs.frontier().chain(needs_at_start.frontier()).collect();
    sources.sort_unstable_by_key(|place| Reverse(place.index));
    let mut own = Finished::default();
    for source in sources {
        let early = needs_at_start.contains(source);
        let known = if early { &own.at_start } else { &own.at_end };
        if known.contains(source) {
            continue;
        }
        let from = source.index;
        let programmatic = !early && tasks[to].waits == Some(true) && tasks[from].waits.is_some();
        let Finished { at_start, at_end } = &finished[from];
        own.at_start
            .join(if programmatic { at_start } else { at_end });
        own.at_end.join(at_end);
        edges.push(Edge {
            from,
            to,
            programmatic,
        });
    }
    own
}
