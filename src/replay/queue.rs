//! One interface for work, whether it is launched at once or recorded.

use std::sync::Arc;

use super::control::Trip;
use super::foreign;
use super::frozen::Footprint;
use super::replayer::Session;
use crate::driver::{Arg, Device, Kernel, LaunchConfig, Reach, Span, Stream, Usage, Work};
use crate::record::{Access, Captured, Recording};
use crate::{Error, Result, sys};

/// The driver's time to build a graph grows faster than the graph, so a step splits at this length.
const LONGEST_SEGMENT: usize = 4096;

/// Where a step sends its work.
///
/// [`Stream::queue`] gives one that launches at once. [`Replayer::run`](super::Replayer::run) and
/// [`Graph::freeze`](super::Graph::freeze) give one that records. The results are the same.
pub struct Queue<'s> {
    pub(super) stream: &'s mut Stream,
    pub(super) recorder: Option<Recorder<'s>>,
    /// The innermost loop that the work is in.
    pub(super) trip: Option<&'s Trip<'s>>,
    indirect: &'s [(Span<'s>, Usage)],
}

pub(super) struct Recorder<'s> {
    pub(super) recording: &'s mut Recording,
    pub(super) owner: Owner<'s>,
    /// Set where the closure cannot run again. It keeps the first thing that could not be
    /// recorded, so that a closure which ignores the error cannot leave a gap in the graph.
    pub(super) refusal: Option<&'s mut Option<String>>,
    pub(super) in_body: bool,
}

pub(super) enum Owner<'s> {
    Replayer(&'s mut Session),
    Frozen(&'s mut Footprint),
}

/// What happens to a queue's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Eager,
    /// A Replayer's step, outside any body.
    Step,
    /// The same, in checking mode.
    Checked,
    /// A frozen graph, outside any body.
    Frozen,
    /// The body of a loop or branch, in a step or in a frozen graph.
    Body,
}

impl Stream {
    /// A queue that launches each operation at once, in stream order.
    #[inline]
    pub fn queue(&mut self) -> Queue<'_> {
        Queue::new(self, None)
    }
}

impl<'s> Queue<'s> {
    #[inline]
    pub(super) fn new(stream: &'s mut Stream, recorder: Option<Recorder<'s>>) -> Self {
        Self {
            stream,
            recorder,
            trip: None,
            indirect: &[],
        }
    }

    /// Closures get a queue of their own, so that nothing they do to it can affect this one.
    pub(super) fn reborrow(&mut self) -> Queue<'_> {
        let recorder = self.recorder.as_mut().map(|recorder| Recorder {
            recording: recorder.recording,
            owner: match &mut recorder.owner {
                Owner::Replayer(session) => Owner::Replayer(session),
                Owner::Frozen(footprint) => Owner::Frozen(footprint),
            },
            refusal: recorder.refusal.as_deref_mut(),
            in_body: recorder.in_body,
        });
        Queue {
            stream: self.stream,
            recorder,
            trip: self.trip,
            indirect: self.indirect,
        }
    }

    /// The device that the work runs on.
    #[inline]
    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    /// Whether the work runs later, and not as it is queued.
    #[inline]
    pub fn is_recording(&self) -> bool {
        self.recorder.is_some()
    }

    /// Launches a kernel. Generated launchers call this.
    ///
    /// A kernel that is given no memory is ordered against everything.
    ///
    /// # Errors
    /// If the arguments do not fit the parameters, or belong to another device.
    ///
    /// # Safety
    /// With this configuration and these values, the kernel touches only the memory in `args` and
    /// in the enclosing [`Queue::touching`], and only as declared.
    #[inline(always)]
    #[doc(alias = "cuLaunchKernel")]
    pub unsafe fn launch(
        &mut self,
        kernel: &Kernel,
        config: LaunchConfig,
        args: &[Arg<'_>],
    ) -> Result<()> {
        kernel.check(self.device(), args)?;
        if config.is_empty() {
            return Ok(());
        }
        if (self.recorder.as_ref())
            .is_some_and(|r| r.recording.len() >= LONGEST_SEGMENT && r.refusal.is_none())
        {
            self.end_long_segment()?;
        }
        self.claim_all(args)?;
        let Some(Recorder { recording, .. }) = &mut self.recorder else {
            // SAFETY: the memory is claimed, and the caller vouches for the kernel.
            return unsafe { launch_now(self.stream, kernel, config, args) };
        };
        // What a kernel reaches indirectly, it may reach before its wait.
        recording.launch(
            kernel,
            &config,
            args,
            kernel.waits() && self.indirect.is_empty(),
        );
        if !declare_all(recording, args, self.indirect) {
            recording.declare(Access::BARRIER);
        }
        Ok(())
    }

    /// Declares memory that every kernel launched in `work` may reach without being given it:
    /// through a table of pointers, a struct passed by value or a tensor map.
    ///
    /// That memory is then ordered and checked like an argument.
    pub fn touching<R>(
        &mut self,
        memory: &[Arg<'_>],
        work: impl FnOnce(&mut Queue<'_>) -> Result<R>,
    ) -> Result<R> {
        let declared = memory.iter().filter_map(Arg::access);
        let indirect: Vec<_> = self.indirect.iter().copied().chain(declared).collect();
        work(&mut Queue {
            indirect: &indirect,
            ..self.reborrow()
        })
    }

    /// Runs `work` outside any graph. In a Replayer, this ends one segment and starts the next.
    ///
    /// # Errors
    /// [`Error::NotRecordable`] in a frozen graph.
    pub fn eagerly<R>(&mut self, work: impl FnOnce(&mut Queue<'_>) -> Result<R>) -> Result<R> {
        Trip::excuse(self.trip);
        self.between_segments("eager work", work)
    }

    /// Submits what is recorded, and then runs `work` on an eager queue.
    pub(crate) fn between_segments<R>(
        &mut self,
        cause: &str,
        work: impl FnOnce(&mut Queue<'_>) -> Result<R>,
    ) -> Result<R> {
        struct Reopen<'a>(&'a mut Stream);
        impl Drop for Reopen<'_> {
            fn drop(&mut self) {
                self.0.open_recording();
            }
        }

        let (recording, session) = match &mut self.recorder {
            None => return work(&mut self.reborrow()),
            Some(Recorder {
                recording,
                owner: Owner::Replayer(session),
                refusal: None,
                ..
            }) => (recording, session),
            Some(_) => return Err(self.refuse(cause)),
        };
        let paused = Reopen(self.stream);
        session.submit(recording, paused.0, cause)?;
        work(&mut Queue {
            stream: paused.0,
            recorder: None,
            trip: self.trip,
            indirect: self.indirect,
        })
    }

    #[cold]
    fn end_long_segment(&mut self) -> Result<()> {
        self.between_segments("its length", |_| Ok(()))
    }

    /// The error for work that a frozen graph or a body cannot hold.
    #[cold]
    pub(crate) fn refuse(&mut self, reason: &str) -> Error {
        if let Some(refusal) = (self.recorder.as_mut()).and_then(|r| r.refusal.as_deref_mut()) {
            refusal.get_or_insert_with(|| reason.into());
        }
        let reason = reason.into();
        Error::NotRecordable { reason }
    }

    pub(crate) fn mode(&self) -> Mode {
        match self.recorder.as_ref().map(|r| (r.in_body, &r.owner)) {
            None => Mode::Eager,
            Some((true, _)) => Mode::Body,
            Some((false, Owner::Frozen(_))) => Mode::Frozen,
            Some((false, Owner::Replayer(session))) if session.checking => Mode::Checked,
            Some((false, Owner::Replayer(_))) => Mode::Step,
        }
    }

    /// Orders the next operation after other streams' use of `span`, and keeps the memory for it.
    #[inline(always)]
    pub(super) fn claim(&mut self, span: Span<'_>, usage: Usage, reach: Reach) -> Result<()> {
        let writes = usage == Usage::Write;
        if let (Some(trip), true) = (self.trip, writes) {
            trip.note_write(span);
        }
        let Some(allocation) = span.allocation else {
            return Ok(());
        };
        let Some(Recorder {
            recording, owner, ..
        }) = &mut self.recorder
        else {
            return allocation.claim(self.stream, writes, reach);
        };
        if let Some(name) = allocation.announce(self.stream.stamp()) {
            recording.name(allocation, Some(name));
        }
        match owner {
            Owner::Replayer(_) => allocation.claim(self.stream, writes, reach),
            Owner::Frozen(footprint) => footprint.add(allocation, writes, self.stream),
        }
    }

    #[inline(always)]
    fn claim_all(&mut self, args: &[Arg<'_>]) -> Result<()> {
        for (span, usage) in args.iter().filter_map(Arg::access) {
            self.claim(span, usage, Reach::OwnDevice)?;
        }
        for &(span, usage) in self.indirect {
            self.claim(span, usage, Reach::OwnDevice)?;
        }
        Ok(())
    }
}

/// For the foreign door.
impl Queue<'_> {
    pub(crate) fn raw_stream(&self) -> sys::CUstream {
        self.stream.raw()
    }

    /// On an eager queue: orders the stream for work on `memory`, and returns it.
    pub(crate) fn order_on_stream(&mut self, memory: &[Arg<'_>]) -> Result<sys::CUstream> {
        Trip::excuse(self.trip);
        self.claim_all(memory)?;
        self.device().bind()?;
        Ok(self.raw_stream())
    }

    /// On a recording queue: adds a child graph. A barrier is ordered against everything.
    pub(crate) fn append_captured(
        &mut self,
        captured: Arc<Captured>,
        memory: &[Arg<'_>],
        barrier: bool,
    ) -> Result<()> {
        self.claim_all(memory)?;
        if barrier {
            Trip::excuse(self.trip);
        }
        let recording = &mut self.recorder.as_mut().expect("the queue records").recording;
        recording.captured(captured);
        declare_all(recording, memory, self.indirect);
        recording.declare(if barrier {
            Access::BARRIER
        } else {
            Access::FOREIGN_ORDER
        });
        Ok(())
    }

    pub(crate) fn foreign_cache(&mut self) -> Option<&mut foreign::Cache> {
        match &mut self.recorder.as_mut()?.owner {
            Owner::Replayer(session) => Some(&mut session.foreign),
            Owner::Frozen(_) => None,
        }
    }
}

/// Returns whether there was anything to declare.
#[inline(always)]
fn declare_all(
    recording: &mut Recording,
    args: &[Arg<'_>],
    indirect: &[(Span<'_>, Usage)],
) -> bool {
    let before = recording.accesses().len();
    for (span, usage) in args.iter().filter_map(Arg::access) {
        recording.declare(Access::new(span, usage));
    }
    for &(span, usage) in indirect {
        recording.declare(Access::new(span, usage));
    }
    recording.accesses().len() > before
}

unsafe fn launch_now(
    stream: &Stream,
    kernel: &Kernel,
    config: LaunchConfig,
    args: &[Arg<'_>],
) -> Result<()> {
    let mut arguments = Vec::with_capacity(2 * args.len());
    kernel.pack(args, &mut arguments);
    let arguments = &arguments;
    // SAFETY: the caller vouches for the launch.
    unsafe {
        Work::Launch {
            kernel,
            config,
            arguments,
        }
        .run(stream)
    }
}
