//! cudarc's copies, recorded.

use std::{ptr, slice};

use cuda_replay::{Error, Result};
use cudarc::driver::{DevicePtr, DevicePtrMut, DeviceRepr, ValidAsZeroBits};

use crate::ReplayStream;
use crate::borrow::{bytes, bytes_mut};

/// Each of these is the `CudaStream` method of its name, and panics where that does.
impl ReplayStream {
    /// Copies from the host. The bytes are taken now, so `src` may change or go at once.
    pub fn memcpy_htod<T: DeviceRepr, Src, Dst>(&self, src: &Src, dst: &mut Dst) -> Result<()>
    where
        Src: AsRef<[T]> + ?Sized,
        Dst: DevicePtr<T> + DevicePtrMut<T>,
    {
        let src = src.as_ref();
        assert!(dst.len() >= src.len());
        self.record(|recorder| {
            // SAFETY: a `DeviceRepr` is copied as its bytes, and `dst` is this stream's to use.
            let (dst, src) = unsafe {
                let src = slice::from_raw_parts(src.as_ptr().cast::<u8>(), size_of_val(src));
                (bytes_mut(dst).slice(..src.len()), src)
            };
            recorder.queue.write(dst, src)
        })
        .unwrap_or_else(|| (**self).memcpy_htod(src, dst).map_err(Error::other))
    }

    /// Copies on the device.
    pub fn memcpy_dtod<T, Src, Dst>(&self, src: &Src, dst: &mut Dst) -> Result<()>
    where
        Src: DevicePtr<T>,
        Dst: DevicePtr<T> + DevicePtrMut<T>,
    {
        assert!(dst.len() >= src.len());
        self.record(|recorder| {
            // SAFETY: both are this stream's to use.
            let (dst, src) = unsafe { (bytes_mut(dst), bytes(src)) };
            recorder.queue.copy(dst.slice(..src.len()), src)
        })
        .unwrap_or_else(|| (**self).memcpy_dtod(src, dst).map_err(Error::other))
    }

    /// Fills with zeros.
    pub fn memset_zeros<T: DeviceRepr + ValidAsZeroBits, Dst>(&self, dst: &mut Dst) -> Result<()>
    where
        Dst: DevicePtr<T> + DevicePtrMut<T>,
    {
        // SAFETY: `dst` is this stream's to use.
        self.record(|recorder| recorder.queue.fill(unsafe { bytes_mut(dst) }, 0))
            .unwrap_or_else(|| (**self).memset_zeros(dst).map_err(Error::other))
    }

    /// Reads back. In a step, this submits what was recorded and starts the next segment.
    pub fn clone_dtoh<T: DeviceRepr, Src: DevicePtr<T>>(&self, src: &Src) -> Result<Vec<T>> {
        self.disarmed(|queue| {
            // SAFETY: `src` is this stream's to use, and its bytes are `src.len()` values of `T`.
            unsafe {
                let read = queue.read(bytes(src))?;
                let mut values = Vec::<T>::with_capacity(src.len());
                ptr::copy_nonoverlapping(read.as_ptr(), values.as_mut_ptr().cast(), read.len());
                values.set_len(src.len());
                Ok(values)
            }
        })
        .unwrap_or_else(|| (**self).clone_dtoh(src).map_err(Error::other))
    }

    /// As [`clone_dtoh`](Self::clone_dtoh), into the start of `dst`.
    pub fn memcpy_dtoh<T: DeviceRepr, Src, Dst>(&self, src: &Src, dst: &mut Dst) -> Result<()>
    where
        Src: DevicePtr<T>,
        Dst: AsMut<[T]> + ?Sized,
    {
        dst.as_mut()[..src.len()].swap_with_slice(&mut self.clone_dtoh(src)?);
        Ok(())
    }

    /// Waits for all the work so far. In a step, this also starts the next segment.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the work has no key and declares no accesses.
        unsafe {
            self.foreign(cuda_replay::Foreign::new("synchronize"), || {
                (**self).synchronize()
            })
        }
    }
}
