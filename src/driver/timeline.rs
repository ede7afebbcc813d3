//! The side of a stream that buffers and other threads see.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use super::allocation::Release;
use super::{Device, Event, Handle, lock};
use crate::sys::{self, CUevent_flags, Driver};
use crate::{Error, Result};

/// How many epochs end in an event after another stream has waited for this one.
const MARKED_EPOCHS: usize = 32;

/// Who used a buffer, and how: a timeline's id, the serial of its epoch, and a write bit.
///
/// An epoch is one recording, or the eager work between two. Serials start at 1, and wrap.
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
    /// The ends of the latest epochs, oldest first. Waiting for one of these, and not for all that
    /// the stream has been given since, is what lets the stages of a pipeline overlap.
    epoch_ends: VecDeque<(u32, Arc<Event>)>,
    epochs_to_mark: usize,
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
                epoch_ends: VecDeque::new(),
                epochs_to_mark: 0,
            }),
        }
    }

    /// Ends an epoch, whose work is all submitted. `open` is the next one's serial if it records.
    pub(super) fn end_epoch(&self, serial: u32, open: u32) {
        let mut state = lock(&self.state);
        self.open.store(open, Ordering::Release);
        let held = mem::take(&mut state.held);
        if state.epochs_to_mark > 0 {
            state.epochs_to_mark -= 1;
            drop(state);
            let end = self.mark().ok().flatten();
            state = lock(&self.state);
            state
                .epoch_ends
                .extend(end.map(|end| (serial, Arc::new(end))));
            let kept = if state.epochs_to_mark > 0 {
                MARKED_EPOCHS
            } else {
                0
            };
            let surplus = state.epoch_ends.len().saturating_sub(kept);
            state.epoch_ends.drain(..surplus);
        }
        drop(state);
        held.into_iter().for_each(Release::run);
    }

    /// Whether the use that `stamp` describes is recorded, and not yet submitted.
    pub(super) fn is_pending(&self, stamp: Stamp) -> bool {
        stamp.serial() == self.open.load(Ordering::Acquire)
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

    /// The end of the epoch of `stamp`, or a later point.
    fn mark_after(&self, stamp: Stamp) -> Result<Option<Arc<Event>>> {
        let mut state = lock(&self.state);
        state.epochs_to_mark = MARKED_EPOCHS;
        let age = |serial: u32| serial.wrapping_sub(stamp.serial()) & Stamp::LAST_SERIAL;
        let mut ends = state.epoch_ends.iter();
        if let Some((_, end)) = ends.find(|(serial, _)| age(*serial) < Stamp::LAST_SERIAL / 2) {
            return Ok(Some(end.clone()));
        }
        drop(state);
        Ok(self.mark()?.map(Arc::new))
    }

    /// Orders what this stream does next after `earlier`'s use `stamp`, or after all its work.
    pub(super) fn follow(&self, earlier: &Timeline, stamp: Option<Stamp>) -> Result<()> {
        let event = match stamp {
            Some(stamp) => earlier.mark_after(stamp)?,
            None => earlier.mark()?.map(Arc::new),
        };
        let Some(event) = event else {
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
        let mut state = lock(&self.state);
        state.raw = None;
        state.epoch_ends.clear();
    }

    pub(super) fn is_finished(&self) -> bool {
        lock(&self.state).raw.is_none()
    }
}
