//! The paged key cache of a sparse-attention indexer, such as DeepSeek-V4's.

use super::kernels::indexer::{
    CacheLayout, HEAD_STRIDE_BYTES, INDEXER_THREADS, INDEXER_WARPS, KEY_WIDTH, KEYS_PER_WARP,
    Kernels, MAX_HEADS, ROTATED_WIDTH,
};
use super::selector::require_page_size;
use super::{Logit, MAX_ROWS, MAX_WIDTH, PageTable, Rows, require, require_len};
use crate::{Device, Error, LaunchConfig, Queue, Result, View, ViewMut, bf16};

const WIDTH: usize = KEY_WIDTH as usize;

/// Enough blocks to even out rows of different lengths.
const SCORE_BLOCKS_PER_MULTIPROCESSOR: usize = 16;

/// How a key is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyFormat {
    /// 256 bytes a key.
    Bf16,
    /// 128 bytes of saturating e4m3, and an `f32` scale of `max(1e-4, absmax) / 448`. A page holds
    /// all its keys' values, then their scales, as SGLang's does.
    Fp8,
}

/// The constants of one model's indexer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct IndexerConfig {
    /// How a key is stored.
    pub format: KeyFormat,
    /// The keys in a page: a power of two, and at least 4.
    pub page_size: usize,
    /// The tokens that one key stands for.
    pub compression_ratio: u32,
    /// RMSNorm adds it to the mean square.
    pub epsilon: f32,
}

impl IndexerConfig {
    /// The bytes of one page of the cache.
    pub fn page_bytes(&self) -> usize {
        self.page_size.saturating_mul(match self.format {
            KeyFormat::Bf16 => WIDTH * size_of::<bf16>(),
            KeyFormat::Fp8 => WIDTH + size_of::<f32>(),
        })
    }
}

/// The arguments of [`Indexer::store`]. Floats must be aligned to 16 bytes, each row of keys too.
#[derive(Clone, Copy, Debug)]
pub struct NewKeys<'a, T: Logit> {
    /// Rows of 128.
    pub keys: Rows<'a, T>,
    /// RMSNorm's 128 weights.
    pub norm_weight: View<'a, T>,
    /// For each position, 32 pairs of a cosine and a sine.
    pub rotations: View<'a, f32>,
    /// Each row's length in tokens.
    pub lengths: View<'a, i32>,
    /// Each row's place in the cache: `page * page_size + offset`.
    pub slots: View<'a, i32>,
}

/// The arguments of [`Indexer::score`].
#[derive(Clone, Copy, Debug)]
pub struct Queries<'a> {
    /// For each row, up to 128 heads of 128, rotated and transformed as the keys were. They must
    /// be aligned to 16 bytes.
    pub heads: View<'a, bf16>,
    /// For each row, a weight for each head.
    pub weights: View<'a, f32>,
    /// Each row's length in keys.
    pub lengths: View<'a, i32>,
    /// Each row's [pages](PageTable::pages).
    pub pages: View<'a, i32>,
}

/// Stores keys of 128 dimensions and scores queries against them. It holds no device memory.
///
/// [`Selector::top_k_with`](super::Selector::top_k_with) takes the scores to cache slots.
#[derive(Clone)]
pub struct Indexer {
    kernels: Kernels,
    config: IndexerConfig,
    multiprocessors: usize,
}

impl Indexer {
    /// Loads the kernels on `device`.
    ///
    /// # Errors
    /// If a field of `config` is out of range, or the driver fails.
    pub fn new(device: &Device, config: IndexerConfig) -> Result<Self> {
        let (ratio, epsilon) = (config.compression_ratio, config.epsilon);
        require_page_size(config.page_size, 4)?;
        require!(
            ratio > 0,
            "compression_ratio",
            "it is 0, and must be at least 1"
        );
        require!(
            epsilon > 0.0 && epsilon.is_finite(),
            "epsilon",
            "it is {epsilon}, and must be finite and above 0"
        );
        Ok(Self {
            kernels: Kernels::load(device)?,
            config,
            multiprocessors: device.properties().multiprocessors as usize,
        })
    }

    /// Applies RMSNorm, RoPE on the last 64 dimensions and a Hadamard transform to each key in
    /// `f32`, and stores it.
    ///
    /// A row is stored when its length is a positive multiple of the compression ratio, rotated
    /// for the position `length - ratio`. Nothing is written for any other row, nor for one whose
    /// slot is outside the cache or whose position is outside `rotations`.
    ///
    /// # Errors
    /// If a view has the wrong length or alignment.
    pub fn store<'a, T: Logit>(
        &self,
        q: &mut Queue,
        new: NewKeys<T>,
        cache: impl Into<ViewMut<'a, u8>>,
    ) -> Result<()> {
        let (cache, keys, rows) = (cache.into(), new.keys, new.keys.count());
        require!(
            keys.width() == WIDTH,
            "keys",
            "a row has {}, not {WIDTH}",
            keys.width()
        );
        require!(
            new.rotations.len() >= ROTATED_WIDTH as usize
                && new.rotations.len().is_multiple_of(ROTATED_WIDTH as usize),
            "rotations",
            "its {} elements are not whole positions of {ROTATED_WIDTH}",
            new.rotations.len()
        );
        require_len("norm_weight", new.norm_weight.len(), 1, WIDTH)?;
        require_len("lengths", new.lengths.len(), rows, 1)?;
        require_len("slots", new.slots.len(), rows, 1)?;
        require_aligned("keys", keys.bytes()?.address() | keys.layout().stride_bytes)?;
        require_aligned("norm_weight", new.norm_weight.address())?;
        require_aligned("rotations", new.rotations.address())?;
        let layout = self.layout_of(cache.as_view())?;
        let threads_per_key = (INDEXER_THREADS / INDEXER_WARPS) as usize;
        // SAFETY: the shapes and alignments were checked above, and the kernel checks each
        // position and slot.
        unsafe {
            self.kernels.store_keys(
                q,
                LaunchConfig::linear(rows * threads_per_key, INDEXER_THREADS),
                keys.bytes()?,
                bytemuck::cast(keys.layout()),
                new.norm_weight.cast()?,
                self.config.epsilon,
                new.rotations,
                new.lengths,
                self.config.compression_ratio,
                new.slots,
                cache,
                layout,
            )
        }
    }

    /// Scores each row's keys: the sum over the heads of `weight * max(head . key, 0)`.
    ///
    /// `scores` has an equal share for each row, to which its length is cut. Nothing is written
    /// past that length. A key whose page is outside the cache scores minus infinity.
    ///
    /// # Errors
    /// If a view has the wrong length or alignment.
    pub fn score<'a>(
        &self,
        q: &mut Queue,
        queries: Queries,
        cache: impl Into<View<'a, u8>>,
        scores: impl Into<ViewMut<'a, f32>>,
    ) -> Result<()> {
        let (cache, scores, rows) = (cache.into(), scores.into(), queries.lengths.len());
        require!(
            rows <= MAX_ROWS,
            "lengths",
            "there are {rows} rows, and may be {MAX_ROWS}"
        );
        let heads = share("weights", queries.weights.len(), rows, MAX_HEADS as usize)?;
        let width = share("scores", scores.len(), rows, MAX_WIDTH)?;
        require_len("heads", queries.heads.len(), rows, heads * WIDTH)?;
        require_aligned("heads", queries.heads.address())?;
        let (pages, page_size) = (queries.pages, self.config.page_size);
        let pages_per_row = PageTable { pages, page_size }.pages_per_row(rows, width)?;
        let layout = self.layout_of(cache)?;

        let blocks = (self.multiprocessors * SCORE_BLOCKS_PER_MULTIPROCESSOR)
            .div_ceil(rows.max(1))
            .min(width.div_ceil((INDEXER_WARPS * KEYS_PER_WARP) as usize));
        let config = LaunchConfig::new((blocks as u32, rows as u32), INDEXER_THREADS)
            .shared_memory(heads.next_multiple_of(8) as u32 * HEAD_STRIDE_BYTES);
        // SAFETY: the shapes and alignments were checked above, and the kernel checks each
        // length and page.
        unsafe {
            self.kernels.score_keys(
                q,
                config,
                queries.heads.cast()?,
                queries.weights,
                heads as u32,
                cache,
                layout,
                pages,
                pages_per_row,
                queries.lengths,
                width as u32,
                scores,
            )
        }
    }

    fn layout_of(&self, cache: View<u8>) -> Result<CacheLayout> {
        let (bytes, page_bytes) = (cache.len(), self.config.page_bytes());
        require!(
            bytes > 0 && bytes % page_bytes == 0,
            "cache",
            "its {bytes} bytes are not whole pages of {page_bytes}"
        );
        require_aligned("cache", cache.address())?;
        Ok(CacheLayout {
            pages: (bytes / page_bytes).min(i32::MAX as usize) as u32,
            page_bits: self.config.page_size.ilog2(),
            is_fp8: (self.config.format == KeyFormat::Fp8).into(),
        })
    }
}

/// Each row's share of `len` elements, which must be from 1 to `most`.
fn share(what: &'static str, len: usize, rows: usize, most: usize) -> Result<usize> {
    let each = len.checked_div(rows).unwrap_or(1);
    if each * rows == len && (1..=most).contains(&each) {
        return Ok(each);
    }
    let problem = format!("its {len} elements are not {rows} rows of 1 to {most}");
    Err(Error::invalid(what, problem))
}

fn require_aligned(what: &'static str, address: u64) -> Result<()> {
    match address % 16 {
        0 => Ok(()),
        _ => Err(Error::invalid(what, "it must be aligned to 16 bytes")),
    }
}
