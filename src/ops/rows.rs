//! Rows of logits or scores in device memory.

use bytemuck::Pod;

use super::kernels::select::{self, FORMAT_BF16, FORMAT_F16, FORMAT_F32, Layout};
use super::require;
use crate::{Result, View, bf16, f16};

/// The most elements in a row: 1,048,576.
pub const MAX_WIDTH: usize = select::MAX_WIDTH as usize;

/// The most rows that one call samples, selects from or scores.
pub const MAX_ROWS: usize = 65_535;

/// An element that the kernels read: `f32`, [`bf16`] or [`f16`](struct@f16).
pub trait Logit: Pod + Send + Sync + sealed::Format {}

mod sealed {
    pub trait Format {
        const FORMAT: u32;
    }
}

macro_rules! logits {
    ($($element:ty => $format:expr),*) => {$(
        impl Logit for $element {}
        impl sealed::Format for $element {
            const FORMAT: u32 = $format;
        }
    )*};
}

logits!(f32 => FORMAT_F32, bf16 => FORMAT_BF16, f16 => FORMAT_F16);

/// Rows of equal width, at any stride and alignment.
#[derive(Clone, Copy, Debug)]
pub struct Rows<'a, T: Logit> {
    view: View<'a, T>,
    count: usize,
    width: usize,
    stride: usize,
}

impl<'a, T: Logit> Rows<'a, T> {
    /// Rows that lie end to end and fill `view`.
    ///
    /// # Errors
    /// If `width` is 0, is over [`MAX_WIDTH`], or does not divide the view's length.
    pub fn new(view: impl Into<View<'a, T>>, width: usize) -> Result<Self> {
        let view = view.into();
        let rows = Self::strided(view, view.len() / width.max(1), width, width)?;
        require!(
            view.len() % width == 0,
            "rows",
            "{} elements are not whole rows of {width}",
            view.len()
        );
        Ok(rows)
    }

    /// `count` rows, each `stride` elements after the last. A stride of 0 repeats one row.
    ///
    /// # Errors
    /// If `width` is 0 or over [`MAX_WIDTH`], or the last row ends outside the view.
    pub fn strided(
        view: impl Into<View<'a, T>>,
        count: usize,
        width: usize,
        stride: usize,
    ) -> Result<Self> {
        let view = view.into();
        require!(
            (1..=MAX_WIDTH).contains(&width),
            "rows",
            "the width is {width}, and must be from 1 to {MAX_WIDTH}"
        );
        let end = match count {
            0 => 0,
            _ => (count - 1).saturating_mul(stride).saturating_add(width),
        };
        require!(
            end <= view.len(),
            "rows",
            "{count} rows of {width} at a stride of {stride} do not fit in {} elements",
            view.len()
        );
        Ok(Self {
            view: view.slice(..end),
            count,
            width,
            stride: if count > 1 { stride } else { 0 },
        })
    }

    /// The number of rows.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The elements in each row.
    pub fn width(&self) -> usize {
        self.width
    }

    pub(super) fn bytes(&self) -> Result<View<'a, u8>> {
        self.view.cast()
    }

    /// Each file of kernels has its own Rust name for this struct, so callers cast it.
    pub(super) fn layout(&self) -> Layout {
        Layout {
            stride_bytes: (self.stride * size_of::<T>()) as u64,
            width: self.width as u32,
            format: T::FORMAT,
        }
    }
}
