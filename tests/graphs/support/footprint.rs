//! How much memory the process holds.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cuda_replay::{Device, Result};

pub const MIB: usize = 1 << 20;

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the contract is the caller's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the contract is the caller's.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Bytes in use, once the device is idle.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// Rust's own allocations.
    heap: usize,
    /// Resident host memory, the driver's included.
    resident: usize,
    pub device: usize,
}

impl Footprint {
    pub fn now(device: &Device) -> Result<Self> {
        device.synchronize()?;
        let status = fs::read_to_string("/proc/self/status").expect("Linux describes the process");
        let resident_kib = status.lines().find_map(|line| {
            line.strip_prefix("VmRSS:")?
                .trim_end_matches("kB")
                .trim()
                .parse::<usize>()
                .ok()
        });
        Ok(Self {
            heap: HEAP_BYTES.load(Relaxed),
            resident: resident_kib.expect("the status has VmRSS") << 10,
            device: device.properties().total_memory - device.free_memory()?,
        })
    }

    /// Asserts that nothing has grown since, beyond what the allocators round to.
    pub fn assert_flat(self, device: &Device) -> Result<()> {
        let now = Self::now(device)?;
        let is_flat = now.heap <= self.heap + MIB
            && now.resident <= self.resident + 32 * MIB
            && now.device <= self.device + 8 * MIB;
        assert!(is_flat, "{self:?} grew to {now:?}");
        Ok(())
    }
}
