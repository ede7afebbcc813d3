//! Keeps destructors and stream captures apart.
//!
//! A free, a destroy or a synchronisation on any thread can invalidate a capture. So every
//! destructor goes through [`Device::retire`], which puts it off while a capture is open.

use std::sync::{Condvar, Mutex, PoisonError};
use std::{mem, ptr};

use super::{Device, lock};
use crate::Result;
use crate::sys::Driver;

type Destructor = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct Retirement {
    state: Mutex<State>,
    none_running: Condvar,
}

#[derive(Default)]
struct State {
    captures: usize,
    running: usize,
    waiting: Vec<Destructor>,
}

/// Holds a device's destructors back for as long as it lives.
pub(super) struct Reprieve(Device);

impl Device {
    /// Runs `destroy` in this context: now, or when the last open capture ends.
    pub(crate) fn retire(
        &self,
        destroy: impl FnOnce(&'static Driver) -> Result<()> + Send + 'static,
    ) {
        let retirement = self.retirement();
        let mut state = lock(&retirement.state);
        if state.captures > 0 {
            let device = self.clone();
            state.waiting.push(Box::new(move || device.retire(destroy)));
            return;
        }
        state.running += 1;
        drop(state);
        let _running = Running(retirement);

        // A drop can come between any two calls, so it leaves the thread's context as it was.
        let driver = self.driver();
        // SAFETY: the context is never released.
        let pushed = unsafe { driver.cuCtxPushCurrent_v2(self.raw_context()) };
        if let Err(error) = destroy(driver) {
            tracing::warn!(%error, "a destructor failed");
        }
        if pushed.is_ok() {
            // SAFETY: the call writes one handle.
            _ = unsafe { driver.cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
        }
    }

    /// [`Device::retire`], once the device is idle: for what work on any stream may still use.
    pub(crate) fn retire_when_idle(
        &self,
        destroy: impl FnOnce(&'static Driver) -> Result<()> + Send + 'static,
    ) {
        self.retire(|driver| {
            // SAFETY: the call takes no argument. It fails once a fault has stopped all work.
            let idle = unsafe { driver.cuCtxSynchronize() };
            destroy(driver)?;
            Ok(idle?)
        });
    }
}

struct Running<'a>(&'a Retirement);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.running -= 1;
        if state.running == 0 {
            self.0.none_running.notify_all();
        }
    }
}

impl Reprieve {
    pub(super) fn begin(device: &Device) -> Self {
        let Retirement {
            state,
            none_running,
        } = device.retirement();
        let idle = none_running.wait_while(lock(state), |state| state.running > 0);
        idle.unwrap_or_else(PoisonError::into_inner).captures += 1;
        Self(device.clone())
    }
}

impl Drop for Reprieve {
    fn drop(&mut self) {
        let mut state = lock(&self.0.retirement().state);
        state.captures -= 1;
        if state.captures == 0 {
            let waiting = mem::take(&mut state.waiting);
            drop(state);
            waiting.into_iter().for_each(|destructor| destructor());
        }
    }
}
