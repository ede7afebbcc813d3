//! The door for work that other code queues: cuBLAS, NCCL, C launchers, candle.

pub mod audit;
mod cache;
mod capture;
mod fixed_memory;
mod node;
pub(crate) mod nvtx;
mod region;
mod snapshot;

use std::fmt;
use std::hash::Hash;

use super::queue::{Mode, Owner, Queue};
use crate::driver::{Arg, Event};
use crate::sys::{CUevent_flags, CUstream};
use crate::{Error, Result};
use cache::{Entry, Identity};
use capture::{Failure, Reading, Replayable};

pub(crate) use cache::Cache;

/// Describes a piece of foreign work to [`Queue::foreign`].
#[derive(Clone)]
#[must_use]
pub struct Foreign<'a> {
    name: &'a str,
    key: Identity,
    has_key: bool,
    accesses: Option<&'a [Arg<'a>]>,
    stream: Option<CUstream>,
}

/// The closure that queues the work on the stream that it is given.
type Closure<'a> = &'a mut dyn FnMut(CUstream) -> Result<()>;

impl<'a> Foreign<'a> {
    /// Work with no key and no declared accesses. The name appears in errors and explanations.
    #[inline]
    pub fn new(name: &'a str) -> Self {
        Self {
            name,
            key: Identity::default(),
            has_key: false,
            accesses: None,
            stream: None,
        }
    }

    /// Lets a Replayer capture the work once, and replay it whenever the key comes again.
    ///
    /// The key must cover all that the work depends on, but for the name and the addresses of the
    /// declared accesses, which are added. All that its `Hash` writes is compared, so keys never
    /// collide. [`Replayer::check`](crate::Replayer::check) finds an argument that it misses.
    #[inline]
    pub fn key(mut self, key: impl Hash) -> Self {
        key.hash(&mut self.key);
        self.has_key = true;
        self
    }

    /// Declares all the memory that the work shares with other operations.
    ///
    /// It then runs beside operations that share none, and its buffers are ordered across streams
    /// and watched by frozen graphs. Without this, the work is ordered against everything.
    #[inline]
    pub fn touching(mut self, accesses: &'a [Arg<'a>]) -> Self {
        self.accesses = Some(accesses);
        self
    }

    /// Names the stream that the work goes to, for a library that keeps its own, as candle does.
    ///
    /// A replay runs on the queue's stream. So what the library queues outside [`Queue::foreign`]
    /// is the caller's to order. The legacy default stream cannot be captured, so work on it always
    /// runs eagerly.
    #[inline]
    pub fn on(mut self, stream: CUstream) -> Self {
        self.stream = Some(stream);
        self
    }

    fn memory(&self) -> &'a [Arg<'a>] {
        self.accesses.unwrap_or_default()
    }

    /// Adds the name and the accesses to the key.
    #[inline]
    fn complete_key(&mut self) {
        (self.name, self.accesses.map(<[_]>::len)).hash(&mut self.key);
        for access in self.memory().iter().map(Arg::access) {
            access
                .map(|(span, _)| (span.address, span.bytes))
                .hash(&mut self.key);
        }
    }

    fn blame(&self, problem: &str) -> String {
        format!("foreign work `{}`: {problem}", self.name)
    }
}

impl fmt::Debug for Foreign<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Foreign").field(&self.name).finish()
    }
}

impl Queue<'_> {
    /// Queues work by other code. `work` is given the stream to queue it on.
    ///
    /// | Where | With no key | With a key |
    /// |---|---|---|
    /// | An eager queue | called | called |
    /// | A Replayer's step | called, between two segments | called, then captured, then replayed |
    /// | A body in a step | captured at each step | captured, then replayed |
    /// | A frozen graph | captured | captured |
    ///
    /// Pieces of foreign work keep their order. What a capture allocates and frees gets fixed
    /// memory. Work that cannot be captured runs eagerly, and makes the host drive its loop.
    ///
    /// # Errors
    /// If a capture holds nothing, copies pageable memory, or is given a buffer that its declared
    /// accesses omit. In a frozen graph these are [`Error::NotRecordable`], as is work that cannot
    /// be captured.
    ///
    /// # Safety
    /// `work` queues only on the stream that it is given. Its modules, and any memory that is not
    /// declared, outlive every launch and are not in use on another stream. The key and the
    /// accesses, if given, are complete. Unless the table says "called", `work` must not count on
    /// its effects on the host, since it may be skipped, or called again after a failed capture.
    ///
    /// ```no_run
    /// # use cuda_replay::{Arg, Buffer, Foreign, Queue, Result, sys::CUstream};
    /// # fn launch_norm(x: u64, y: u64, rows: usize, stream: CUstream) -> Result<()> { Ok(()) }
    /// fn norm(q: &mut Queue, x: &Buffer<f32>, y: &mut Buffer<f32>, rows: usize) -> Result<()> {
    ///     let (from, to) = (x.address(), y.address());
    ///     let accesses = [Arg::reads(x), Arg::writes(y)];
    ///     let call = Foreign::new("norm").key(rows).touching(&accesses);
    ///     // SAFETY: the launcher depends on these alone, and only launches a kernel.
    ///     unsafe { q.foreign(call, |stream| launch_norm(from, to, rows, stream)) }
    /// }
    /// ```
    pub unsafe fn foreign(
        &mut self,
        mut foreign: Foreign<'_>,
        mut work: impl FnMut(CUstream) -> Result<()>,
    ) -> Result<()> {
        foreign.complete_key();
        // Each call of a warm step ends here.
        if foreign.has_key
            && self.mode() == Mode::Step
            && let Some(Entry::Captured(known)) = self.cache().get(&foreign.key)
        {
            let (captured, barrier) = (known.captured.clone(), known.barrier);
            return self.append_captured(captured, foreign.memory(), barrier);
        }
        // SAFETY: the caller's promise.
        unsafe { self.queue_foreign(&foreign, &mut work) }
    }

    /// This and the functions below have the contract of [`Queue::foreign`].
    unsafe fn queue_foreign(&mut self, foreign: &Foreign, work: Closure) -> Result<()> {
        let mode = self.mode();
        let in_step = matches!(mode, Mode::Step | Mode::Checked);
        // SAFETY: passed on.
        let found = unsafe {
            match (foreign.has_key, mode) {
                (_, Mode::Eager) => return self.run_foreign(foreign, work),
                (false, _) if in_step => Err(Failure::Eager("it has no key".into())),
                _ if self.foreign_cache().is_none() => {
                    Reading::take(self.device(), foreign, work).and_then(|r| r.prepare(foreign))
                }
                (false, _) => self.find_by_contents(foreign, work),
                (true, _) => self.find_by_key(foreign, work),
            }
        };
        match found {
            Ok(replayable) => match (mode, &replayable.unfit_for_body) {
                (Mode::Body, Some(problem)) => Err(self.refuse(&foreign.blame(problem))),
                _ => {
                    self.append_captured(replayable.captured, foreign.memory(), replayable.barrier)
                }
            },
            Err(Failure::Eager(problem)) if in_step => {
                // SAFETY: passed on.
                let run = |queue: &mut Queue| unsafe { queue.run_foreign(foreign, work) };
                self.between_segments(&foreign.blame(&problem), run)
            }
            Err(Failure::Misuse(problem)) if in_step => {
                Err(Error::invalid("capture", foreign.blame(&problem)))
            }
            Err(Failure::Eager(problem) | Failure::Misuse(problem)) => {
                Err(self.refuse(&foreign.blame(&problem)))
            }
            Err(Failure::Error(error)) => Err(error),
        }
    }

    unsafe fn run_foreign(&mut self, foreign: &Foreign, work: Closure) -> Result<()> {
        let ours = self.order_on_stream(foreign.memory())?;
        let Some(theirs) = foreign.stream.filter(|&theirs| theirs != ours) else {
            return work(ours);
        };
        let device = self.device();
        // SAFETY: both streams are live, and the driver keeps an event that is still awaited.
        let follow = |first, second| unsafe {
            let event = Event::record(device, first, CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
            Ok(device.bind()?.cuStreamWaitEvent(second, event.raw(), 0)?)
        };
        follow(ours, theirs)?;
        let queued = work(theirs);
        queued.and(follow(theirs, ours))
    }

    /// The first call with a key is eager, so that a library can set itself up, and so that a key
    /// which never repeats costs no capture. A body has no such choice.
    unsafe fn find_by_key(
        &mut self,
        foreign: &Foreign,
        work: Closure,
    ) -> Result<Replayable, Failure> {
        let (in_body, checking) = (self.mode() == Mode::Body, self.is_checking());
        let identity = &foreign.key;
        match self.cache().get(identity) {
            Some(Entry::Eager(problem)) => return Err(Failure::Eager(problem.clone())),
            Some(Entry::Captured(known)) if !checking => return Ok(known.clone()),
            Some(Entry::Captured(known)) => {
                let known = known.clone();
                // SAFETY: passed on.
                let fresh = unsafe { Reading::take(self.device(), foreign, work) }?;
                return match fresh.first_difference(&known) {
                    None => Ok(known),
                    Some(difference) => Err(self.missed_argument(foreign, &difference).into()),
                };
            }
            None if !in_body => {
                self.remember(identity, Entry::Seen);
                return Err(Failure::Eager("its key is new".into()));
            }
            None | Some(Entry::Seen) => {}
        }
        // SAFETY: passed on.
        let reading = unsafe { Reading::take(self.device(), foreign, work) };
        let prepared = reading.and_then(|reading| reading.prepare(foreign));
        match &prepared {
            Ok(replayable) => self.remember(identity, Entry::Captured(replayable.clone())),
            Err(Failure::Eager(problem)) => {
                tracing::warn!("{}, so it runs eagerly", foreign.blame(problem));
                self.remember(identity, Entry::Eager(problem.clone()));
            }
            Err(Failure::Misuse(_) | Failure::Error(_)) => {}
        }
        prepared
    }

    /// Gives the earlier capture if this one is the same, so that the step's graph is found again.
    unsafe fn find_by_contents(
        &mut self,
        foreign: &Foreign,
        work: Closure,
    ) -> Result<Replayable, Failure> {
        // SAFETY: passed on.
        let reading = unsafe { Reading::take(self.device(), foreign, work) }?;
        let identity = &mut foreign.key.clone();
        reading.digest().hash(identity);
        if let Some(Entry::Captured(known)) = self.cache().get(identity)
            && reading.first_difference(known).is_none()
        {
            return Ok(known.clone());
        }
        let replayable = reading.prepare(foreign)?;
        self.remember(identity, Entry::Captured(replayable.clone()));
        Ok(replayable)
    }

    #[inline]
    fn cache(&mut self) -> &mut Cache {
        self.foreign_cache().expect("the queue is a Replayer's")
    }

    fn remember(&mut self, identity: &Identity, entry: Entry) {
        let device_memory = self.device().properties().total_memory;
        self.cache().insert(identity, entry, device_memory);
    }

    fn is_checking(&self) -> bool {
        let owner = self.recorder.as_ref().map(|recorder| &recorder.owner);
        matches!(owner, Some(Owner::Replayer(session)) if session.checking)
    }

    fn missed_argument(&self, foreign: &Foreign, difference: &str) -> Error {
        Error::Mismatch {
            operation: self.recorder.as_ref().map_or(0, |r| r.recording.len()),
            name: foreign.name.into(),
            detail: format!("has a key that misses an argument: {difference}"),
        }
    }
}
