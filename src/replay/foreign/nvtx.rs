//! Named ranges on a profiler's timeline, with the `nvtx` feature.

use std::ffi::CStr;
use std::marker::PhantomData;

/// Ends its range when it is dropped. Ranges belong to a thread.
#[must_use]
pub struct Range(PhantomData<*const ()>);

#[inline]
pub fn range(name: &CStr) -> Range {
    #[cfg(feature = "nvtx")]
    nvtx_sys::range_push_ascii(name);
    #[cfg(not(feature = "nvtx"))]
    let _ = name;
    Range(PhantomData)
}

impl Drop for Range {
    #[inline]
    fn drop(&mut self) {
        #[cfg(feature = "nvtx")]
        nvtx_sys::range_pop();
    }
}
