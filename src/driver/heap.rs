//! Memory for temporaries, which needs no driver call once it has grown.
//!
//! A heap reserves as many addresses as the device has memory, and backs them from the bottom up.
//! So it grows in place, and a recording can hand out real addresses.

use std::mem;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::allocation::Backing;
use super::free_list::FreeList;
use super::timeline::Timeline;
use super::{Allocation, Device, Stream, lock, output};
use crate::sys::{self, CUresult, Driver};
use crate::{Error, Result};

pub(crate) struct Heap {
    device: Device,
    /// The stream whose order makes reuse safe. A frozen graph's heap has none.
    timeline: Option<Arc<Timeline>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    blocks: FreeList,
    /// Empty until the first allocation.
    reserved: Range<u64>,
    granule: usize,
    /// The backed ranges, adjacent and in order.
    chunks: Vec<Range<u64>>,
}

impl Heap {
    pub(crate) fn private(device: &Device) -> Arc<Self> {
        Self::new(device, None)
    }

    pub(super) fn new(device: &Device, timeline: Option<Arc<Timeline>>) -> Arc<Self> {
        Arc::new(Self {
            device: device.clone(),
            timeline,
            state: Mutex::default(),
        })
    }

    pub(crate) fn allocate(
        self: &Arc<Self>,
        bytes: usize,
        stream: &Stream,
    ) -> Result<Arc<Allocation>> {
        if bytes == 0 {
            return Ok(Allocation::new(
                &self.device,
                (0, 0),
                Backing::Nothing,
                None,
            ));
        }
        let mut state = lock(&self.state);
        let offset = state.blocks.take(bytes);
        if state.blocks.top() > state.backed()
            && let Err(error) = state.grow(&self.device)
        {
            state.blocks.give_back(offset, bytes);
            return Err(error);
        }
        let extent = (state.reserved.start + offset as u64, bytes);
        let (backing, user) = (Backing::Heap(self.clone()), self.timeline().map(|_| stream));
        Ok(Allocation::new(&self.device, extent, backing, user))
    }

    pub(super) fn free(&self, address: u64, bytes: usize) {
        let mut state = lock(&self.state);
        let offset = (address - state.reserved.start) as usize;
        state.blocks.give_back(offset, bytes);
    }

    pub(super) fn timeline(&self) -> Option<&Arc<Timeline>> {
        self.timeline.as_ref()
    }

    pub(super) fn serves(&self, timeline: &Timeline) -> bool {
        self.timeline().is_some_and(|own| own.id == timeline.id)
    }

    pub(crate) fn has_live_blocks(&self) -> bool {
        lock(&self.state).blocks.top() > 0
    }

    pub(super) fn backed(&self) -> usize {
        lock(&self.state).backed()
    }

    /// Returns the memory above the last live block to the driver, after `wait` has drained the
    /// heap's stream. No block can be freed in between, since its users would not be waited for.
    pub(super) fn trim(&self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut state = lock(&self.state);
        wait()?;
        let top = state.reserved.start + state.blocks.top() as u64;
        while let Some(chunk) = state.chunks.last().filter(|chunk| chunk.start >= top) {
            // SAFETY: no block is live there, and the work on earlier ones is done.
            unsafe { unmap(self.device.bind()?, chunk) }?;
            state.chunks.pop();
        }
        Ok(())
    }
}

impl State {
    fn backed_end(&self) -> u64 {
        (self.chunks.last()).map_or(self.reserved.start, |chunk| chunk.end)
    }

    fn backed(&self) -> usize {
        (self.backed_end() - self.reserved.start) as usize
    }

    #[cold]
    fn grow(&mut self, device: &Device) -> Result<()> {
        let total = device.properties().total_memory;
        if self.blocks.top() > total {
            let (call, code) = ("cuMemCreate", CUresult::CUDA_ERROR_OUT_OF_MEMORY);
            return Err(Error::Driver { call, code });
        }
        let driver = device.bind()?;
        let kind = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: device.location(),
            ..Default::default()
        };
        if self.reserved.is_empty() {
            let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
            // SAFETY: the calls write one size and one address.
            unsafe {
                self.granule =
                    output(|to| driver.cuMemGetAllocationGranularity(to, &kind, minimum))?;
                let size = total.next_multiple_of(self.granule);
                let start = output(|start| driver.cuMemAddressReserve(start, size, 0, 0, 0))?;
                self.reserved = start..start + size as u64;
            }
        }
        let start = self.backed_end();
        let size = (self.blocks.top() - self.backed()).next_multiple_of(self.granule);
        device.count_allocation();
        // SAFETY: the range is reserved and unmapped. A mapping keeps its memory by itself.
        unsafe {
            let memory = output(|memory| driver.cuMemCreate(memory, size, &kind, 0))?;
            let mapped = driver.cuMemMap(start, size, 0, memory, 0);
            _ = driver.cuMemRelease(memory);
            mapped?;
            if let Err(error) = driver.cuMemSetAccess(start, size, &device.read_write_access(), 1) {
                _ = driver.cuMemUnmap(start, size);
                return Err(error.into());
            }
        }
        self.chunks.push(start..start + size as u64);
        Ok(())
    }
}

unsafe fn unmap(driver: &Driver, chunk: &Range<u64>) -> Result<()> {
    // SAFETY: the caller vouches that nothing uses the chunk.
    Ok(unsafe { driver.cuMemUnmap(chunk.start, (chunk.end - chunk.start) as usize) }?)
}

impl Drop for Heap {
    fn drop(&mut self) {
        let State {
            reserved, chunks, ..
        } = mem::take(&mut *lock(&self.state));
        if reserved.is_empty() {
            return;
        }
        let size = (reserved.end - reserved.start) as usize;
        // SAFETY: every block is gone, and the device is idle.
        self.device.retire_when_idle(move |driver| unsafe {
            let unmapped: Vec<_> = chunks.iter().map(|chunk| unmap(driver, chunk)).collect();
            driver.cuMemAddressFree(reserved.start, size)?;
            unmapped.into_iter().collect()
        });
    }
}
