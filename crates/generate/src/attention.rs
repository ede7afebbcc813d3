//! Launches attention over the paged cache.

use crate::Shape;
use crate::kernels::attention::{
    BLOCK_DIMENSIONS, Kernels, PAGE, PARTIAL_EXTRA, StepShape, TILE_QUERIES, VECTOR, WARP,
};
use cuda_replay::{Buffer, Device, LaunchConfig, Queue, Result, View, bf16};

/// More blocks than this on one context cost more to merge than they save.
const MOST_SPLITS: usize = 32;

/// The fewest blocks of a step: one to a multiprocessor. Contexts are split only to fill that many.
///
/// Blocks with no work still hold their places. If they did not, later projections would land two
/// to a multiprocessor on some and none on others, and each one's bandwidth is limited.
pub fn least_blocks(device: &Device) -> usize {
    device.properties().multiprocessors as usize
}

/// What a batch's tokens attend to.
#[derive(Clone, Copy)]
pub enum Context<'a> {
    /// Each token has a sequence of its own, with a length and a block table.
    Step {
        lengths: View<'a, i32>,
        tables: View<'a, i32>,
    },
    /// The tokens are those of one sequence, from position `start`.
    Prompt { start: usize, table: View<'a, i32> },
}

pub struct Attention {
    kernels: Kernels,
    head_size: usize,
    key_value_heads: usize,
    group: usize,
}

impl Attention {
    pub fn new(device: &Device, shape: &Shape) -> Result<Self> {
        let attention = Self {
            kernels: Kernels::load(device)?,
            head_size: shape.head_size,
            key_value_heads: shape.key_value_heads,
            group: shape.query_heads / shape.key_value_heads,
        };
        let k = &attention.kernels;
        for kernel in [
            &k.attend_step_64,
            &k.attend_step_128,
            &k.attend_prompt_64,
            &k.attend_prompt_128,
        ] {
            kernel.allow_shared_memory(attention.shared_memory() as _)?;
        }
        Ok(attention)
    }

    /// What each query takes from the tokens up to its own.
    ///
    /// # Safety
    /// The context's tables must cover its lengths, and name blocks of `cache`.
    pub unsafe fn attend(
        &self,
        q: &mut Queue,
        context: Context,
        queries: &Buffer<bf16>,
        cache: &Buffer<bf16>,
        arrivals: &mut Buffer<u32>,
    ) -> Result<Buffer<bf16>> {
        let (k, heads, group) = (&self.kernels, self.key_value_heads, self.group as i32);
        let tokens = queries.len() / (heads * self.group * self.head_size);
        let config = |grid: (usize, usize)| {
            LaunchConfig::new(
                (grid.0 as u32, grid.1 as u32),
                self.warps() as u32 * WARP as u32,
            )
            .shared_memory(self.shared_memory())
        };
        let mut attended = q.alloc(queries.len())?;
        match context {
            Context::Step { lengths, tables } => {
                let pages = tables.len() / tokens;
                let splits = self.splits(q.device(), tokens * heads, pages);
                let blocks = (tokens * heads * splits).max(least_blocks(q.device()));
                let shape = StepShape {
                    heads: heads as i32,
                    group,
                    most_splits: splits as i32,
                    table_width: pages as i32,
                };
                let tile = TILE_QUERIES as usize * (self.head_size + PARTIAL_EXTRA as usize);
                let mut partials = q.alloc(if splits > 1 {
                    tokens * heads * splits * tile
                } else {
                    0
                })?;
                let attend = if self.head_size == 64 {
                    Kernels::attend_step_64
                } else {
                    Kernels::attend_step_128
                };
                // SAFETY: the caller answers for the tables, and the rest is sized for this grid.
                unsafe {
                    attend(
                        k,
                        q,
                        config((blocks, 1)),
                        lengths,
                        tables,
                        queries,
                        cache,
                        shape,
                        &mut partials,
                        arrivals,
                        &mut attended,
                    )
                }?;
            }
            Context::Prompt { start, table } => {
                let tiles = (tokens * self.group).div_ceil(self.warps() * TILE_QUERIES as usize);
                let attend = if self.head_size == 64 {
                    Kernels::attend_prompt_64
                } else {
                    Kernels::attend_prompt_128
                };
                // SAFETY: as above.
                unsafe {
                    attend(
                        k,
                        q,
                        config((tiles, heads)),
                        table,
                        queries,
                        cache,
                        group,
                        start as i32,
                        tokens as i32,
                        &mut attended,
                    )
                }?;
            }
        }
        Ok(attended)
    }

    /// The most blocks to share each of `contexts` among, given the `pages` that one may have.
    fn splits(&self, device: &Device, contexts: usize, pages: usize) -> usize {
        match pages.div_ceil(self.warps()) {
            ..=2 => 1,
            rounds => rounds
                .min(least_blocks(device) / contexts)
                .clamp(1, MOST_SPLITS),
        }
    }

    fn warps(&self) -> usize {
        BLOCK_DIMENSIONS as usize / self.head_size
    }

    fn shared_memory(&self) -> u32 {
        let page = 2 * PAGE as usize * (self.head_size + VECTOR as usize);
        (self.warps() * page * size_of::<bf16>()) as u32
    }
}
