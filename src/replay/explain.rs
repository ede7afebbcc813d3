//! A plan in words and as a picture.

use std::fmt::{self, Write};

use super::overlap;
use super::stats::Ran;
use crate::driver::Usage;
use crate::plan;
use crate::record::{Access, Command, Recording};

pub(super) const END_OF_STEP: &str = "the end of the step";

/// A step's plan. It displays as text, and [`Explanation::dot`] gives it for Graphviz.
///
/// Operations are numbered through the whole step, those in bodies too.
#[derive(Clone, Debug)]
pub struct Explanation {
    segments: Vec<Segment>,
    edges: Vec<Edge>,
}

/// A run of operations that is one graph.
#[derive(Clone, Debug)]
pub struct Segment {
    /// The name of each operation.
    pub operations: Vec<String>,
    /// How it ran.
    pub outcome: String,
    /// Why it ends where it does.
    pub ended_by: String,
    first: usize,
    /// The conditional or the body that holds each operation.
    parents: Vec<Option<usize>>,
}

/// An order between two operations.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Edge {
    /// The earlier operation.
    pub from: usize,
    /// The later operation.
    pub to: usize,
    /// Whether the later one may start early, and wait.
    pub programmatic: bool,
    /// The memory that they share, or the other cause.
    pub reason: String,
}

impl Explanation {
    pub(super) fn new<'a>(parts: impl Iterator<Item = (&'a Recording, Ran, &'a str)>) -> Self {
        let (mut segments, mut edges, mut first) = (Vec::new(), Vec::new(), 0);
        for (recording, ran, ended_by) in parts {
            edges.extend(overlap::plan(recording).edges().iter().map(|edge| Edge {
                from: first + edge.from,
                to: first + edge.to,
                programmatic: edge.programmatic,
                reason: reason(recording, edge),
            }));
            segments.push(Segment {
                operations: (0..recording.len())
                    .map(|index| recording.describe(index))
                    .collect(),
                outcome: ran.to_string(),
                ended_by: ended_by.into(),
                first,
                parents: parents(recording),
            });
            first += recording.len();
        }
        Self { segments, edges }
    }

    /// The segments, in order.
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// Every edge, sorted by its later operation.
    pub fn edges(&self) -> Vec<Edge> {
        self.edges.clone()
    }

    /// The plan in Graphviz's DOT. Programmatic edges are dashed, and dotted ones lead into bodies.
    pub fn dot(&self) -> String {
        let mut dot = String::new();
        self.write_dot(&mut dot).expect("a string takes any text");
        dot
    }

    fn write_dot(&self, dot: &mut String) -> fmt::Result {
        writeln!(dot, "digraph step {{")?;
        writeln!(
            dot,
            "  graph [fontname=Helvetica, fontsize=10, labeljust=l, color=gray];"
        )?;
        writeln!(
            dot,
            "  node [fontname=Helvetica, shape=box, style=rounded];"
        )?;
        writeln!(dot, "  edge [fontname=Helvetica, fontsize=10];")?;
        let mut edges = self.edges.iter().peekable();
        let has_edge_in = |to| self.edges.binary_search_by_key(&to, |edge| edge.to).is_ok();
        for (number, segment) in self.segments.iter().enumerate() {
            writeln!(dot, "  subgraph cluster_{number} {{")?;
            writeln!(dot, "    label={};", quoted(&segment.heading(number)))?;
            for ((id, name), parent) in (segment.first..)
                .zip(&segment.operations)
                .zip(&segment.parents)
            {
                writeln!(dot, "    op{id} [label={}];", quoted(name))?;
                if let Some(parent) = parent.filter(|_| !has_edge_in(id)) {
                    writeln!(
                        dot,
                        "    op{} -> op{id} [style=dotted];",
                        segment.first + parent
                    )?;
                }
            }
            let end = segment.first + segment.operations.len();
            while let Some(edge) = edges.next_if(|edge| edge.to < end) {
                let style = if edge.programmatic { "dashed" } else { "solid" };
                let (from, to, label) = (edge.from, edge.to, quoted(&edge.reason));
                writeln!(
                    dot,
                    "    op{from} -> op{to} [label={label}, style={style}];"
                )?;
            }
            writeln!(dot, "  }}")?;
        }
        writeln!(dot, "}}")
    }
}

impl Segment {
    fn heading(&self, number: usize) -> String {
        format!(
            "segment {number}: {}; ended by {}",
            self.outcome, self.ended_by
        )
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut edges = self.edges.iter().peekable();
        for (number, segment) in self.segments.iter().enumerate() {
            writeln!(f, "{}", printable(&segment.heading(number)))?;
            for (index, name) in segment.operations.iter().enumerate() {
                let depth =
                    std::iter::successors(Some(index), |&child| segment.parents[child]).count();
                let (indent, id) = ("  ".repeat(depth), segment.first + index);
                writeln!(f, "{indent}{id} {}", printable(name))?;
                while let Some(edge) = edges.next_if(|edge| edge.to == id) {
                    let kind = if edge.programmatic {
                        ", programmatic"
                    } else {
                        ""
                    };
                    writeln!(
                        f,
                        "{indent}    after {}{kind}: {}",
                        edge.from,
                        printable(&edge.reason)
                    )?;
                }
            }
        }
        Ok(())
    }
}

fn parents(recording: &Recording) -> Vec<Option<usize>> {
    let mut parents = vec![None; recording.len()];
    for index in 0..recording.len() {
        if let Command::Conditional(..) = recording.command(index) {
            for body in recording.bodies(index) {
                let marker = body.start - 1;
                parents[marker] = Some(index);
                recording
                    .siblings(body)
                    .for_each(|child| parents[child] = Some(marker));
            }
        }
    }
    parents
}

fn reason(recording: &Recording, edge: &plan::Edge) -> String {
    let (earlier, later) = (
        recording.accesses_of(edge.from),
        recording.accesses_of(edge.to),
    );
    let pairs = later
        .iter()
        .flat_map(|later| earlier.iter().map(move |earlier| (earlier, later)));
    // The cause that says most: real memory, then a read of what was written, an early one first.
    let rank = |(earlier, later): &(&Access, &Access)| {
        let memory = earlier.is_memory() && later.is_memory();
        (
            !memory,
            !earlier.writes(),
            later.usage != Usage::EarlyRead,
            later.writes(),
        )
    };
    let Some((earlier, later)) = pairs.filter(|(a, b)| a.conflicts_with(b)).min_by_key(rank) else {
        return match recording.command(edge.to) {
            Command::Repeat(_) => "a trip ends after all its work".into(),
            _ => "enough work already runs side by side".into(),
        };
    };
    let memory = recording.describe_memory(edge.to, earlier.start.max(later.start));
    match later.usage {
        _ if earlier.is_barrier() || later.is_barrier() => "undeclared work is a barrier".into(),
        _ if *later == Access::CONDITIONAL_ORDER => "loops and branches keep their order".into(),
        _ if !later.is_memory() => "foreign work keeps its order".into(),
        Usage::Read => format!("reads {memory}"),
        Usage::EarlyRead => format!("reads {memory} as a constant"),
        Usage::Write if earlier.writes() => format!("writes {memory} again"),
        Usage::Write => format!("overwrites {memory}, which was being read"),
    }
}

fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// A DOT string. Graphviz reads escapes and HTML entities in labels.
fn quoted(text: &str) -> String {
    let text = printable(text).replace('\\', r"\\").replace('"', "\\\"");
    format!("\"{}\"", text.replace('&', "&amp;"))
}
