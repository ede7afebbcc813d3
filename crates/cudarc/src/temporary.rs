//! Memory that a step allocates and frees, with no driver call.

use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use cuda_replay::{Buffer, Error, Result};
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, SyncOnDrop,
    ValidAsZeroBits,
};

use crate::ReplayStream;
use crate::borrow::address;

/// A `CudaSlice` that may be made and dropped inside a step. It may outlive the step too.
///
/// The slice does not own its memory. Swap whole `Temporary` values, never the slices inside them.
pub struct Temporary<T> {
    slice: ManuallyDrop<CudaSlice<T>>,
    /// `None` if no step was running, so that cudarc allocated the slice.
    memory: Option<(Buffer<u8>, ReplayStream)>,
}

impl ReplayStream {
    /// Stands for `CudaStream::alloc`.
    ///
    /// # Safety
    /// The memory is unset, so it must be written before it is read back.
    pub unsafe fn temporary<T: DeviceRepr>(&self, len: usize) -> Result<Temporary<T>> {
        let size = (len.checked_mul(size_of::<T>()))
            .ok_or_else(|| Error::invalid("length", format!("{len} elements overflow a size")))?;
        let buffer = (self.record(|recorder| recorder.queue.alloc::<u8>(size))).transpose()?;
        // SAFETY: the buffer has this size and outlives the slice, which never frees it.
        let slice = unsafe {
            match &buffer {
                Some(buffer) => self.upgrade_device_ptr(buffer.address(), len),
                None => self.alloc(len).map_err(Error::other)?,
            }
        };
        Ok(Temporary {
            slice: ManuallyDrop::new(slice),
            memory: buffer.map(|buffer| (buffer, self.clone())),
        })
    }

    /// Stands for `CudaStream::alloc_zeros`.
    pub fn temporary_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
    ) -> Result<Temporary<T>> {
        // SAFETY: it is written next.
        let mut temporary = unsafe { self.temporary(len) }?;
        self.memset_zeros(&mut temporary).map(|()| temporary)
    }

    /// Stands for `CudaStream::clone_htod`.
    pub fn temporary_from<T: DeviceRepr>(&self, values: &[T]) -> Result<Temporary<T>> {
        // SAFETY: it is written next.
        let mut temporary = unsafe { self.temporary(values.len()) }?;
        self.memcpy_htod(values, &mut temporary).map(|()| temporary)
    }
}

impl<T> Drop for Temporary<T> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let slice = unsafe { ManuallyDrop::take(&mut self.slice) };
        let Some((buffer, stream)) = self.memory.take() else {
            return;
        };
        if address(&slice) != buffer.address() {
            // Whoever holds our slice now must keep its memory.
            mem::forget(buffer);
            assert!(
                std::thread::panicking(),
                "the CudaSlice of a Temporary was moved out of it"
            );
            return;
        }
        slice.leak();
        if !stream.is_stepping() {
            // The allocator does not see what the engine has queued on its own stream since.
            let synchronized = (**stream).synchronize();
            stream.context().record_err(synchronized);
        }
    }
}

impl<T> Deref for Temporary<T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        &self.slice
    }
}

impl<T> DerefMut for Temporary<T> {
    fn deref_mut(&mut self) -> &mut CudaSlice<T> {
        &mut self.slice
    }
}

impl<T> DeviceSlice<T> for Temporary<T> {
    fn len(&self) -> usize {
        self.slice.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.slice.stream()
    }
}

impl<T> DevicePtr<T> for Temporary<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.slice.device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for Temporary<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.slice.device_ptr_mut(stream)
    }
}
