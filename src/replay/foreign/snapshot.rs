//! A graph that other code captured, as plain data.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::ptr::null_mut;

use super::node::{Node, Role, Word, Work};
use crate::Result;
use crate::driver::output;
use crate::sys::{CUgraph, CUgraphEdgeData, CUgraphNode, CUgraphNodeType, Driver};

/// Ranges of a graph's own memory that lie closer than this are held as one.
const NEGLIGIBLE_GAP: u64 = 2 << 20;

/// A dependency on an earlier node.
#[derive(Clone, Copy, Debug)]
pub struct Edge {
    pub from: usize,
    pub data: CUgraphEdgeData,
}

/// The nodes in an order that respects the edges, with child graphs inlined.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub nodes: Vec<Node>,
    /// The edges into each node.
    pub edges: Vec<Vec<Edge>>,
    /// The addresses that the graph's allocation nodes use, in ascending order.
    pub own_memory: Vec<Range<u64>>,
    pub has_children: bool,
}

/// An operand that two snapshots of the same shape disagree on.
#[derive(Debug)]
pub struct Difference {
    pub node: usize,
    /// Its place and its first value.
    pub word: Word,
    pub later: u64,
    /// How many bytes the values have, up to eight.
    pub size: usize,
}

impl Edge {
    pub fn ordinary(from: usize) -> Self {
        let data = CUgraphEdgeData::default();
        Self { from, data }
    }
}

impl Snapshot {
    /// Reads a graph, and gives each node's handle beside it.
    ///
    /// # Safety
    /// `graph` is live, no other thread uses it, and its kernels' modules are loaded.
    pub unsafe fn take(driver: &Driver, graph: CUgraph) -> Result<(Self, Vec<CUgraphNode>)> {
        let (mut snapshot, mut handles) = (Self::default(), Vec::new());
        // SAFETY: the caller's promise.
        unsafe { snapshot.append(driver, graph, &[], &mut handles) }?;
        let allocated = snapshot.nodes.iter().filter(|n| n.work == Work::Allocate);
        snapshot.own_memory = merge(allocated.filter_map(|n| n.range(Role::Destination)));
        Ok((snapshot, handles))
    }

    /// Appends a graph's nodes, with `entry` as the edges into its roots.
    unsafe fn append(
        &mut self,
        driver: &Driver,
        graph: CUgraph,
        entry: &[Edge],
        handles: &mut Vec<CUgraphNode>,
    ) -> Result<()> {
        // SAFETY: the graph is live, and so are the nodes and child graphs that it gives.
        unsafe {
            let (raw, incoming) = topology(driver, graph)?;
            let mut placed = vec![0; raw.len()];
            for index in topological_order(&incoming) {
                let renumber = |edge: &Edge| Edge {
                    from: placed[edge.from],
                    data: edge.data,
                };
                let mut edges: Vec<Edge> = match &incoming[index][..] {
                    [] => entry.into(),
                    edges => edges.iter().map(renumber).collect(),
                };
                let mut kind = CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
                driver.cuGraphNodeGetType(raw[index], &mut kind)?;
                let node = if kind == CUgraphNodeType::CU_GRAPH_NODE_TYPE_GRAPH {
                    let child =
                        output(|out| driver.cuGraphChildGraphNodeGetGraph(raw[index], out))?;
                    let first = self.nodes.len();
                    self.append(driver, child, &edges, handles)?;
                    edges.extend((first..self.nodes.len()).map(Edge::ordinary));
                    self.has_children = true;
                    Node::EMPTY
                } else {
                    Node::read(driver, raw[index], kind)?
                };
                placed[index] = self.nodes.len();
                self.nodes.push(node);
                self.edges.push(edges);
                handles.push(raw[index]);
            }
        }
        Ok(())
    }

    /// A node's place and work, for a message.
    pub fn label(&self, node: usize) -> String {
        format!("node {node} ({})", self.nodes[node].work)
    }

    /// The words that may point outside the graph's own memory, each with its node.
    pub fn outside_pointers(&self) -> impl Iterator<Item = (usize, Word)> {
        let nodes = self.nodes.iter().enumerate();
        let words = nodes.flat_map(|(index, node)| node.words().map(move |word| (index, word)));
        words.filter(|(_, word)| word.may_be_address() && self.own_offset(word.value).is_none())
    }

    pub fn find(&self, wanted: impl Fn(&Work) -> bool) -> Option<usize> {
        self.nodes.iter().position(|node| wanted(&node.work))
    }

    /// The distance of an address into the graph's own memory, if it lies there or just past it.
    pub fn own_offset(&self, address: u64) -> Option<u64> {
        let mut before = 0;
        for range in &self.own_memory {
            if (range.start..=range.end).contains(&address) {
                return Some(before + address - range.start);
            }
            before += range.end - range.start + 1;
        }
        None
    }

    /// The first allocation that outlives the graph, or free of memory from outside it.
    pub fn unpaired_allocation(&self) -> Option<usize> {
        let mut live = HashMap::new();
        for (index, node) in self.nodes.iter().enumerate() {
            let address = || node.range(Role::Destination).map(|range| range.start);
            match node.work {
                Work::Allocate => drop(live.insert(address(), index)),
                Work::Free if live.remove(&address()).is_none() => return Some(index),
                _ => {}
            }
        }
        live.into_values().min()
    }

    /// The nodes that no node follows.
    pub fn leaves(&self) -> impl Iterator<Item = usize> {
        let followed: HashSet<usize> = self.edges.iter().flatten().map(|e| e.from).collect();
        (0..self.nodes.len()).filter(move |node| !followed.contains(node))
    }

    /// The operands that `later` has otherwise, or how its nodes differ if it has other ones.
    ///
    /// Each capture allocates at addresses of its own, so those count by their offsets.
    pub fn differences(&self, later: &Self) -> Result<Vec<Difference>, String> {
        let mut differences = Vec::new();
        for (index, (node, other)) in self.nodes.iter().zip(&later.nodes).enumerate() {
            if node.work != other.work || node.operands.len() != other.operands.len() {
                return Err(format!("{} became {}", self.label(index), other.work));
            }
            if !self.sources(index).eq(later.sources(index)) {
                return Err(format!("{} follows other nodes", self.label(index)));
            }
            for (old, new) in node.operands.iter().zip(&other.operands) {
                let step = if matches!(old.role, Role::Grid | Role::Block) {
                    4
                } else {
                    8
                };
                let pairs = old.bytes.chunks(step).zip(new.bytes.chunks(step));
                for (at, (old_bytes, new_bytes)) in pairs.enumerate() {
                    let (value, now) = (little_endian(old_bytes), little_endian(new_bytes));
                    if self.portable(value) != later.portable(now) && value != now {
                        let offset = (old.bytes.len() > 8).then_some(at * step);
                        let role = old.role;
                        differences.push(Difference {
                            node: index,
                            word: Word {
                                role,
                                offset,
                                value,
                            },
                            later: now,
                            size: old_bytes.len(),
                        });
                    }
                }
            }
        }
        match (self.nodes.len(), later.nodes.len()) {
            (before, after) if before != after => Err(format!("{before} nodes became {after}")),
            _ => Ok(differences),
        }
    }

    fn sources(&self, node: usize) -> impl Iterator<Item = (usize, u8, u8)> {
        let summary = |edge: &Edge| (edge.from, edge.data.type_, edge.data.from_port);
        self.edges[node].iter().map(summary)
    }

    /// A value in a form that does not depend on where this capture's own memory lies.
    fn portable(&self, value: u64) -> (bool, u64) {
        self.own_offset(value)
            .map_or((false, value), |at| (true, at))
    }
}

/// Hashes all that [`Snapshot::differences`] compares.
impl Hash for Snapshot {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for (index, node) in self.nodes.iter().enumerate() {
            (&node.work, node.operands.len(), self.edges[index].len()).hash(state);
            self.sources(index).for_each(|source| source.hash(state));
            for word in node.operands.iter().flat_map(|o| o.bytes.chunks(8)) {
                self.portable(little_endian(word)).hash(state);
            }
        }
    }
}

impl Difference {
    /// Says what changed, such as "parameter 2 was 7, then 8".
    pub fn describe(&self) -> String {
        let show = |value: u64| match (self.size, f32::from_bits(value as u32)) {
            (4, float) if (1e-20..1e20).contains(&float.abs()) => format!("{value:#x} ({float})"),
            _ if value >> 32 == 0 => value.to_string(),
            _ => format!("{value:#x}"),
        };
        let (old, new) = (show(self.word.value), show(self.later));
        format!("{} was {old}, then {new}", self.word)
    }
}

/// Up to eight bytes as a number.
#[inline]
pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .rfold(0, |word, &byte| word << 8 | u64::from(byte))
}

fn merge(ranges: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut ranges: Vec<_> = ranges.collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, run| {
        let joins = next.start <= run.end + NEGLIGIBLE_GAP;
        if joins {
            run.end = run.end.max(next.end);
        }
        joins
    });
    ranges
}

/// A graph's nodes, and the edges into each.
unsafe fn topology(driver: &Driver, graph: CUgraph) -> Result<(Vec<CUgraphNode>, Vec<Vec<Edge>>)> {
    // SAFETY: the graph is live, and each array has the length that is passed with it.
    unsafe {
        let mut count: usize = output(|out| driver.cuGraphGetNodes(graph, null_mut(), out))?;
        let mut nodes = vec![null_mut(); count];
        if count > 0 {
            driver.cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count)?;
        }
        let mut count: usize = output(|out| {
            driver.cuGraphGetEdges_v2(graph, null_mut(), null_mut(), null_mut(), out)
        })?;
        let (mut from, mut to) = (vec![null_mut(); count], vec![null_mut(); count]);
        let mut data = vec![CUgraphEdgeData::default(); count];
        if count > 0 {
            let (from, to) = (from.as_mut_ptr(), to.as_mut_ptr());
            driver.cuGraphGetEdges_v2(graph, from, to, data.as_mut_ptr(), &mut count)?;
        }
        let index: HashMap<CUgraphNode, usize> = nodes.iter().copied().zip(0..).collect();
        let mut incoming = vec![Vec::new(); nodes.len()];
        for ((from, to), data) in from.iter().zip(&to).zip(data) {
            let from = index[from];
            incoming[index[to]].push(Edge { from, data });
        }
        incoming.iter_mut().for_each(|e| e.sort_by_key(|e| e.from));
        Ok((nodes, incoming))
    }
}

/// Keeps the order in which the nodes were made, as far as the edges allow.
fn topological_order(incoming: &[Vec<Edge>]) -> Vec<usize> {
    let mut waiting: Vec<usize> = incoming.iter().map(Vec::len).collect();
    let mut outgoing = vec![Vec::new(); incoming.len()];
    for (to, edges) in incoming.iter().enumerate() {
        edges.iter().for_each(|edge| outgoing[edge.from].push(to));
    }
    let roots = (0..incoming.len()).filter(|&node| waiting[node] == 0);
    let mut ready: BinaryHeap<_> = roots.map(Reverse).collect();
    let mut order = Vec::with_capacity(incoming.len());
    while let Some(Reverse(node)) = ready.pop() {
        order.push(node);
        for &next in &outgoing[node] {
            waiting[next] -= 1;
            if waiting[next] == 0 {
                ready.push(Reverse(next));
            }
        }
    }
    order
}
