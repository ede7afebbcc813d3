//! A recording built into a graph, whose values can be patched.

use std::ops::Range;

use super::decide::{self, Action};
use super::padding;
use crate::Result;
use crate::driver::{Dependency, Device, Form, Node, RawExec, RawGraph, Stream, Work};
use crate::plan::Plan;
use crate::record::{Command, Recording};

pub(super) struct Instance {
    pub(super) exec: RawExec,
    pub(super) graph: RawGraph,
    /// What the graph now does. It keeps the kernels' modules, and no buffer.
    pub(super) recording: Recording,
    pub(super) plan: Plan,
    /// The node that holds each operation's values, and the handle that it sets, if any.
    nodes: Vec<Option<(Node, u64)>>,
    /// Where the device has the bytes of the recording's uploads.
    uploads: u64,
}

impl Instance {
    pub(super) fn build(
        recording: &Recording,
        plan: Plan,
        uploads: u64,
        stream: &mut Stream,
    ) -> Result<Self> {
        let mut graph = RawGraph::new(stream.device())?;
        let mut builder = Builder {
            recording,
            plan: &plan,
            depths: plan.depths(recording.len()),
            uploads,
            nodes: vec![None; recording.len()],
            last_nodes: vec![None; recording.len()],
        };
        builder.fill(&mut graph, 0..recording.len(), 0)?;
        let nodes = builder.nodes;
        let mut exec = graph.instantiate()?;
        exec.upload(stream)?;
        let mut recording = recording.clone();
        recording.uploads = Vec::new();
        Ok(Self {
            exec,
            graph,
            recording,
            plan,
            nodes,
            uploads,
        })
    }

    /// Takes these operations' values from `new`, which has the same shape. After an error the
    /// instance must not be launched.
    pub(super) fn patch(&mut self, new: &Recording, changed: &[usize]) -> Result<()> {
        self.recording.adopt_values(new, changed);
        changed.iter().try_for_each(|&index| self.update(index))
    }

    /// Gives a node the values that `self.recording` has for it.
    pub(super) fn update(&mut self, index: usize) -> Result<()> {
        let Some((node, handle)) = self.nodes[index] else {
            return Ok(());
        };
        let command = self.recording.command(index);
        // SAFETY: the node is `self.graph`'s, which `self.exec` was made from.
        let update = |work: Work<'_>| unsafe { self.exec.update(node, work) };
        with_work(self.graph.device(), command, self.uploads, handle, update)
    }
}

/// Calls `take` with the work of the node that holds a command's values.
fn with_work<T>(
    device: &Device,
    command: Command<'_>,
    uploads: u64,
    handle: u64,
    take: impl FnOnce(Work<'_>) -> Result<T>,
) -> Result<T> {
    let decision = match command {
        Command::Work(work) => return take(work),
        Command::Upload { to, offset, bytes } => {
            let from = uploads + offset as u64;
            return take(Work::Copy { to, from, bytes });
        }
        Command::Conditional(form, control) => (form.into(), control),
        Command::Repeat(control) => (Action::Repeat, control),
        Command::Captured(_) | Command::Body => unreachable!("these have no values"),
    };
    decide::with_launch(device, Some(handle), decision, take)
}

struct Builder<'a> {
    recording: &'a Recording,
    plan: &'a Plan,
    depths: Vec<usize>,
    uploads: u64,
    nodes: Vec<Option<(Node, u64)>>,
    /// The node that each operation's edges leave from.
    last_nodes: Vec<Option<Node>>,
}

impl Builder<'_> {
    /// `enclosing_loop` is the handle that an end of trip sets.
    fn fill(
        &mut self,
        graph: &mut RawGraph,
        range: Range<usize>,
        enclosing_loop: u64,
    ) -> Result<()> {
        if range.is_empty() {
            padding::pad_empty(graph)?;
        }
        for index in self.recording.siblings(range) {
            self.last_nodes[index] = Some(self.add(graph, index, enclosing_loop)?);
        }
        Ok(())
    }

    fn add(&mut self, graph: &mut RawGraph, index: usize, enclosing_loop: u64) -> Result<Node> {
        let mut after: Vec<_> = (self.plan.edges_into(index).iter())
            .map(|edge| Dependency {
                node: self.last_nodes[edge.from].expect("edges point forwards"),
                programmatic: edge.programmatic,
            })
            .collect();
        let command = self.recording.command(index);
        let handle = match command {
            Command::Captured(captured) => {
                // SAFETY: edges join siblings, whose nodes are in this graph.
                return unsafe { graph.add_child(&after, &captured.graph) };
            }
            Command::Conditional(..) => graph.new_condition(false)?,
            Command::Repeat(_) => {
                after.extend(padding::pad_trip(graph, self.depths[index])?);
                enclosing_loop
            }
            _ => enclosing_loop,
        };
        let device = graph.device().clone();
        // SAFETY: as above.
        let add = |work: Work<'_>| unsafe { graph.add_work(&after, work) };
        let node = with_work(&device, command, self.uploads, handle, add)?;
        self.nodes[index] = Some((node, handle));
        let Command::Conditional(form, _) = command else {
            return Ok(node);
        };

        // The kernel just added sets the handle each time, which also re-arms an inner loop.
        let ranges: Vec<_> = self.recording.bodies(index).collect();
        // SAFETY: `node` is in this graph, and the bodies are dropped before it.
        let (node, bodies) =
            unsafe { graph.add_conditional(&[node.into()], handle, form, ranges.len()) }?;
        let enclosing_loop = if form == Form::While {
            handle
        } else {
            enclosing_loop
        };
        for (mut body, range) in bodies.into_iter().zip(ranges) {
            self.fill(&mut body, range, enclosing_loop)?;
        }
        Ok(node)
    }
}
