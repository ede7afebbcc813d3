//! Points in a stream's work.

use std::time::Duration;

use super::{Device, Handle, output};
use crate::Result;
use crate::sys::{self, CUevent_flags, CUresult, CallError};

/// A point in a stream's work, from [`Stream::mark`](super::Stream::mark).
#[derive(Debug)]
#[doc(alias = "CUevent")]
pub struct Event {
    device: Device,
    raw: Handle<sys::CUevent_st>,
}

impl Event {
    /// # Safety
    /// `stream` is a live stream of `device`.
    pub(crate) unsafe fn record(
        device: &Device,
        stream: sys::CUstream,
        flags: CUevent_flags,
    ) -> Result<Self> {
        let driver = device.bind()?;
        // SAFETY: the call writes one handle.
        let raw = Handle(output(|raw| unsafe {
            driver.cuEventCreate(raw, flags.0 as _)
        })?);
        let device = device.clone();
        let event = Self { device, raw };
        // SAFETY: the event is new, and the caller vouches for the stream.
        unsafe { driver.cuEventRecord(raw.get(), stream) }?;
        Ok(event)
    }

    /// The driver's handle, valid while `self` lives.
    pub fn raw(&self) -> sys::CUevent {
        self.raw.get()
    }

    /// Waits until the stream reaches this point.
    #[doc(alias = "cuEventSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: `self` owns the event.
        Ok(unsafe { self.device.bind()?.cuEventSynchronize(self.raw()) }?)
    }

    /// Whether the stream has reached this point.
    #[doc(alias = "cuEventQuery")]
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: `self` owns the event.
        is_ready(unsafe { self.device.bind()?.cuEventQuery(self.raw()) })
    }

    /// The GPU's time from `start` to this point, which it waits for. Both must come from
    /// [`Stream::timing_mark`](super::Stream::timing_mark).
    #[doc(alias = "cuEventElapsedTime")]
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        start.synchronize()?;
        self.synchronize()?;
        #[cfg(cuda_at_least = "13.0")]
        let elapsed = sys::Driver::cuEventElapsedTime_v2;
        #[cfg(not(cuda_at_least = "13.0"))]
        let elapsed = sys::Driver::cuEventElapsedTime;
        let driver = self.device.bind()?;
        // SAFETY: both events are live, and the call writes one float.
        let ms = output(|ms| unsafe { elapsed(driver, ms, start.raw(), self.raw()) })?;
        Ok(Duration::from_secs_f64(f64::from(ms.max(0.0)) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: `self` owned the event, and the driver keeps one that is still awaited.
        (self.device).retire(move |driver| Ok(unsafe { driver.cuEventDestroy_v2(raw.get()) }?));
    }
}

pub(super) fn is_ready(query: Result<(), CallError>) -> Result<bool> {
    match query {
        Ok(()) => Ok(true),
        Err(CallError::Failed {
            code: CUresult::CUDA_ERROR_NOT_READY,
            ..
        }) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
