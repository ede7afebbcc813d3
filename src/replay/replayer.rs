//! Graphs with eager meaning.

use std::panic::{self, AssertUnwindSafe};
use std::{fmt, mem};

use super::cache::Cache;
use super::explain::{END_OF_STEP, Explanation};
use super::foreign::{self, nvtx};
use super::queue::{Owner, Queue, Recorder};
use super::stats::{Fallback, Ran, Stats};
use super::{check, eager};
use crate::driver::{Device, Stream};
use crate::record::Recording;
use crate::{Error, Result};

/// Runs a step as a CUDA graph, with the result that it would have eagerly.
///
/// The step's closure runs every time, on the host alone. Its recording is compared with the graphs
/// already built: one that matches is launched, and one that differs in values is patched first. A
/// new recording runs eagerly, and is built when it repeats. So no scalar or pointer is ever stale,
/// and nothing needs invalidating.
///
/// ```no_run
/// use cuda_replay::{Device, Replayer, Stream};
///
/// let mut stream = Stream::new(&Device::new(0)?)?;
/// let (mut state, mut next) = (stream.zeros::<u32>(1024)?, stream.zeros::<u32>(1024)?);
/// let mut replayer = Replayer::new();
/// for position in 0..100 {
///     replayer.run(&mut stream, |q| {
///         q.copy(&mut next, &state)?;
///         q.fill(next.slice_mut(position..=position), position as u32)?;
///         std::mem::swap(&mut state, &mut next);
///         Ok(())
///     })?;
/// }
/// # Ok::<(), cuda_replay::Error>(())
/// ```
#[derive(Default)]
pub struct Replayer {
    recording: Recording,
    session: Session,
}

/// What a [`Replayer`] may hold. Past these, the graph that was used longest ago is evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The most graphs. The default is 256.
    pub max_graphs: usize,
    /// The most operations in all graphs together. The default is 262,144.
    pub max_operations: usize,
    /// With less free device memory than this, steps run eagerly. The default is 256 MiB.
    pub min_free_memory: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_graphs: 256,
            max_operations: 1 << 18,
            min_free_memory: 256 << 20,
        }
    }
}

/// The part of a Replayer that its queue submits to.
#[derive(Default)]
pub(super) struct Session {
    device: Option<Device>,
    cache: Cache,
    pub(super) foreign: foreign::Cache,
    pub(super) checking: bool,
    stats: Stats,
    /// The first `segments` are the last step's. The rest lend their capacity.
    history: Vec<Submitted>,
    segments: usize,
}

struct Submitted {
    recording: Recording,
    ran: Ran,
    ended_by: String,
}

impl Replayer {
    /// A Replayer with the default limits. It serves the device of the first stream that it runs on.
    pub fn new() -> Self {
        Self::default()
    }

    /// A Replayer with other limits.
    pub fn with_limits(limits: Limits) -> Self {
        let mut replayer = Self::default();
        replayer.session.cache.limits = limits;
        replayer
    }

    /// Calls `step` once, and submits what it queued. This does not wait for the GPU.
    ///
    /// If `step` fails or panics, what it had queued still runs, as it would eagerly.
    pub fn run<R>(
        &mut self,
        stream: &mut Stream,
        step: impl FnOnce(&mut Queue<'_>) -> Result<R>,
    ) -> Result<R> {
        self.session.checking = false;
        self.step(stream, step)
    }

    /// [`Replayer::run`], in checking mode: each segment runs eagerly, in another order that its
    /// edges allow, and as a graph, each time from the same memory. Memory ends as it does eagerly.
    ///
    /// This is slow, since it copies all that a segment declares to the host. Memory that no
    /// operation declares is not put back between runs, and kernels must be deterministic.
    ///
    /// # Errors
    /// [`Error::Mismatch`] names the first operation whose output differs.
    pub fn check<R>(
        &mut self,
        stream: &mut Stream,
        step: impl FnOnce(&mut Queue<'_>) -> Result<R>,
    ) -> Result<R> {
        self.session.checking = true;
        self.step(stream, step)
    }

    fn step<R>(
        &mut self,
        stream: &mut Stream,
        step: impl FnOnce(&mut Queue<'_>) -> Result<R>,
    ) -> Result<R> {
        let _range = nvtx::range(c"cuda-replay step");
        let Self { recording, session } = self;
        session.begin_step(stream.device())?;
        stream.open_recording();
        let recorder = Recorder {
            recording,
            owner: Owner::Replayer(session),
            refusal: None,
            in_body: false,
        };
        let mut queue = Queue::new(stream, Some(recorder));
        let stepped = panic::catch_unwind(AssertUnwindSafe(|| step(&mut queue)));
        let submitted = session.submit(recording, stream, END_OF_STEP);
        let result = stepped.unwrap_or_else(|panic| panic::resume_unwind(panic));
        submitted.and(result)
    }

    /// What has happened so far.
    pub fn stats(&self) -> Stats {
        let Session { stats, cache, .. } = &self.session;
        Stats {
            evictions: cache.evictions,
            graphs: cache.graphs as u64,
            ..*stats
        }
    }

    /// The last step: its segments, their edges, and the reason for each.
    pub fn explain(&self) -> Explanation {
        let segments = &self.session.history[..self.session.segments];
        Explanation::new(
            segments
                .iter()
                .map(|s| (&s.recording, s.ran, s.ended_by.as_str())),
        )
    }
}

impl Session {
    fn begin_step(&mut self, device: &Device) -> Result<()> {
        let own = self.device.get_or_insert_with(|| device.clone());
        if own != device {
            let problem = format!("this Replayer serves {own:?}; make another for {device:?}");
            return Err(Error::invalid("stream", problem));
        }
        self.history.truncate(self.segments);
        self.segments = 0;
        self.stats.steps += 1;
        Ok(())
    }

    /// Runs the stream's open recording, closes it, and leaves `recording` empty.
    pub(super) fn submit(
        &mut self,
        recording: &mut Recording,
        stream: &mut Stream,
        cause: &str,
    ) -> Result<()> {
        let mut result = Ok(());
        if !recording.is_empty() {
            let _range = nvtx::range(c"cuda-replay segment");
            let mut ran = Ran::Eagerly(Fallback::New);
            // SAFETY: the queue claimed each operation's memory, and the recording is still open.
            result = unsafe {
                let checking = self.checking;
                let mut run = |stream: &mut Stream| {
                    let launched = self.cache.launch(recording, stream, checking);
                    ran = launched.unwrap_or_else(Ran::Eagerly);
                    launched.map_or_else(
                        |_| eager::run(recording, 0..recording.len(), stream),
                        |_| Ok(()),
                    )
                };
                if checking {
                    check::run(recording, stream, run)
                } else {
                    run(stream)
                }
            };
            if self.stats.count(ran) == 1
                && matches!(ran, Ran::Eagerly(why) if why != Fallback::New)
            {
                tracing::warn!("a segment {ran}; Replayer::stats counts any more");
            }
            self.remember(recording, ran, cause);
        } else if cause != END_OF_STEP {
            self.remember(recording, Ran::Empty, cause);
        }
        stream.close_recording();
        recording.clear();
        result
    }

    fn remember(&mut self, recording: &mut Recording, ran: Ran, cause: &str) {
        if self.segments == self.history.len() {
            self.history.push(Submitted {
                recording: Recording::default(),
                ran,
                ended_by: String::new(),
            });
        }
        let entry = &mut self.history[self.segments];
        mem::swap(&mut entry.recording, recording);
        entry.ran = ran;
        cause.clone_into(&mut entry.ended_by);
        self.segments += 1;
    }

    pub(super) fn count_host_loop(&mut self, reason: &str) {
        self.stats.fallbacks.host_loop += 1;
        if self.stats.fallbacks.host_loop == 1 {
            tracing::warn!(
                reason,
                "the host drives a loop or a branch; Replayer::stats counts any more"
            );
        }
    }
}

impl fmt::Debug for Replayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replayer").field(&self.stats()).finish()
    }
}
