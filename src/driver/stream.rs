//! An ordered line of work on one device.

use std::sync::Arc;
use std::{fmt, mem};

use bytemuck::Pod;

use super::allocation::Backing;
use super::event::is_ready;
use super::staging::Staging;
use super::timeline::Timeline;
use super::{Allocation, Buffer, Device, Event, Handle, Heap, Stamp, Work, output, size_in_bytes};
use crate::Result;
use crate::sys::{self, CUevent_flags, CUstream_flags, CallError, Driver};

/// An ordered line of work on one device.
///
/// A buffer may move between streams freely: each use is ordered after the conflicting uses before
/// it. Dropping a stream waits for its work, and for the whole device if it made uploads or
/// temporaries.
#[doc(alias = "CUstream")]
pub struct Stream {
    device: Device,
    raw: Handle<sys::CUstream_st>,
    owned: bool,
    timeline: Arc<Timeline>,
    stamp: Stamp,
    heap: Arc<Heap>,
    staging: Staging,
}

impl Stream {
    /// A new stream, which does not synchronise with the default stream.
    #[doc(alias = "cuStreamCreate")]
    pub fn new(device: &Device) -> Result<Self> {
        let id = Timeline::next_id()?;
        Ok(Self::wrap(id, device, create(device)?, true))
    }

    /// Borrows a stream that other code owns.
    ///
    /// # Safety
    /// `raw` is a stream of the device's primary context, and outlives the result. Nothing else
    /// captures it meanwhile. A per-thread default stream must be the only stream that touches
    /// its buffers, which must all stay on that thread.
    pub unsafe fn from_raw(device: &Device, raw: sys::CUstream) -> Result<Self> {
        Ok(Self::wrap(Timeline::next_id()?, device, Handle(raw), false))
    }

    fn wrap(id: u32, device: &Device, raw: Handle<sys::CUstream_st>, owned: bool) -> Self {
        let timeline = Arc::new(Timeline::new(id, device, raw));
        Self {
            device: device.clone(),
            raw,
            owned,
            stamp: Stamp::new(id, 1),
            heap: Heap::new(device, Some(timeline.clone())),
            timeline,
            staging: Staging::default(),
        }
    }

    /// The device that the stream runs on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The driver's handle, valid while `self` lives.
    #[inline]
    pub fn raw(&self) -> sys::CUstream {
        self.raw.get()
    }

    /// Waits for all that the stream has been given.
    #[doc(alias = "cuStreamSynchronize")]
    pub fn synchronize(&mut self) -> Result<()> {
        // SAFETY: the stream is live.
        Ok(unsafe { self.device.bind()?.cuStreamSynchronize(self.raw()) }?)
    }

    /// Whether all that the stream has been given is done.
    #[doc(alias = "cuStreamQuery")]
    pub fn is_idle(&mut self) -> Result<bool> {
        // SAFETY: the stream is live.
        is_ready(unsafe { self.device.bind()?.cuStreamQuery(self.raw()) })
    }

    /// The point after all that the stream has been given.
    #[doc(alias = "cuEventRecord")]
    pub fn mark(&mut self) -> Result<Event> {
        // SAFETY: the stream is live.
        unsafe {
            Event::record(
                &self.device,
                self.raw(),
                CUevent_flags::CU_EVENT_DISABLE_TIMING,
            )
        }
    }

    /// [`Stream::mark`], with the time for [`Event::elapsed_since`].
    pub fn timing_mark(&mut self) -> Result<Event> {
        // SAFETY: the stream is live.
        unsafe { Event::record(&self.device, self.raw(), CUevent_flags::CU_EVENT_DEFAULT) }
    }

    /// Orders later work after `event`. Buffers never need this; borrowed memory may.
    #[doc(alias = "cuStreamWaitEvent")]
    pub fn wait(&mut self, event: &Event) -> Result<()> {
        // SAFETY: the stream and the event are live.
        Ok(unsafe { (self.device.bind()?).cuStreamWaitEvent(self.raw(), event.raw(), 0) }?)
    }

    /// Memory with no promised value, from the device's pool: for weights and state.
    /// Temporaries belong to [`Queue::alloc`](crate::Queue::alloc).
    #[doc(alias = "cuMemAllocAsync")]
    pub fn alloc<T: Pod>(&mut self, len: usize) -> Result<Buffer<T>> {
        // SAFETY: the call writes one address, and the stream is live.
        self.alloc_with(len, |driver, address, bytes, stream| unsafe {
            driver.cuMemAllocAsync(address, bytes, stream)
        })
    }

    pub(super) fn alloc_with<T: Pod>(
        &self,
        len: usize,
        allocate: impl FnOnce(&Driver, &mut u64, usize, sys::CUstream) -> Result<(), CallError>,
    ) -> Result<Buffer<T>> {
        let bytes = size_in_bytes::<T>(len)?;
        if bytes == 0 {
            return self.heap.allocate(0, self).map(Buffer::new);
        }
        let driver = self.device.bind()?;
        self.device.count_allocation();
        let address = output(|address| allocate(driver, address, bytes, self.raw()))?;
        let allocation = Allocation::new(&self.device, (address, bytes), Backing::Pool, Some(self));
        Ok(Buffer::new(allocation))
    }

    /// Bytes of device memory that the stream keeps for [`Queue::alloc`](crate::Queue::alloc).
    pub fn scratch_bytes(&self) -> usize {
        self.heap.backed()
    }

    /// Waits for the stream, and returns the scratch memory above its last live temporary.
    pub fn trim_scratch(&mut self) -> Result<()> {
        self.heap.clone().trim(|| self.synchronize())
    }

    /// Copies `bytes` out now, and to `to` in stream order.
    ///
    /// # Safety
    /// The stream may write that many bytes at `to`.
    pub(crate) unsafe fn upload_bytes(&mut self, mut to: u64, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let (from, staged) = self.staging.stage(&self.timeline, bytes)?;
            let copy = Work::Copy {
                to,
                from,
                bytes: staged,
            };
            // SAFETY: the staged bytes stay until the copy is done.
            unsafe { copy.run(self) }?;
            (to, bytes) = (to + staged as u64, &bytes[staged..]);
        }
        Ok(())
    }

    /// Waits for the stream, and reads memory.
    ///
    /// # Safety
    /// The stream may read `len` elements at `from`.
    pub(crate) unsafe fn download<T: Pod>(&mut self, from: u64, len: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); len];
        let (to, bytes) = (values.as_mut_ptr() as u64, size_of_val(&values[..]));
        if bytes > 0 {
            // SAFETY: a copy to pageable memory is done when the call returns.
            unsafe { Work::Copy { to, from, bytes }.run(self) }?;
        }
        self.synchronize()?;
        Ok(values)
    }

    /// Uses from now on are pending, until [`Stream::close_recording`].
    pub(crate) fn open_recording(&mut self) {
        self.next_epoch(true);
    }

    /// Call it after the recording is submitted.
    pub(crate) fn close_recording(&mut self) {
        self.next_epoch(false);
    }

    fn next_epoch(&mut self, records: bool) {
        let ended = self.stamp.serial();
        let next = ended % Stamp::LAST_SERIAL + 1;
        self.stamp = Stamp::new(self.id(), next);
        self.timeline
            .end_epoch(ended, if records { next } else { 0 });
    }

    #[inline]
    pub(crate) fn stamp(&self) -> Stamp {
        self.stamp
    }

    #[inline]
    pub(crate) fn id(&self) -> u32 {
        self.stamp.timeline()
    }

    pub(crate) fn heap(&self) -> &Arc<Heap> {
        &self.heap
    }

    pub(super) fn timeline(&self) -> &Arc<Timeline> {
        &self.timeline
    }
}

pub(super) fn create(device: &Device) -> Result<Handle<sys::CUstream_st>> {
    let (driver, flags) = (device.bind()?, CUstream_flags::CU_STREAM_NON_BLOCKING);
    // SAFETY: the call writes one handle.
    output(|raw| unsafe { driver.cuStreamCreate(raw, flags.0 as _) }).map(Handle)
}

/// # Safety
/// `raw` came from [`create`], and is not used again.
pub(super) unsafe fn destroy(device: &Device, raw: Handle<sys::CUstream_st>) {
    // SAFETY: passed on.
    device.retire(move |driver| Ok(unsafe { driver.cuStreamDestroy_v2(raw.get()) }?));
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Err(error) = self.synchronize().or_else(|_| self.device.synchronize()) {
            tracing::warn!(%error, "a dropped stream's work failed");
        }
        self.timeline.finish();
        drop(mem::take(&mut self.staging));
        if self.heap.has_live_blocks() {
            let (heap, device) = (self.heap.clone(), self.device.clone());
            (self.device).retire(move |_| heap.trim(|| device.synchronize()));
        }
        if self.owned {
            // SAFETY: nothing can reach the stream any more.
            unsafe { destroy(&self.device, self.raw) };
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:p} on {:?})", self.raw(), self.device)
    }
}
