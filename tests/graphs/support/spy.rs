//! The real driver, with some calls counted or made to fail.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use cuda_replay::sys::{CUresult, Driver};
use cuda_replay::{Device, Result};

use super::Gpu;

#[derive(Default)]
pub struct Spy {
    memory_calls: AtomicUsize,
    failing: Mutex<Option<&'static str>>,
}

impl Spy {
    pub fn on_gpu() -> Result<(Arc<Self>, Gpu)> {
        let spy = Arc::new(Self::default());
        let hooked = spy.clone();
        // SAFETY: no test fails a wait.
        let driver =
            unsafe { Driver::system()?.intercept(move |function| hooked.see(function.name)) };
        Ok((spy, gpu_behind(driver)?))
    }

    /// How many calls so far have allocated, mapped or freed memory.
    pub fn memory_calls(&self) -> usize {
        self.memory_calls.load(SeqCst)
    }

    /// From now on, the functions whose names start with `prefix` are out of memory.
    pub fn fail(&self, prefix: Option<&'static str>) {
        *self.failing.lock().unwrap() = prefix;
    }

    fn see(&self, name: &str) -> Result<(), CUresult> {
        let verbs = ["Alloc", "Create", "Map", "Free"];
        if name.starts_with("cuMem") && verbs.iter().any(|verb| name.contains(verb)) {
            self.memory_calls.fetch_add(1, SeqCst);
        }
        match *self.failing.lock().unwrap() {
            Some(prefix) if name.starts_with(prefix) => Err(CUresult::CUDA_ERROR_OUT_OF_MEMORY),
            _ => Ok(()),
        }
    }
}

/// The GPU, behind a driver that says it is for CUDA 12.4.
pub fn gpu_with_old_driver() -> Result<Gpu> {
    unsafe extern "C" fn version(version: *mut c_int) -> CUresult {
        // SAFETY: the caller passes a place for one `int`.
        unsafe { version.write(12_040) };
        CUresult::CUDA_SUCCESS
    }
    let mut addresses: HashMap<_, _> = (Driver::system()?.functions())
        .map(|(function, address)| (function.symbol, address.unwrap_or(ptr::null())))
        .collect();
    addresses.insert("cuDriverGetVersion", version as *const c_void);
    // SAFETY: each address is the system driver's own, or has its signature.
    gpu_behind(unsafe { Driver::from_fn(|function| addresses[function.symbol]) })
}

fn gpu_behind(driver: Driver) -> Result<Gpu> {
    Gpu::take_with(|| Device::with_driver(Box::leak(Box::new(driver)), 0))
}
