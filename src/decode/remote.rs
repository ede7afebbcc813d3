//! Reaching a running loop from another thread.

use crate::HostWords;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// Stops a [`Decoder`](super::Decoder)'s loop from any thread, within two steps.
#[derive(Clone)]
pub struct Remote {
    /// The device reads this word at each step, and hands back once it has made that many.
    step_limit: HostWords<u32>,
    asked: Arc<Asked>,
}

#[derive(Default)]
struct Asked {
    interrupt: AtomicBool,
    cancel_all: AtomicBool,
}

impl Remote {
    pub(super) fn new(step_limit: HostWords<u32>) -> Self {
        Self {
            step_limit,
            asked: Arc::default(),
        }
    }

    /// Makes the current run return, or else the next, with its sequences left to resume.
    /// Call it when a request is waiting for a row.
    pub fn interrupt(&self) {
        self.asked.interrupt.store(true, SeqCst);
        self.allow_steps(0);
    }

    /// Cancels the sequences that the current run has, or else those of the next.
    pub fn cancel_all(&self) {
        self.asked.cancel_all.store(true, SeqCst);
        self.allow_steps(0);
    }

    /// A run allows its steps before it looks at what was asked, and an asker withdraws them
    /// after asking. So one of the two always sees the other.
    pub(super) fn allow_steps(&self, steps: u32) {
        self.step_limit[0].store(steps, SeqCst);
    }

    pub(super) fn take_interrupt(&self) -> bool {
        self.asked.interrupt.swap(false, SeqCst)
    }

    pub(super) fn take_cancel_all(&self) -> bool {
        self.asked.cancel_all.swap(false, SeqCst)
    }
}
