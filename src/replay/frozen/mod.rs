//! Graphs that are recorded once, and fail closed.

mod argument;
mod footprint;
mod phases;

pub use argument::Argument;
pub(super) use footprint::Footprint;

use std::fmt;

use super::carried::Carried;
use super::explain::{END_OF_STEP, Explanation};
use super::instance::Instance;
use super::overlap;
use super::queue::Queue;
use super::stats::Ran;
use crate::driver::{Buffer, Stream};
use crate::{Error, Result, sys};
use phases::Arrangement;

/// A step recorded once, whose launch costs what `cuGraphLaunch` does.
///
/// The closure does not run again, so it cannot change host state: it is `Fn`, over [`Carried`]
/// device memory. The graph keeps no buffer alive. If one that it uses is dropped or replaced, the
/// next launch is an error. Dropping a graph that has temporaries waits for the device.
///
/// ```no_run
/// use cuda_replay::{Device, Graph, Stream};
///
/// let mut stream = Stream::new(&Device::new(0)?)?;
/// let mut pair = (stream.zeros::<f32>(1024)?, stream.zeros::<f32>(1024)?);
/// let mut graph = Graph::freeze(&mut stream, &mut pair, |q, (state, next)| {
///     q.copy(&mut *next, &*state)?;
///     std::mem::swap(state, next);
///     Ok(())
/// })?;
/// graph.launch(&mut stream, &mut pair)?;
/// # Ok::<(), cuda_replay::Error>(())
/// ```
pub struct Graph {
    /// One graph for each arrangement that the closure's swaps go through, in order.
    phases: Vec<(Arrangement, Instance)>,
    next_phase: usize,
    footprint: Footprint,
    /// The bytes of the uploads. Each launch claims it, which orders launches on different streams.
    _uploads: Buffer<u8>,
}

impl Graph {
    /// Records `step` and builds its graph. Nothing runs, and `carried` is left as it was.
    ///
    /// `step` is called more than once: to find host state that changes, and for each arrangement
    /// of the buffers that it swaps.
    ///
    /// # Errors
    /// [`Error::NotRecordable`] for a host read, eager work, or host state that changes.
    pub fn freeze<C: Carried + ?Sized>(
        stream: &mut Stream,
        carried: &mut C,
        step: impl Fn(&mut Queue<'_>, &mut C) -> Result<()>,
    ) -> Result<Self> {
        let mut footprint = Footprint::new(stream.device());
        let recorded = phases::record(stream, &mut footprint, carried, &step)?;
        footprint.check()?;
        if footprint.heap().has_live_blocks() {
            let reason = "a temporary that outlives the closure".into();
            return Err(Error::NotRecordable { reason });
        }
        // A launch borrows only what is carried, and the host may be reading the rest.
        if let Some(host) = footprint
            .written()
            .find(|a| a.is_host_memory() && !recorded[0].0.holds(a))
        {
            let reason = format!("a write to {}, which is not carried", host.describe());
            return Err(Error::NotRecordable { reason });
        }

        let mut bytes: Vec<u8> = (recorded.iter().flat_map(|(_, r)| &r.uploads).copied()).collect();
        bytes.push(0);
        let uploads = stream.upload(&bytes)?;
        footprint.add(uploads.allocation(), true, stream)?;
        let (mut phases, mut address) = (Vec::new(), uploads.address());
        for (arrangement, recording) in recorded {
            let instance = Instance::build(&recording, overlap::plan(&recording), address, stream)?;
            address += recording.uploads.len() as u64;
            phases.push((arrangement, instance));
        }
        Ok(Self {
            phases,
            next_phase: 0,
            footprint,
            _uploads: uploads,
        })
    }

    /// Queues one run of the step, and makes its swaps in `carried`.
    ///
    /// # Errors
    /// [`Error::Stale`] names a buffer that was dropped, or is no longer where the graph has it.
    #[doc(alias = "cuGraphLaunch")]
    pub fn launch<C: Carried + ?Sized>(
        &mut self,
        stream: &mut Stream,
        carried: &mut C,
    ) -> Result<()> {
        let count = self.phases.len();
        let mut phase = self.next_phase;
        if let Some(slot) = self.phases[phase].0.mismatch(carried) {
            self.footprint.check()?;
            let matching =
                (0..count).find(|&other| self.phases[other].0.mismatch(carried).is_none());
            phase = matching.ok_or_else(|| self.phases[phase].0.stale(slot))?;
        }
        let exec = &self.phases[phase].1.exec;
        // SAFETY: all the graph's memory is alive and ordered, and the instance keeps its kernels.
        (self.footprint).while_claimed(stream, |stream| unsafe { exec.launch(stream) })?;
        if count > 1 {
            self.next_phase = (phase + 1) % count;
            self.phases[self.next_phase].0.apply(carried);
        }
        Ok(())
    }

    /// The plan of the next launch.
    pub fn explain(&self) -> Explanation {
        let recording = &self.phases[self.next_phase].1.recording;
        Explanation::new([(recording, Ran::Frozen, END_OF_STEP)].into_iter())
    }

    /// The instance that the next launch uses, valid while `self` lives. Launching it by hand skips
    /// every check, and the swaps.
    pub fn raw(&self) -> sys::CUgraphExec {
        self.phases[self.next_phase].1.exec.raw()
    }

    /// The graph that [`Graph::raw`] was made from.
    pub fn raw_graph(&self) -> sys::CUgraph {
        self.phases[self.next_phase].1.graph.raw()
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (operations, phases) = (self.phases[0].1.recording.len(), self.phases.len());
        write!(f, "Graph({operations} operations, {phases} phases)")
    }
}
