//! Memory pools of one's own.

use bytemuck::Pod;

use super::{Buffer, Device, Handle, Stream, output};
use crate::sys::{self, CUmemPool_attribute as Attribute};
use crate::{Error, Result};

/// A pool that keeps freed memory for its next allocation, until it is trimmed or dropped.
///
/// Its buffers may outlive it.
#[derive(Debug)]
#[doc(alias = "CUmemoryPool")]
pub struct MemoryPool {
    device: Device,
    raw: Handle<sys::CUmemPoolHandle_st>,
}

impl MemoryPool {
    /// An empty pool.
    #[doc(alias = "cuMemPoolCreate")]
    pub fn new(device: &Device) -> Result<Self> {
        let driver = device.bind()?;
        let properties = sys::CUmemPoolProps {
            allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: device.location(),
            ..Default::default()
        };
        // SAFETY: the call writes one handle.
        let raw = Handle(output(|raw| unsafe {
            driver.cuMemPoolCreate(raw, &properties)
        })?);
        let device = device.clone();
        let pool = Self { device, raw };
        let (threshold, mut keep) = (Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
        // SAFETY: this attribute is a 64-bit count.
        unsafe { driver.cuMemPoolSetAttribute(raw.get(), threshold, (&raw mut keep).cast()) }?;
        Ok(pool)
    }

    /// Memory with no promised value.
    #[doc(alias = "cuMemAllocFromPoolAsync")]
    pub fn alloc<T: Pod>(&self, stream: &mut Stream, len: usize) -> Result<Buffer<T>> {
        if *stream.device() != self.device {
            return Err(Error::invalid("stream", "it is not on the pool's GPU"));
        }
        // SAFETY: the call writes one address, and the pool and the stream are live.
        stream.alloc_with(len, |driver, address, bytes, stream| unsafe {
            driver.cuMemAllocFromPoolAsync(address, bytes, self.raw.get(), stream)
        })
    }

    /// Returns unused memory to the device, until at most `keep` bytes are reserved.
    #[doc(alias = "cuMemPoolTrimTo")]
    pub fn trim(&self, keep: usize) -> Result<()> {
        // SAFETY: the pool is live.
        Ok(unsafe { self.device.bind()?.cuMemPoolTrimTo(self.raw.get(), keep) }?)
    }

    /// Bytes of device memory that the pool holds, in use or not.
    pub fn reserved(&self) -> Result<usize> {
        let (driver, reserved) = (
            self.device.bind()?,
            Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
        );
        // SAFETY: this attribute is a 64-bit count.
        let bytes = output(|bytes: &mut u64| unsafe {
            driver.cuMemPoolGetAttribute(self.raw.get(), reserved, (&raw mut *bytes).cast())
        })?;
        Ok(bytes as usize)
    }
}

impl Drop for MemoryPool {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: the driver keeps a pool until its last allocation is freed.
        (self.device).retire(move |driver| Ok(unsafe { driver.cuMemPoolDestroy(raw.get()) }?));
    }
}
