//! The paged cache of keys and values.

use crate::kernels::attention::PAGE;
use crate::{Shape, attention, ensure_memory};
use cuda_replay::{Buffer, Stream, bf16};

/// Tokens in a block of the cache.
pub const BLOCK_SIZE: usize = PAGE as usize;

cuda_replay::carried! {
    /// The device memory that a forward pass changes and the next one reads.
    pub struct Cache {
        /// For each layer and slot, every head's key and then every head's value.
        pub(crate) layers: Vec<Buffer<bf16>>,
        /// Counters for attention, which are zero between its launches.
        pub(crate) arrivals: Buffer<u32>,
    }
}

impl Cache {
    /// A cache of that many blocks.
    pub fn new(stream: &mut Stream, shape: &Shape, blocks: usize) -> anyhow::Result<Self> {
        let values = blocks.saturating_mul(BLOCK_SIZE * 2 * shape.key_width());
        let bytes = values.saturating_mul(shape.layers * size_of::<bf16>());
        ensure_memory(
            stream.device(),
            "the KV cache (lower --batch or --max-tokens)",
            bytes,
        )?;
        let layers = (0..shape.layers)
            .map(|_| stream.alloc(values))
            .collect::<Result<_, _>>()?;
        let arrivals = stream.zeros(attention::least_blocks(stream.device()))?;
        Ok(Self { layers, arrivals })
    }

    pub(crate) fn blocks(&self, shape: &Shape) -> usize {
        self.layers[0].len() / (BLOCK_SIZE * 2 * shape.key_width())
    }
}
