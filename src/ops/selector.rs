//! Argmax and top-k indices.

use super::clusters::Clusters;
use super::kernels::select::{Kernels, REDUCE_SHARED_BYTES, SELECT_PATHS};
use super::{Logit, MAX_WIDTH, Rows, SampleOptions, require, require_len, require_len_or_empty};
use crate::{Device, Queue, Result, View, ViewMut};

/// Finds the first elements of rows, exactly. It holds no device memory.
///
/// Elements rank by value, then lowest index. NaN counts as minus infinity.
#[derive(Clone)]
pub struct Selector {
    kernels: Kernels,
    clusters: Clusters,
}

/// Where each row's elements lie in a paged cache.
#[derive(Clone, Copy, Debug)]
pub struct PageTable<'a> {
    /// The same number of entries for each row. Element `i` is in the row's entry `i / page_size`.
    pub pages: View<'a, i32>,
    /// The elements in a page: a power of two.
    pub page_size: usize,
}

impl PageTable<'_> {
    /// The entries for each of `rows`, which must cover `width` elements.
    pub(super) fn pages_per_row(&self, rows: usize, width: usize) -> Result<u32> {
        require_page_size(self.page_size, 1)?;
        let (len, needed) = (self.pages.len(), width.div_ceil(self.page_size));
        let each = len.checked_div(rows).unwrap_or(needed);
        require!(
            each * rows == len && (needed..=u32::MAX as usize).contains(&each),
            "page_table",
            "its {len} entries are not {rows} rows of at least {needed}"
        );
        Ok(each as u32)
    }
}

pub(super) fn require_page_size(page_size: usize, least: usize) -> Result<()> {
    require!(
        page_size.is_power_of_two() && (least..=MAX_WIDTH).contains(&page_size),
        "page_size",
        "it is {page_size}, and must be a power of two from {least} to {MAX_WIDTH}"
    );
    Ok(())
}

/// The optional arguments of [`Selector::top_k_with`]. An empty view leaves one out.
#[derive(Debug)]
pub struct TopKOptions<'a> {
    /// Each row's length, which is otherwise its width and is cut to it. A row whose length is 0
    /// or less is padding: nothing is written for it.
    pub lengths: View<'a, i32>,
    /// Maps index `i` to `page * page_size + i % page_size`, or to -1 if its page is negative or
    /// that is past `i32::MAX`.
    pub page_table: Option<PageTable<'a>>,
    /// Two counters to add to: [`recounted`](super::PathCounts::recounted) and
    /// [`flooded`](super::PathCounts::flooded).
    pub path_counts: ViewMut<'a, u64>,
}

impl Default for TopKOptions<'_> {
    fn default() -> Self {
        Self {
            lengths: View::empty(),
            page_table: None,
            path_counts: ViewMut::empty(),
        }
    }
}

impl Selector {
    /// Loads the kernels on `device`.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn new(device: &Device) -> Result<Self> {
        let kernels = Kernels::load(device)?;
        let all = [&kernels.argmax, &kernels.top_k, &kernels.logprobs];
        let clusters = Clusters::new(device, &all)?;
        Ok(Self { kernels, clusters })
    }

    /// Writes the index of each row's greatest element.
    ///
    /// That is 0 in a row of nothing but NaN and minus infinity. To have such a row reported, use
    /// a [`Sampler`](super::Sampler) with [`Settings::greedy`](super::Settings::greedy).
    ///
    /// # Errors
    /// Unless `indices` has an element for each row.
    pub fn argmax<'a, T: Logit>(
        &self,
        q: &mut Queue,
        rows: Rows<T>,
        indices: impl Into<ViewMut<'a, i32>>,
    ) -> Result<()> {
        self.argmax_within(q, rows, View::empty(), indices)
    }

    /// [`argmax`](Self::argmax) of rows with [lengths](TopKOptions::lengths) of their own.
    ///
    /// # Errors
    /// Unless `lengths` and `indices` have an element for each row.
    pub fn argmax_within<'a, T: Logit>(
        &self,
        q: &mut Queue,
        rows: Rows<T>,
        lengths: impl Into<View<'a, i32>>,
        indices: impl Into<ViewMut<'a, i32>>,
    ) -> Result<()> {
        let (lengths, indices) = (lengths.into(), indices.into());
        require_len_or_empty("lengths", lengths.len(), rows.count(), 1)?;
        require_len("indices", indices.len(), rows.count(), 1)?;
        let config = self
            .clusters
            .config(rows)?
            .shared_memory(REDUCE_SHARED_BYTES);
        // SAFETY: the shapes were checked above, and the kernel cuts each length to the width.
        unsafe { (self.kernels).argmax(q, config, rows.bytes()?, rows.layout(), lengths, indices) }
    }

    /// Writes the indices of each row's `k` greatest elements, in ascending order. A row shorter
    /// than `k` is padded with -1. Any `k` is exact, and it is tuned for those up to 2,048.
    ///
    /// # Errors
    /// If `k` is 0 or over [`MAX_WIDTH`], or `indices` has other than `k` elements for each row.
    pub fn top_k<'a, T: Logit>(
        &self,
        q: &mut Queue,
        scores: Rows<T>,
        k: usize,
        indices: impl Into<ViewMut<'a, i32>>,
    ) -> Result<()> {
        self.top_k_with(q, scores, k, indices, TopKOptions::default())
    }

    /// [`top_k`](Self::top_k), with a length for each row or a page table.
    ///
    /// # Errors
    /// As for that, or if an option's length does not match the rows.
    pub fn top_k_with<'a, T: Logit>(
        &self,
        q: &mut Queue,
        scores: Rows<T>,
        k: usize,
        indices: impl Into<ViewMut<'a, i32>>,
        options: TopKOptions,
    ) -> Result<()> {
        let (indices, rows) = (indices.into(), scores.count());
        require!(
            (1..=MAX_WIDTH).contains(&k),
            "k",
            "it is {k}, and must be from 1 to {MAX_WIDTH}"
        );
        require_len("indices", indices.len(), rows, k)?;
        require_len_or_empty("lengths", options.lengths.len(), rows, 1)?;
        require_len_or_empty(
            "path_counts",
            options.path_counts.len(),
            1,
            SELECT_PATHS as usize,
        )?;
        let (pages, pages_per_row, page_bits) = match options.page_table {
            Some(table) => {
                let pages_per_row = table.pages_per_row(rows, scores.width())?;
                (table.pages, pages_per_row, table.page_size.ilog2())
            }
            None => (View::empty(), 0, 0),
        };
        let config = self.clusters.config(scores)?;
        // SAFETY: the shapes were checked above, and the kernel cuts each length to the width.
        unsafe {
            self.kernels.top_k(
                q,
                config,
                scores.bytes()?,
                scores.layout(),
                options.lengths,
                k as u32,
                pages,
                pages_per_row,
                page_bits,
                options.path_counts,
                indices,
            )
        }
    }

    /// Gives each row this many blocks, or as many as the GPU can, for tests and tuning. No result
    /// depends on it. 1 is what a GPU without clusters does.
    ///
    /// # Errors
    /// Unless `blocks` is 1, 2, 4, 8 or 16.
    pub fn force_blocks_per_row(&mut self, blocks: u32) -> Result<()> {
        self.clusters.force(blocks)
    }

    /// # Safety
    /// `tokens` and the options have the lengths that [`SampleOptions`] gives for these rows.
    pub(super) unsafe fn logprobs<T: Logit>(
        &self,
        q: &mut Queue,
        logits: Rows<T>,
        tokens: View<i32>,
        options: SampleOptions,
    ) -> Result<()> {
        let config = self.clusters.config(logits)?;
        // SAFETY: the caller answers for the lengths, and the kernel checks each token.
        unsafe {
            self.kernels.logprobs(
                q,
                config,
                logits.bytes()?,
                logits.layout(),
                options.slots,
                tokens,
                options.top_logprobs as u32,
                options.logprobs.cast()?,
            )
        }
    }
}
