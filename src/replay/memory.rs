//! Allocation, copies and fills on a queue, and their shorthands on a stream.

use bytemuck::Pod;

use super::cache::INBOX_BYTES;
use super::queue::{Owner, Queue, Recorder};
use crate::driver::{Buffer, Reach, Span, Stream, Usage, View, ViewMut, Work, size_in_bytes};
use crate::record::Access;
use crate::{Error, Result};

impl Queue<'_> {
    /// Memory with no promised value. It is legal in any graph or body, and once the stream's
    /// scratch memory has grown to fit a step, it makes no driver call.
    pub fn alloc<T: Pod>(&mut self, len: usize) -> Result<Buffer<T>> {
        let heap = match self.recorder.as_ref().map(|recorder| &recorder.owner) {
            Some(Owner::Frozen(footprint)) => footprint.heap(),
            _ => self.stream.heap(),
        };
        let allocation = heap.allocate(size_in_bytes::<T>(len)?, self.stream)?;
        if let Some(Recorder { recording, .. }) = &mut self.recorder {
            recording.name(&allocation, None);
        }
        Ok(Buffer::new(allocation))
    }

    /// [`Queue::alloc`], filled with zeros.
    pub fn zeros<T: Pod>(&mut self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = self.alloc(len)?;
        self.fill(&mut buffer, T::zeroed())?;
        Ok(buffer)
    }

    /// Uploads `values`, which are copied out before this returns.
    ///
    /// A step's segment holds up to 1 MiB of uploads. One that does not fit runs between segments.
    #[doc(alias = "cuMemcpyHtoDAsync")]
    pub fn write<'a, T: Pod>(&mut self, to: impl Into<ViewMut<'a, T>>, values: &[T]) -> Result<()> {
        let to = to.into();
        same_length(to.len(), values.len())?;
        self.write_bytes(to.span, bytemuck::cast_slice(values))
    }

    fn write_bytes(&mut self, to: Span<'_>, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        if let Some(Recorder {
            recording,
            owner: Owner::Replayer(_),
            ..
        }) = &self.recorder
            && recording.uploads.len() + bytes.len() > INBOX_BYTES
        {
            return self.between_segments("over 1 MiB of uploads", |q| q.write_bytes(to, bytes));
        }
        self.claim(to, Usage::Write, Reach::OwnDevice)?;
        let Some(Recorder { recording, .. }) = &mut self.recorder else {
            // SAFETY: the memory is claimed, and as long as `bytes`.
            return unsafe { self.stream.upload_bytes(to.address, bytes) };
        };
        recording.upload(to.address, bytes);
        recording.declare(Access::new(to, Usage::Write));
        Ok(())
    }

    /// Waits for the work so far, and downloads. In a Replayer, this ends a segment.
    ///
    /// # Errors
    /// [`Error::NotRecordable`] in a frozen graph.
    #[doc(alias = "cuMemcpyDtoHAsync")]
    pub fn read<'a, T: Pod>(&mut self, from: impl Into<View<'a, T>>) -> Result<Vec<T>> {
        let from = from.into();
        self.between_segments("a host read", |q| {
            q.claim(from.span, Usage::Read, Reach::AnyDevice)?;
            // SAFETY: the memory is claimed.
            unsafe { q.stream.download(from.address(), from.len()) }
        })
    }

    /// Copies between any two of device, pinned and mapped memory. A copy to or from another GPU
    /// runs between segments, ordered against that GPU's streams.
    #[doc(alias("cuMemcpyAsync", "cuMemcpyPeerAsync"))]
    pub fn copy<'a, 'b, T: Pod>(
        &mut self,
        to: impl Into<ViewMut<'a, T>>,
        from: impl Into<View<'b, T>>,
    ) -> Result<()> {
        let (to, from) = (to.into(), from.into());
        same_length(to.len(), from.len())?;
        self.copy_bytes(to.span, from.span)
    }

    /// The spans are equally long, and do not overlap.
    pub(super) fn copy_bytes(&mut self, to: Span<'_>, from: Span<'_>) -> Result<()> {
        if to.bytes == 0 {
            return Ok(());
        }
        let mut allocations = to.allocation.into_iter().chain(from.allocation);
        if allocations.any(|allocation| !allocation.is_local_to(self.device())) {
            return self
                .between_segments("a copy between GPUs", |q| q.copy_between_devices(to, from));
        }
        self.claim(from, Usage::Read, Reach::OwnDevice)?;
        self.claim(to, Usage::Write, Reach::OwnDevice)?;
        let Some(Recorder { recording, .. }) = &mut self.recorder else {
            let (to, from, bytes) = (to.address, from.address, to.bytes);
            // SAFETY: both ranges are claimed.
            return unsafe { Work::Copy { to, from, bytes }.run(self.stream) };
        };
        recording.copy(to.address, from.address, to.bytes);
        recording.declare(Access::new(from, Usage::Read));
        recording.declare(Access::new(to, Usage::Write));
        Ok(())
    }

    fn copy_between_devices(&mut self, to: Span<'_>, from: Span<'_>) -> Result<()> {
        self.claim(from, Usage::Read, Reach::AnyDevice)?;
        self.claim(to, Usage::Write, Reach::AnyDevice)?;
        let [target, source] = [to, from].map(|span| {
            (span
                .allocation
                .map_or(self.device(), |allocation| allocation.device()))
            .raw_context()
        });
        let (driver, stream) = (self.device().bind()?, self.stream.raw());
        // SAFETY: both ranges are claimed, and each is named with its context.
        unsafe {
            driver.cuMemcpyPeerAsync(to.address, target, from.address, source, to.bytes, stream)
        }?;
        Ok(())
    }

    /// Sets every element to `value`.
    #[doc(alias = "cuMemsetD32Async")]
    pub fn fill<'a, T: Pod>(&mut self, to: impl Into<ViewMut<'a, T>>, value: T) -> Result<()> {
        self.fill_bytes(
            to.into().span,
            bytemuck::bytes_of(&value),
            align_of::<T>().min(4),
        )
    }

    /// `to` is aligned to `unit`, which divides the pattern.
    fn fill_bytes(&mut self, to: Span<'_>, pattern: &[u8], unit: usize) -> Result<()> {
        if to.bytes == 0 {
            return Ok(());
        }
        if pattern.chunks(unit).any(|chunk| *chunk != pattern[..unit]) {
            // No memset has such a pattern, so one element is doubled until it fills the range.
            let mut filled = pattern.len();
            self.write_bytes(to.part(0, filled), pattern)?;
            while filled < to.bytes {
                let more = filled.min(to.bytes - filled);
                self.copy_bytes(to.part(filled, more), to.part(0, more))?;
                filled += more;
            }
            return Ok(());
        }
        let value =
            (pattern[..unit].iter().rev()).fold(0, |value, &byte| value << 8 | u32::from(byte));
        let (count, unit) = (to.bytes / unit, unit as u8);
        self.claim(to, Usage::Write, Reach::OwnDevice)?;
        let Some(Recorder { recording, .. }) = &mut self.recorder else {
            let to = to.address;
            // SAFETY: the range is claimed.
            return unsafe {
                Work::Fill {
                    to,
                    value,
                    unit,
                    count,
                }
                .run(self.stream)
            };
        };
        recording.fill(to.address, value, unit, count);
        recording.declare(Access::new(to, Usage::Write));
        Ok(())
    }
}

impl Stream {
    /// [`Stream::alloc`], filled with zeros.
    pub fn zeros<T: Pod>(&mut self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = self.alloc(len)?;
        self.queue().fill(&mut buffer, T::zeroed())?;
        Ok(buffer)
    }

    /// [`Stream::alloc`], filled with `values`.
    pub fn upload<T: Pod>(&mut self, values: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.alloc(values.len())?;
        self.write(&mut buffer, values)?;
        Ok(buffer)
    }

    /// [`Queue::write`] on this stream.
    pub fn write<'a, T: Pod>(&mut self, to: impl Into<ViewMut<'a, T>>, values: &[T]) -> Result<()> {
        self.queue().write(to, values)
    }

    /// [`Queue::read`] on this stream.
    pub fn read<'a, T: Pod>(&mut self, from: impl Into<View<'a, T>>) -> Result<Vec<T>> {
        self.queue().read(from)
    }
}

fn same_length(to: usize, from: usize) -> Result<()> {
    if to != from {
        let problem = format!("the source has {from} elements, and the destination {to}");
        return Err(Error::invalid("copy", problem));
    }
    Ok(())
}
