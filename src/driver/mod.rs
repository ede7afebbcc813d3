//! Safe owners of the driver's objects.
//!
//! Most of them are at the crate's root. This module adds graphs built by hand or by stream
//! capture, which know nothing of the memory that they touch.

mod allocation;
mod arg;
mod buffer;
mod capture;
mod config;
mod device;
mod event;
mod free_list;
mod graph;
mod heap;
mod host;
mod kernel;
mod module;
mod pool;
mod retirement;
mod signature;
mod staging;
mod stream;
mod timeline;
mod view;
mod work;

pub use arg::Arg;
pub use buffer::Buffer;
pub use capture::Capture;
pub use config::{Dimensions, LaunchConfig};
pub use device::{Device, Properties};
pub use event::Event;
pub use graph::{Node, RawExec, RawGraph};
pub use host::{HostWords, Mapped, Pinned, Word};
pub use kernel::Kernel;
pub use module::Module;
pub use pool::MemoryPool;
pub use stream::Stream;
pub use view::{View, ViewMut};

pub(crate) use allocation::{Allocation, Reach, Watch};
pub(crate) use arg::{Payload, Usage};
pub(crate) use buffer::size_in_bytes;
pub(crate) use config::Attributes;
pub(crate) use graph::{Dependency, Form};
pub(crate) use heap::Heap;
pub(crate) use timeline::Stamp;
pub(crate) use view::Span;
pub(crate) use work::Work;

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::Result;
use crate::sys::CallError;

/// A pointer that the driver gave, which any thread may hand back to it.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Handle<T>(*mut T);

// SAFETY: the driver's handles belong to a context, not to a thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: sharing one only lets it be copied.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Copy for Handle<T> {}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Handle<T> {
    #[inline]
    pub(crate) fn get(self) -> *mut T {
        self.0
    }
}

/// The value that a driver call writes to its out-parameter.
pub(crate) fn output<T: Default>(call: impl FnOnce(&mut T) -> Result<(), CallError>) -> Result<T> {
    let mut value = T::default();
    call(&mut value)?;
    Ok(value)
}

/// Locks without regard to poison: no user code runs under these locks.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
