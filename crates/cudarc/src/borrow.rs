//! cudarc's objects as cuda-replay's.

use cuda_replay::audit::Audit;
use cuda_replay::bytemuck::Pod;
use cuda_replay::{Device, Error, Result, Stream, View, ViewMut};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream, DevicePtr, DevicePtrMut};

/// The device of a cudarc context, which must be the primary one, as `CudaContext::new` gives.
pub fn device(context: &CudaContext) -> Result<Device> {
    let device = Device::new(context.ordinal())?;
    if device.raw_context() != context.cu_ctx().cast() {
        let problem = "it is not the device's primary context; make it with `CudaContext::new`";
        return Err(Error::invalid("cudarc context", problem));
    }
    Ok(device)
}

/// A [`Stream`] that queues its work on cudarc's, in order with what cudarc queues there.
///
/// # Safety
/// cudarc's stream outlives the result, and is not captured meanwhile. If it is the per-thread
/// stream, the result stays on this thread.
pub unsafe fn stream(stream: &CudaStream) -> Result<Stream> {
    // SAFETY: the caller's promise.
    unsafe { Stream::from_raw(&device(stream.context())?, stream.cu_stream().cast()) }
}

/// A cudarc slice or view, for cuda-replay to read.
///
/// # Safety
/// The work that uses the result is submitted before the memory is freed, and in order with the
/// slice's own stream. cudarc's event tracking does not see it.
#[inline]
pub unsafe fn view<T: Pod>(slice: &impl DevicePtr<T>) -> View<'_, T> {
    // SAFETY: the caller's promise.
    unsafe { View::from_raw(address(slice), slice.len()) }
}

/// A cudarc slice or view, for cuda-replay to write.
///
/// # Safety
/// As for [`view`].
#[inline]
pub unsafe fn view_mut<T: Pod, S>(slice: &mut S) -> ViewMut<'_, T>
where
    S: DevicePtr<T> + DevicePtrMut<T>,
{
    // SAFETY: the caller's promise.
    unsafe { ViewMut::from_raw(address(slice), slice.len()) }
}

/// Begins an audit of a graph that cudarc captured.
///
/// # Safety
/// The modules of the graph's kernels are still loaded.
pub unsafe fn audit(context: &CudaContext, graph: &CudaGraph) -> Result<Audit> {
    // SAFETY: a `CudaGraph` owns its graph and is not `Sync`. The caller vouches for the modules.
    unsafe { Audit::new(&device(context)?, graph.cu_graph().cast()) }
}

/// Where a slice or view starts, for the key of foreign work or for a C launcher.
#[inline]
pub fn address<T>(slice: &impl DevicePtr<T>) -> u64 {
    let (address, records_a_use) = slice.device_ptr(slice.stream());
    std::mem::forget(records_a_use);
    address
}

/// [`view`] for any element type.
#[inline]
pub(crate) unsafe fn bytes<T>(slice: &impl DevicePtr<T>) -> View<'_, u8> {
    // SAFETY: as for `view`.
    unsafe { View::from_raw(address(slice), slice.num_bytes()) }
}

/// [`view_mut`] for any element type.
#[inline]
pub(crate) unsafe fn bytes_mut<T>(slice: &mut impl DevicePtr<T>) -> ViewMut<'_, u8> {
    // SAFETY: as for `view`.
    unsafe { ViewMut::from_raw(address(slice), slice.num_bytes()) }
}
