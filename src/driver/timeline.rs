//! The side of a stream that buffers and other threads see.

use std::mem;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use super::allocation::Release;
use super::{Device, Event, Handle, lock};
use crate::sys::{self, CUevent_flags, Driver};
use crate::{Error, Result};

/// Who used a buffer, and how: a timeline's id, the serial of its recording, and a write bit.
///
/// Serial 0 is eager work, which is never pending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp(pub(super) u64);

impl Stamp {
    pub(super) const LAST_SERIAL: u32 = u32::MAX >> 1;

    pub(super) fn new(timeline: u32, serial: u32) -> Self {
        Self(u64::from(timeline) << 32 | u64::from(serial) << 1)
    }

    #[inline]
    pub(super) fn writing(self, writes: bool) -> Self {
        Self(self.0 | u64::from(writes))
    }

    #[inline]
    pub(super) fn timeline(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub(super) fn serial(self) -> u32 {
        self.0 as u32 >> 1
    }

    pub(super) fn writes(self) -> bool {
        self.0 & 1 == 1
    }
}

/// Outlives its [`Stream`](super::Stream) for as long as a buffer remembers it.
pub(super) struct Timeline {
    pub(super) id: u32,
    pub(super) device: Device,
    /// The serial of the recording that is not submitted yet, or 0.
    open: AtomicU32,
    state: Mutex<State>,
}

struct State {
    /// `None` once the stream is gone and its work done.
    raw: Option<Handle<sys::CUstream_st>>,
    /// Dropped memory that the open recording uses.
    held: Vec<Release>,
}

impl Timeline {
    pub(super) fn next_id() -> Result<u32> {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        NEXT.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |id| id.checked_add(1))
            .map_err(|_| Error::invalid("stream", "the process has made 2^32 streams"))
    }

    pub(super) fn new(id: u32, device: &Device, raw: Handle<sys::CUstream_st>) -> Self {
        Self {
            id,
            device: device.clone(),
            open: AtomicU32::new(0),
            state: Mutex::new(State {
                raw: Some(raw),
                held: Vec::new(),
            }),
        }
    }

    pub(super) fn open_recording(&self, serial: u32) {
        self.open.store(serial, Ordering::Release);
    }

    /// Call it after the recording is submitted.
    pub(super) fn close_recording(&self) {
        let mut state = lock(&self.state);
        self.open.store(0, Ordering::Release);
        let held = mem::take(&mut state.held);
        drop(state);
        held.into_iter().for_each(Release::run);
    }

    /// Whether the use that `stamp` describes is recorded, and not yet submitted.
    pub(super) fn is_pending(&self, stamp: Stamp) -> bool {
        stamp.serial() != 0 && stamp.serial() == self.open.load(Ordering::Acquire)
    }

    /// Runs `release` again when the recording of `stamp` has been submitted.
    pub(super) fn hold(&self, stamp: Stamp, release: Release) {
        let mut state = lock(&self.state);
        if self.is_pending(stamp) {
            state.held.push(release);
        } else {
            drop(state);
            release.run();
        }
    }

    /// Calls `work` with the stream, in its context, unless the stream is gone.
    pub(super) fn with_stream<T>(
        &self,
        work: impl FnOnce(&Driver, sys::CUstream) -> Result<T>,
    ) -> Result<Option<T>> {
        let state = lock(&self.state);
        (state.raw.map(|raw| work(self.device.bind()?, raw.get()))).transpose()
    }

    /// The end of the work submitted so far, unless the stream is gone.
    pub(super) fn mark(&self) -> Result<Option<Event>> {
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING;
        // SAFETY: the stream cannot go while `with_stream` runs.
        self.with_stream(|_, raw| unsafe { Event::record(&self.device, raw, flags) })
    }

    /// Orders what this stream does next after all that `earlier` has been given.
    pub(super) fn follow(&self, earlier: &Timeline) -> Result<()> {
        let Some(event) = earlier.mark()? else {
            return Ok(());
        };
        // SAFETY: the stream and the event are live.
        let wait =
            |driver: &Driver, raw| Ok(unsafe { driver.cuStreamWaitEvent(raw, event.raw(), 0) }?);
        match self.with_stream(wait)? {
            Some(()) => Ok(()),
            None => event.synchronize(),
        }
    }

    /// Blocks until all that the stream has been given is done.
    pub(super) fn drain(&self) -> Result<()> {
        self.mark()?.map_or(Ok(()), |event| event.synchronize())
    }

    pub(super) fn finish(&self) {
        lock(&self.state).raw = None;
    }

    pub(super) fn is_finished(&self) -> bool {
        lock(&self.state).raw.is_none()
    }
}
