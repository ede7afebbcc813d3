//! Pinned memory that holds an upload's bytes until the GPU has taken them.

use std::collections::VecDeque;

use super::Event;
use super::host::HostMemory;
use super::timeline::Timeline;
use crate::Result;

const BLOCK_BYTES: usize = 1 << 20;
/// With this many blocks in flight, an upload waits for the oldest.
const MAX_BLOCKS: usize = 32;
const ALIGNMENT: usize = 64;

#[derive(Default)]
pub(super) struct Staging {
    /// The block being filled, and the bytes of it that are taken.
    current: Option<(HostMemory, usize)>,
    /// Filled blocks, oldest first, each with the end of its last copy.
    in_flight: VecDeque<(HostMemory, Option<Event>)>,
}

impl Staging {
    /// Stages as much of `bytes` as fits, and returns its address and length. The caller must
    /// queue its copy on `timeline` before the next call.
    pub(super) fn stage(&mut self, timeline: &Timeline, bytes: &[u8]) -> Result<(u64, usize)> {
        let length = bytes.len().min(BLOCK_BYTES);
        if let Some((_, taken)) = &self.current
            && taken + length > BLOCK_BYTES
        {
            let copied = timeline.mark()?;
            (self.in_flight).extend(self.current.take().map(|(block, _)| (block, copied)));
        }
        let (block, taken) = match &mut self.current {
            Some(current) => current,
            none => none.insert((Self::free_block(&mut self.in_flight, timeline)?, 0)),
        };
        // SAFETY: the range is inside the block, and no copy in flight reads it.
        unsafe { (block.pointer().add(*taken)).copy_from_nonoverlapping(bytes.as_ptr(), length) };
        let address = block.address() + *taken as u64;
        *taken += length.next_multiple_of(ALIGNMENT);
        Ok((address, length))
    }

    fn free_block(
        in_flight: &mut VecDeque<(HostMemory, Option<Event>)>,
        timeline: &Timeline,
    ) -> Result<HostMemory> {
        if let Some((_, Some(copied))) = in_flight.front() {
            if in_flight.len() >= MAX_BLOCKS {
                copied.synchronize()?;
            } else if !copied.is_done()? {
                return HostMemory::new(&timeline.device, BLOCK_BYTES);
            }
        }
        match in_flight.pop_front() {
            Some((block, _)) => Ok(block),
            None => HostMemory::new(&timeline.device, BLOCK_BYTES),
        }
    }
}
