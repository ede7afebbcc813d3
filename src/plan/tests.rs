//! Seeded properties of plans, against a quadratic model of what the GPU promises.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::edges::{Task, order};
use super::{Edge, Layout, Plan};
use crate::driver::Usage::{self, EarlyRead, Read, Write};
use crate::record::Access;

type Program = Vec<(Vec<Access>, Option<bool>)>;

fn access(start: u64, len: u64, usage: Usage) -> Access {
    let end = start + len;
    Access { start, end, usage }
}

fn any_access() -> impl Strategy<Value = Access> {
    let usage = prop_oneof![Just(Read), Just(EarlyRead), Just(Write)];
    let range = (1..200u64, prop_oneof![4 => 1..5u64, 1 => 1..80u64], usage);
    prop_oneof![
        60 => range.prop_map(|(start, len, usage)| access(start, len, usage)),
        1 => Just(Access::BARRIER),
    ]
}

fn any_program() -> impl Strategy<Value = Program> {
    vec((vec(any_access(), 1..4), any::<Option<bool>>()), 0..100)
}

fn edges_of(program: &Program) -> Vec<Edge> {
    let tasks = program.iter().map(|(accesses, waits)| Task {
        accesses,
        waits: *waits,
    });
    order(&tasks.collect::<Vec<_>>())
}

fn summary(program: &Program) -> Vec<(usize, usize, bool)> {
    let mut edges: Vec<_> = (edges_of(program).iter())
        .map(|e| (e.from, e.to, e.programmatic))
        .collect();
    edges.sort_unstable();
    edges
}

/// For each task, the tasks that have finished when it starts, and when its wait returns.
fn promises(tasks: usize, edges: &[Edge]) -> Vec<(u128, u128)> {
    let mut finished = vec![(0u128, 0u128); tasks];
    for edge in edges {
        let (at_start, after_wait) = finished[edge.from];
        let at_end = after_wait | 1 << edge.from;
        finished[edge.to].0 |= if edge.programmatic { at_start } else { at_end };
        finished[edge.to].1 |= at_end;
    }
    finished
}

fn is_safe(program: &Program, edges: &[Edge]) -> bool {
    let finished = promises(program.len(), edges);
    (0..program.len()).all(|later| {
        (0..later).all(|earlier| {
            program[later].0.iter().all(|access| {
                let (at_start, after_wait) = finished[later];
                let known = if access.usage == EarlyRead {
                    at_start
                } else {
                    after_wait
                };
                let conflict =
                    (program[earlier].0.iter()).any(|other| access.conflicts_with(other));
                !conflict || known >> earlier & 1 == 1
            })
        })
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..Default::default() })]

    #[test]
    fn every_conflicting_pair_is_ordered(program in any_program()) {
        let edges = edges_of(&program);
        prop_assert!(is_safe(&program, &edges));
        for edge in edges.iter().filter(|edge| edge.programmatic) {
            prop_assert!(program[edge.from].1.is_some() && program[edge.to].1 == Some(true));
        }
    }

    #[test]
    fn the_contrary_order_keeps_every_edge(program in any_program()) {
        let plan = Plan(edges_of(&program));
        let order = plan.contrary_order(&Vec::from_iter(0..program.len()));
        prop_assert_eq!(order.len(), program.len());
        let position = |task| order.iter().position(|&placed| placed == task).unwrap();
        prop_assert!(plan.edges().iter().all(|edge| position(edge.from) < position(edge.to)));
    }

    #[test]
    fn a_layout_holds_only_if_no_new_pair_conflicts(
        old in vec(any_access(), 1..14),
        moves in vec((any::<prop::sample::Index>(), 0..12u64, 0..3u64), 0..3),
    ) {
        let mut new = old.clone();
        for (which, shift, growth) in moves {
            let moved = which.get_mut(&mut new);
            if !moved.is_barrier() {
                (moved.start, moved.end) = (moved.start + shift, moved.end + shift + growth);
            }
        }
        let layout = Layout::of(&old);
        prop_assert!(layout.holds_for(&old));
        let pairs = (0..old.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
        let mut fresh = pairs.filter(|&(a, b)| new[a].conflicts_with(&new[b]) && !old[a].conflicts_with(&old[b]));
        prop_assert!(!layout.holds_for(&new) || fresh.next().is_none());
    }
}

#[test]
fn the_model_notices_a_missing_edge() {
    let program = vec![
        (vec![access(1, 4, Write)], None),
        (vec![access(2, 1, Read)], None),
    ];
    assert!(!is_safe(&program, &[]));
}

#[test]
fn independent_kernels_fork_and_join() {
    let branch = |lane: u64| {
        (
            vec![access(100, 1, Read), access(1 + lane, 1, Write)],
            Some(true),
        )
    };
    let join = (vec![access(1, 3, Read), access(100, 1, Write)], Some(true));
    let program = vec![join.clone(), branch(0), branch(1), branch(2), join];
    let expected = [(0, 1), (0, 2), (0, 3), (1, 4), (2, 4), (3, 4)];
    assert_eq!(
        summary(&program),
        expected.map(|(from, to)| (from, to, true))
    );
}

#[test]
fn depth_follows_the_longest_chain() {
    let write = |start, len| (vec![access(start, len, Write)], None);
    let program = vec![write(1, 1), write(1, 1), write(2, 1), write(1, 2)];
    assert_eq!(Plan(edges_of(&program)).depths(4), [0, 1, 0, 2]);
}

#[test]
fn an_early_read_keeps_an_ordinary_edge_from_its_writer() {
    let program = vec![
        (vec![access(1, 1, Write), access(2, 1, Write)], Some(true)),
        (vec![access(2, 1, Write)], Some(true)),
        (
            vec![access(1, 1, EarlyRead), access(2, 1, Write)],
            Some(true),
        ),
        (
            vec![access(1, 1, EarlyRead), access(2, 1, Write)],
            Some(true),
        ),
    ];
    assert_eq!(
        summary(&program),
        [(0, 1, true), (0, 2, false), (1, 2, true), (2, 3, true)]
    );
}

#[test]
fn a_layout_survives_a_growing_cache_and_another_sequence() {
    let step = |cache, len| {
        [
            access(cache + len, 1, Write),
            access(cache, len + 1, Read),
            access(1, 9, Write),
        ]
    };
    let layout = Layout::of(&step(1000, 5));
    assert!(layout.holds_for(&step(1000, 6)));
    assert!(layout.holds_for(&step(5000, 90)));
    assert!(!layout.holds_for(&step(4, 2)));
}
