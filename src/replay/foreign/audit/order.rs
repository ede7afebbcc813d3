//! Whether a path of edges joins two nodes.

use std::collections::HashSet;

use crate::replay::foreign::snapshot::Edge;

/// A graph cut into chains, so that most questions need no search.
pub struct Order<'a> {
    edges: &'a [Vec<Edge>],
    /// The first node of each node's chain.
    chain: Vec<usize>,
}

impl<'a> Order<'a> {
    /// `edges` holds the edges into each node, all from earlier ones.
    pub fn new(edges: &'a [Vec<Edge>]) -> Self {
        let mut chain = Vec::with_capacity(edges.len());
        let mut extended = vec![false; edges.len()];
        for (node, incoming) in edges.iter().enumerate() {
            let tail = incoming.iter().find(|edge| !extended[edge.from]);
            chain.push(tail.map_or(node, |tail| {
                extended[tail.from] = true;
                chain[tail.from]
            }));
        }
        Self { edges, chain }
    }

    /// Whether all the nodes lie on one path, as those of one stream do.
    pub fn is_total(&self) -> bool {
        self.chain.iter().all(|&first| first == 0)
    }

    pub fn precedes(&self, earlier: usize, later: usize) -> bool {
        let (mut pending, mut seen) = (vec![later], HashSet::new());
        while let Some(node) = pending.pop() {
            if self.chain[node] == self.chain[earlier] {
                return true;
            }
            let sources = self.edges[node].iter().map(|edge| edge.from);
            pending.extend(sources.filter(|&from| from >= earlier && seen.insert(from)));
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn agrees_with_the_transitive_closure(masks in prop::collection::vec(any::<[u32; 3]>(), 1..32)) {
            let direct = |node: usize| masks[node].iter().fold((1 << node) - 1, |all, mask| all & mask);
            let sources = |node: usize| (0..node).filter(move |from| direct(node) >> from & 1 == 1);
            let edges: Vec<Vec<Edge>> =
                (0..masks.len()).map(|node| sources(node).map(Edge::ordinary).collect()).collect();
            let order = Order::new(&edges);
            let mut ancestors = Vec::<u32>::new();
            for later in 0..masks.len() {
                ancestors.push(sources(later).fold(direct(later), |all, from| all | ancestors[from]));
                for earlier in 0..later {
                    prop_assert_eq!(order.precedes(earlier, later), ancestors[later] >> earlier & 1 == 1);
                }
            }
        }
    }
}
