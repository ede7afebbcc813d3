//! Captures foreign work, checks its nodes, and makes it fit to be a child graph.

use std::borrow::Cow;
use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use super::fixed_memory::{self, FixedMemory};
use super::node::Work;
use super::region::Region;
use super::snapshot::Snapshot;
use super::{Closure, Foreign};
use crate::driver::{Arg, Capture, Device, RawGraph};
use crate::record::Captured;
use crate::sys::{CUgraphNode, CUstream};
use crate::{Error, Result};

/// The driver backs each graph's allocations in pieces of this size.
const GRAPH_MEMORY_GRANULE: usize = 32 << 20;

/// Why foreign work is not replayed.
pub enum Failure {
    /// It is sound, and can only run eagerly.
    Eager(Cow<'static, str>),
    /// A replay would be wrong, and the caller should know.
    Misuse(Cow<'static, str>),
    Error(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// A capture as it was made.
pub struct Reading {
    graph: RawGraph,
    snapshot: Snapshot,
    handles: Vec<CUgraphNode>,
}

/// A capture that passed its checks.
#[derive(Clone)]
pub struct Replayable {
    pub captured: Arc<Captured>,
    /// Whether it may touch memory that it did not declare.
    pub barrier: bool,
    pub unfit_for_body: Option<Arc<str>>,
    snapshot: Arc<Snapshot>,
}

impl Replayable {
    /// Its nodes, and its bytes of device memory.
    pub fn weight(&self) -> (usize, usize) {
        let sizes =
            (self.snapshot.own_memory.iter()).map(|range| (range.end - range.start) as usize);
        let bytes = sizes.map(|size| size.next_multiple_of(GRAPH_MEMORY_GRANULE));
        (self.snapshot.nodes.len(), bytes.sum())
    }
}

impl Reading {
    /// # Safety
    /// As for [`Queue::foreign`](crate::Queue::foreign).
    pub unsafe fn take(device: &Device, foreign: &Foreign, work: Closure) -> Result<Self, Failure> {
        let mut capture = |stream: CUstream| {
            // SAFETY: the stream is private, or the caller vouches for it.
            let capture = unsafe { Capture::begin(device, stream) }?;
            work(stream)?;
            capture.end()
        };
        let graph = match foreign.stream {
            Some(stream) => capture(stream),
            None => device.with_capture_stream(capture),
        };
        // An error that has nothing to do with the capture comes again when the work runs eagerly.
        let graph = graph
            .map_err(|error| Failure::Eager(format!("its capture failed ({error})").into()))?;
        // SAFETY: the graph is ours, and the caller vouches for its modules.
        let (snapshot, handles) = unsafe { Snapshot::take(device.bind()?, graph.raw()) }?;
        Ok(Self {
            graph,
            snapshot,
            handles,
        })
    }

    /// Stands in for the key of work that has none. Only [`Self::first_difference`] proves a match.
    pub fn digest(&self) -> (&str, u64) {
        ("contents", FxBuildHasher.hash_one(&self.snapshot))
    }

    pub fn first_difference(&self, earlier: &Replayable) -> Option<String> {
        match earlier.snapshot.differences(&self.snapshot) {
            Ok(differences) => (differences.first()).map(|first| {
                format!(
                    "in {}, {}",
                    self.snapshot.label(first.node),
                    first.describe()
                )
            }),
            Err(how) => Some(how),
        }
    }

    pub fn prepare(self, foreign: &Foreign) -> Result<Replayable, Failure> {
        self.refuse_misuse()?;
        let barrier = foreign
            .accesses
            .map_or(Ok(true), |declared| self.may_stray(declared))?;
        let snapshot = &self.snapshot;
        if let Some(node) = snapshot.find(|work| *work == Work::Conditional) {
            let problem = format!("{} cannot be nested in another graph", snapshot.label(node));
            return Err(Failure::Eager(problem.into()));
        }
        let unfit_for_body = (snapshot.find(|work| matches!(work, Work::Synchronize(_))))
            .map(|node| format!("a body may not hold {}", snapshot.label(node)).into());
        let captured = if snapshot
            .find(|work| matches!(work, Work::Allocate | Work::Free))
            .is_some()
        {
            let (work, memory) = self.fix_memory()?;
            // The original keeps whatever objects a library has tied to it.
            Captured::new(foreign.name, work, Box::new((self.graph, memory)))
        } else {
            Captured::new(foreign.name, self.graph, Box::new(()))
        };
        Ok(Replayable {
            captured: Arc::new(captured),
            barrier,
            unfit_for_body,
            snapshot: Arc::new(self.snapshot),
        })
    }

    fn refuse_misuse(&self) -> Result<(), Failure> {
        if self.snapshot.nodes.is_empty() {
            let problem = "nothing was captured; queue it on the stream that the closure is \
                given, or name its own stream with `Foreign::on`";
            return Err(Failure::Misuse(problem.into()));
        }
        let pageable = self.snapshot.pageable_copies(self.graph.device().bind()?)?;
        pageable.first().map_or(Ok(()), |&(node, role)| {
            let label = self.snapshot.label(node);
            let problem = format!(
                "{role} of {label} is pageable memory, which every replay would use again; \
                 copy with the queue, or from pinned memory"
            );
            Err(Failure::Misuse(problem.into()))
        })
    }

    /// Whether a node may point at memory that is not declared. It is an error if one surely does.
    fn may_stray(&self, declared: &[Arg]) -> Result<bool, Failure> {
        let driver = self.graph.device().bind()?;
        let spans: Vec<_> = declared
            .iter()
            .filter_map(Arg::access)
            .map(|(span, _)| span)
            .collect();
        let mut may_stray = false;
        for (node, word) in self.snapshot.outside_pointers() {
            if spans
                .iter()
                .any(|span| (span.address..span.end()).contains(&word.value))
            {
                continue;
            }
            match Region::at(driver, word.value)? {
                Some(region) if region.is_buffer && word.offset.is_none() => {
                    let (label, address) = (self.snapshot.label(node), word.value);
                    let problem = format!(
                        "{word} of {label} points at {address:#x}, which its accesses omit"
                    );
                    return Err(Failure::Misuse(problem.into()));
                }
                found => may_stray |= found.is_some(),
            }
        }
        Ok(may_stray)
    }

    /// The work without its allocation nodes, and the memory that stands in for them.
    fn fix_memory(&self) -> Result<(RawGraph, FixedMemory), Failure> {
        let Self {
            graph,
            snapshot,
            handles,
        } = self;
        let eager = |problem: String| Err(Failure::Eager(problem.into()));
        if let Some(node) = snapshot.unpaired_allocation() {
            return eager(format!(
                "the memory of {} outlives the call",
                snapshot.label(node)
            ));
        }
        if let Some(node) = snapshot.find(|work| matches!(work, Work::Synchronize(_))) {
            return eager(format!(
                "it both allocates and holds {}",
                snapshot.label(node)
            ));
        }
        if snapshot.has_children {
            return eager("it both allocates and launches a graph".into());
        }
        // SAFETY: the snapshot is the graph's, whose other kinds of node were just ruled out.
        match unsafe { FixedMemory::new(graph, snapshot, handles) } {
            Ok(Some(memory)) => {
                // SAFETY: as above, and the memory is backed.
                let work = unsafe { fixed_memory::copy_work(graph.device(), snapshot, handles) }?;
                Ok((work, memory))
            }
            Ok(None) => eager("the driver would not keep its allocations' addresses".into()),
            Err(error) => eager(format!("its allocations got no fixed memory ({error})")),
        }
    }
}
