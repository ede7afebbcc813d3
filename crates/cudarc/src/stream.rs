//! The handle that an engine keeps in place of cudarc's stream.

use std::error::Error as StdError;
use std::ops::Deref;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cuda_replay::{
    Error, Explanation, Foreign, Kernel, Limits, Queue, Replayer, Result, Stats, Stream,
};
use cudarc::driver::{CudaEvent, CudaFunction, CudaStream};

use crate::kernels::Kernels;
use crate::step::{Recorder, Step};
use crate::tripwire::Tripwire;

/// A cudarc stream whose steps are recorded and replayed as graphs.
///
/// It dereferences to cudarc's stream. Its own methods are the ones that a step may call; any other
/// use of the stream during a step makes the step fail, naming what was used. Clones share one
/// [`Replayer`].
#[derive(Clone)]
pub struct ReplayStream(Arc<Shared>);

struct Shared {
    engine: Arc<CudaStream>,
    tripwire: Tripwire,
    state: Mutex<State>,
}

struct State {
    replayer: Replayer,
    kernels: Kernels,
    lane: Lane,
}

/// The stream that steps run on, since the engine's is capturing for the tripwire.
struct Lane {
    stream: Stream,
    /// The same stream, as cudarc sees it.
    alias: Arc<CudaStream>,
    event: CudaEvent,
}

impl Lane {
    /// Runs `work` after what the engine has queued, and before what it queues next.
    fn join<R>(
        &mut self,
        engine: &CudaStream,
        work: impl FnOnce(&mut Stream) -> Result<R>,
    ) -> Result<R> {
        let follow = |first: &CudaStream, second: &CudaStream| {
            let recorded = self.event.record(first);
            (recorded.and_then(|()| second.wait(&self.event))).map_err(Error::other)
        };
        follow(engine, &self.alias)?;
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| work(&mut self.stream)));
        if outcome.is_err() {
            // An error from a drop during the unwinding would stop the join.
            let _ = engine.context().check_err();
        }
        let joined = follow(&self.alias, engine);
        let value = outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        joined.map(|()| value)
    }
}

impl ReplayStream {
    /// Wraps an engine's stream: one of its own, the default stream or the per-thread stream.
    ///
    /// # Errors
    /// If cudarc tracks events between streams, which no graph can hold. Call
    /// `CudaContext::disable_event_tracking` first, as a capture by hand needs too.
    ///
    /// # Safety
    /// A step's work is submitted when the step ends or reads back, and only this stream is
    /// watched until then. So meanwhile no other stream uses or frees the memory that the step
    /// uses. And the `CudaSlice` inside a [`Temporary`](crate::Temporary) is never moved out of it.
    pub unsafe fn new(stream: Arc<CudaStream>) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::with_limits(stream, Limits::default()) }
    }

    /// As [`new`](Self::new), with other bounds on the graphs that are kept.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    pub unsafe fn with_limits(engine: Arc<CudaStream>, limits: Limits) -> Result<Self> {
        refuse_event_tracking(&engine)?;
        let context = engine.context();
        let device = crate::device(context)?;
        let stream = Stream::new(&device)?;
        let state = State {
            replayer: Replayer::with_limits(limits),
            kernels: Kernels::new(&device),
            lane: Lane {
                // SAFETY: the alias is used only while the lane, which owns the stream, is alive.
                alias: unsafe { context.wrap_borrowed_stream(stream.raw().cast()) },
                event: context.new_event(None).map_err(Error::other)?,
                stream,
            },
        };
        Ok(Self(Arc::new(Shared {
            tripwire: Tripwire::new(&device, &engine)?,
            state: Mutex::new(state),
            engine,
        })))
    }

    /// Lets operations that share no written slice run side by side.
    ///
    /// Without this they keep program order, because cudarc lets a kernel write through `&slice`.
    ///
    /// # Safety
    /// Each kernel writes only the slices that it is given by `&mut`, and reads only those that it
    /// is given: none through an address passed as a number. [`check`](Self::check) tests this.
    ///
    /// # Panics
    /// Inside a step.
    pub unsafe fn trust_borrows(&self) {
        self.state().kernels.trusts_borrows = true;
    }

    /// Gives a function programmatic edges, once [borrows are trusted](Self::trust_borrows).
    ///
    /// # Safety
    /// As for [`cuda_replay::Kernel::assume_waits`].
    ///
    /// # Panics
    /// Inside a step.
    pub unsafe fn assume_waits(&self, function: &CudaFunction) -> Result<()> {
        // SAFETY: the caller's promise.
        let vouch = |kernel: Kernel| unsafe { kernel.assume_waits() };
        self.state().kernels.add(function, vouch).map(drop)
    }

    /// Calls `body` once, and runs what it queued on this handle, as a graph if it has been seen.
    ///
    /// A step inside a step of the same stream is part of the outer one.
    ///
    /// # Errors
    /// `body`'s own, after what it had queued is submitted. Or, if it used cudarc's stream
    /// directly, one that says how.
    pub fn step<R, E: From<Error>>(&self, body: impl FnOnce() -> Result<R, E>) -> Result<R, E> {
        self.run(false, body)
    }

    /// As [`step`](Self::step), in the Replayer's [checking mode](Replayer::check).
    pub fn check<R, E: From<Error>>(&self, body: impl FnOnce() -> Result<R, E>) -> Result<R, E> {
        self.run(true, body)
    }

    /// Runs work that goes straight to cudarc's stream: cuBLAS, NCCL or a C launcher.
    ///
    /// Outside a step this only calls `work`. Inside it, this handle is cudarc's stream again.
    ///
    /// # Safety
    /// As for [`Queue::foreign`]. With no key and no accesses, there is nothing to uphold.
    pub unsafe fn foreign<E: Into<Box<dyn StdError + Send + Sync>>>(
        &self,
        foreign: Foreign,
        mut work: impl FnMut() -> Result<(), E>,
    ) -> Result<()> {
        let mut work = || work().map_err(|error| Error::Other(error.into()));
        let foreign = foreign.on(self.cu_stream().cast());
        // SAFETY: the caller's promise, and the stream lives as long as this handle.
        self.disarmed(|queue| unsafe { queue.foreign(foreign, |_| work()) })
            .unwrap_or_else(work)
    }

    /// Queues cuda-replay's own work, such as its sampler, in order with the engine's.
    ///
    /// [`view`](crate::view) and [`view_mut`](crate::view_mut) lend it the engine's slices.
    ///
    /// # Errors
    /// `work`'s own, or if it is called from inside `foreign` or `queue`.
    pub fn queue<R>(&self, work: impl FnOnce(&mut Queue) -> Result<R>) -> Result<R> {
        Step::find(&self.0.tripwire, |step| match step.map(Step::recorder) {
            Some(Some(mut recorder)) => work(recorder.queue),
            Some(None) => Err(Error::invalid("call of `queue`", "the queue is in use")),
            None => (self.state().lane).join(self, |stream| work(&mut stream.queue())),
        })
    }

    /// The Replayer's counts.
    ///
    /// # Panics
    /// Inside a step.
    pub fn stats(&self) -> Stats {
        self.state().replayer.stats()
    }

    /// The plan of the last step.
    ///
    /// # Panics
    /// Inside a step.
    pub fn explain(&self) -> Explanation {
        self.state().replayer.explain()
    }

    pub(crate) fn is_stepping(&self) -> bool {
        Step::find(&self.0.tripwire, |step| step.is_some())
    }

    /// `None` outside a step and inside foreign work, where the call belongs to cudarc.
    #[inline]
    pub(crate) fn record<R>(&self, work: impl FnOnce(&mut Recorder) -> R) -> Option<R> {
        Step::find(&self.0.tripwire, |step| Some(work(&mut *step?.recorder()?)))
    }

    /// As `record`, for work whose result must not be seen if the tripwire has caught anything.
    pub(crate) fn disarmed<R>(
        &self,
        work: impl FnOnce(&mut Queue) -> Result<R>,
    ) -> Option<Result<R>> {
        Step::find(&self.0.tripwire, |step| {
            let mut recorder = step?.recorder()?;
            Some(step?.disarmed(|| work(recorder.queue)))
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        assert!(
            !self.is_stepping(),
            "this method cannot be called inside a step"
        );
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run<R, E: From<Error>>(
        &self,
        checked: bool,
        body: impl FnOnce() -> Result<R, E>,
    ) -> Result<R, E> {
        if self.is_stepping() {
            return body();
        }
        refuse_event_tracking(self)?;
        let State {
            replayer,
            kernels,
            lane,
        } = &mut *self.state();
        let record =
            |queue: &mut Queue| Step::run(&self.0.tripwire, Recorder { queue, kernels }, body);
        lane.join(self, |stream| match checked {
            true => replayer.check(stream, record),
            false => replayer.run(stream, record),
        })?
    }
}

impl Deref for ReplayStream {
    type Target = Arc<CudaStream>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0.engine
    }
}

fn refuse_event_tracking(stream: &CudaStream) -> Result<()> {
    if stream.context().is_managing_stream_synchronization() {
        let problem = "it tracks events between streams; call `disable_event_tracking` on it first";
        return Err(Error::invalid("cudarc context", problem));
    }
    Ok(())
}
