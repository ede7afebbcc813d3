//! cudarc's functions as cuda-replay's kernels.

use std::sync::Arc;

use cuda_replay::{Device, Kernel, Result};
use cudarc::driver::CudaFunction;
use rustc_hash::FxHashMap;

/// The functions that have been launched, by handle. Each keeps its module loaded, so that no other
/// function can get that handle.
///
/// A kernel is neither moved nor dropped before `self` is, so that a launch builder can point to it.
pub struct Kernels {
    device: Device,
    known: FxHashMap<usize, Arc<Kernel>>,
    replaced: Vec<Arc<Kernel>>,
    /// Whether `&` and `&mut` say what the kernels do.
    pub trusts_borrows: bool,
}

impl Kernels {
    pub fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            known: FxHashMap::default(),
            replaced: Vec::new(),
            trusts_borrows: false,
        }
    }

    #[inline]
    pub fn get(&mut self, function: &CudaFunction) -> Result<*const Kernel> {
        match self.known.get(&function.cu_function().addr()) {
            Some(kernel) => Ok(Arc::as_ptr(kernel)),
            None => self.add(function, |kernel| kernel),
        }
    }

    /// Adds or replaces a function's kernel.
    #[cold]
    pub fn add(
        &mut self,
        function: &CudaFunction,
        adjust: impl FnOnce(Kernel) -> Kernel,
    ) -> Result<*const Kernel> {
        let (raw, owner) = (function.cu_function(), Arc::new(function.clone()));
        // SAFETY: the owner keeps the function's module loaded.
        let kernel = Arc::new(adjust(unsafe {
            Kernel::from_raw(&self.device, raw.cast(), owner)
        }?));
        let pointer = Arc::as_ptr(&kernel);
        self.replaced.extend(self.known.insert(raw.addr(), kernel));
        Ok(pointer)
    }
}
