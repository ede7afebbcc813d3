//! Page-locked host memory, which the GPU can address.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicI64, AtomicU32, AtomicU64};
use std::{fmt, slice};

use bytemuck::Pod;

use super::allocation::Backing;
use super::buffer::owner_of_memory;
use super::{Allocation, Device, Handle, output, size_in_bytes};
use crate::{Result, sys};

/// With unified addressing, the host and every GPU see it at one address.
pub(super) struct HostMemory {
    device: Device,
    pointer: Handle<c_void>,
}

impl HostMemory {
    pub(super) fn new(device: &Device, bytes: usize) -> Result<Self> {
        let driver = device.bind()?;
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the call writes one pointer.
        let pointer = output(|to| unsafe { driver.cuMemHostAlloc(to, bytes.max(1), flags) })?;
        let (device, pointer) = (device.clone(), Handle(pointer));
        Ok(Self { device, pointer })
    }

    pub(super) fn pointer(&self) -> *mut u8 {
        self.pointer.get().cast()
    }

    pub(super) fn address(&self) -> u64 {
        self.pointer() as u64
    }

    fn zeroed<T>(device: &Device, len: usize) -> Result<(Arc<Self>, Arc<Allocation>)> {
        let bytes = size_in_bytes::<T>(len)?;
        let memory = Arc::new(Self::new(device, bytes)?);
        // SAFETY: the memory is new, and that long.
        unsafe { memory.pointer().write_bytes(0, bytes) };
        let (extent, backing) = (
            (memory.address(), bytes),
            Backing::Host {
                _memory: memory.clone(),
            },
        );
        Ok((memory, Allocation::new(device, extent, backing, None)))
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        let pointer = self.pointer;
        // SAFETY: its owners drop it only after the work that uses it is done.
        (self.device).retire(move |driver| Ok(unsafe { driver.cuMemFreeHost(pointer.get()) }?));
    }
}

/// Host memory that copies reach at full speed, and the host between copies.
///
/// Dropping it waits for the work that uses it.
#[doc(alias = "cuMemHostAlloc")]
pub struct Pinned<T> {
    pub(crate) allocation: Arc<Allocation>,
    memory: Arc<HostMemory>,
    element: PhantomData<T>,
}

impl<T: Pod> Pinned<T> {
    /// `len` zeros.
    pub fn zeroed(device: &Device, len: usize) -> Result<Self> {
        let (memory, allocation) = HostMemory::zeroed::<T>(device, len)?;
        Ok(Self {
            allocation,
            memory,
            element: PhantomData,
        })
    }

    /// The elements, once the work that writes them is done.
    ///
    /// # Errors
    /// [`Error::Pending`](crate::Error::Pending) inside a step that has recorded a write to them.
    pub fn as_slice(&self) -> Result<&[T]> {
        self.allocation.claim_for_host(false)?;
        // SAFETY: no write is in flight, and a new one needs `&mut self`.
        Ok(unsafe { slice::from_raw_parts(self.memory.pointer().cast(), self.len()) })
    }

    /// The elements, once the work that uses them is done.
    ///
    /// # Errors
    /// [`Error::Pending`](crate::Error::Pending) inside a step that has recorded a use of them.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.allocation.claim_for_host(true)?;
        // SAFETY: no use is in flight, and `self` is borrowed exclusively.
        Ok(unsafe { slice::from_raw_parts_mut(self.memory.pointer().cast(), self.len()) })
    }

    fn allocation(&self) -> &Arc<Allocation> {
        &self.allocation
    }
}

owner_of_memory!(Pinned<T: Pod>);

/// Words that a running kernel and the host share. The host's side is [`HostWords`].
///
/// Dropping it waits for the work that uses it.
pub struct Mapped<T> {
    pub(crate) allocation: Arc<Allocation>,
    host: HostWords<T>,
}

impl<T: Word> Mapped<T> {
    /// `len` zeros.
    pub fn zeroed(device: &Device, len: usize) -> Result<Self> {
        let (memory, allocation) = HostMemory::zeroed::<T>(device, len)?;
        let host = HostWords {
            memory,
            len,
            element: PhantomData,
        };
        Ok(Self { allocation, host })
    }

    /// The host's side. Using it neither waits for the GPU nor is ordered with it.
    pub fn host(&self) -> HostWords<T> {
        self.host.clone()
    }

    fn allocation(&self) -> &Arc<Allocation> {
        &self.allocation
    }
}

owner_of_memory!(Mapped<T: Word>);

/// [`Mapped`] memory as a slice of atomics, which keeps the memory alive.
#[derive(Clone)]
pub struct HostWords<T> {
    memory: Arc<HostMemory>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Word> Deref for HostWords<T> {
    type Target = [T::Atomic];

    fn deref(&self) -> &[T::Atomic] {
        // SAFETY: the memory is live, aligned and initialised, and Rust sees it only as atomics.
        unsafe { slice::from_raw_parts(self.memory.pointer().cast(), self.len) }
    }
}

impl<T> fmt::Debug for HostWords<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostWords({} at {:#x})", self.len, self.memory.address())
    }
}

/// An integer that has an atomic form: `u32`, `i32`, `u64` or `i64`.
pub trait Word: Pod + Send + Sync + sealed::Sealed {
    /// The atomic of the same size.
    type Atomic: Sync;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! words {
    ($($word:ty: $atomic:ty),*) => {$(
        impl sealed::Sealed for $word {}
        impl Word for $word {
            type Atomic = $atomic;
        }
    )*};
}

words!(u32: AtomicU32, i32: AtomicI32, u64: AtomicU64, i64: AtomicI64);
