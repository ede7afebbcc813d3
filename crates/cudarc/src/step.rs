//! The step that is running on this thread, which the engine's calls find through their handle.

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::ptr;

use cuda_replay::driver::Capture;
use cuda_replay::{Queue, Result};

use crate::kernels::Kernels;
use crate::tripwire::Tripwire;

thread_local! {
    /// The steps of a pipeline's streams may nest, so each links to the one around it.
    static INNERMOST: Cell<*const ()> = const { Cell::new(ptr::null()) };
}

/// What the engine's calls are recorded into.
pub struct Recorder<'a, 'q> {
    pub queue: &'a mut Queue<'q>,
    pub kernels: &'a mut Kernels,
}

pub struct Step<'a, 'q> {
    /// Each `ReplayStream` has one, so it also says whose step this is.
    tripwire: &'a Tripwire,
    armed: Cell<Option<Capture>>,
    /// Kept so that the step fails even if the engine ignores an earlier error.
    caught: OnceCell<String>,
    recorder: RefCell<Recorder<'a, 'q>>,
    outer: *const (),
}

impl<'a, 'q> Step<'a, 'q> {
    /// Runs `body` as this thread's step on the tripwire's stream.
    pub fn run<R>(
        tripwire: &'a Tripwire,
        recorder: Recorder<'a, 'q>,
        body: impl FnOnce() -> R,
    ) -> Result<R> {
        let step = Self {
            tripwire,
            armed: Cell::new(Some(tripwire.arm()?)),
            caught: OnceCell::new(),
            recorder: RefCell::new(recorder),
            outer: INNERMOST.get(),
        };
        INNERMOST.set(ptr::from_ref(&step).cast());
        let outcome = body();
        step.disarm().map(|()| outcome)
    }

    /// Gives `visit` the step that this thread is running on the tripwire's stream, if any.
    #[inline]
    pub fn find<R>(tripwire: &Tripwire, visit: impl FnOnce(Option<&Step>) -> R) -> R {
        let mut link = INNERMOST.get();
        // SAFETY: a step stays in place on this thread's stack until its drop unlinks it. `visit`
        // must accept any lifetimes, so it can neither keep the step nor store borrows in it.
        while let Some(step) = unsafe { link.cast::<Step>().as_ref() } {
            if ptr::eq(step.tripwire, tripwire) {
                return visit(Some(step));
            }
            link = step.outer;
        }
        visit(None)
    }

    /// `None` inside foreign work, whose calls go to cudarc.
    #[inline]
    pub fn recorder(&self) -> Option<RefMut<'_, Recorder<'a, 'q>>> {
        self.recorder.try_borrow_mut().ok()
    }

    /// Fails if anything has been caught so far. Otherwise frees cudarc's stream for `work`.
    pub fn disarmed<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let outcome = self.disarm().and_then(|()| work());
        self.armed.set(Some(self.tripwire.arm()?));
        outcome
    }

    fn disarm(&self) -> Result<()> {
        if let Some(armed) = self.armed.take()
            && let Some(problem) = self.tripwire.disarm(armed)?
        {
            self.caught.get_or_init(|| problem);
        }
        self.caught
            .get()
            .map_or(Ok(()), |c| Err(Tripwire::error(c)))
    }
}

impl Drop for Step<'_, '_> {
    fn drop(&mut self) {
        INNERMOST.set(self.outer);
    }
}
