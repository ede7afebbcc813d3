//! Borrowed ranges of device memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;

use super::Allocation;
use crate::{Error, Result};

/// A range of bytes, and the allocation that it lies in if that is ours.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    pub(crate) allocation: Option<&'a Arc<Allocation>>,
    pub(crate) address: u64,
    pub(crate) bytes: usize,
}

impl<'a> Span<'a> {
    #[inline]
    pub(crate) fn whole(allocation: &'a Arc<Allocation>) -> Self {
        Self {
            allocation: Some(allocation),
            address: allocation.address,
            bytes: allocation.bytes,
        }
    }

    #[inline]
    pub(crate) fn end(self) -> u64 {
        self.address + self.bytes as u64
    }

    #[inline]
    pub(crate) fn part(self, offset: usize, bytes: usize) -> Self {
        let address = self.address + offset as u64;
        Self {
            address,
            bytes,
            ..self
        }
    }
}

/// Elements that work may read.
///
/// Views stay on their thread, because streams are ordered by whole buffers. Send the buffer.
pub struct View<'a, T> {
    pub(crate) span: Span<'a>,
    element: PhantomData<*const T>,
}

/// Elements that work may read and write.
pub struct ViewMut<'a, T> {
    pub(crate) span: Span<'a>,
    element: PhantomData<*mut T>,
}

macro_rules! view {
    ($view:ident) => {
        impl<'a, T: Pod> $view<'a, T> {
            #[inline]
            pub(crate) fn new(span: Span<'a>) -> Self {
                const { assert!(size_of::<T>() > 0, "an element must have a size") };
                let element = PhantomData;
                Self { span, element }
            }

            /// No elements, at a null address: an optional argument that is absent.
            #[inline]
            pub fn empty() -> Self {
                // SAFETY: it covers no memory.
                unsafe { Self::from_raw(0, 0) }
            }

            /// Memory that other code owns. Work on one stream is ordered by its addresses.
            ///
            /// # Safety
            /// The elements are aligned, and stay allocated until all work given this view has
            /// run, each launch of a frozen graph included. The caller orders other streams.
            #[inline]
            pub unsafe fn from_raw(address: u64, len: usize) -> Self {
                Self::new(Span {
                    allocation: None,
                    address,
                    bytes: len * size_of::<T>(),
                })
            }

            /// The number of elements.
            #[inline]
            pub fn len(&self) -> usize {
                self.span.bytes / size_of::<T>()
            }

            /// Whether there are no elements.
            #[inline]
            pub fn is_empty(&self) -> bool {
                self.span.bytes == 0
            }

            /// The device address of the first element.
            #[inline]
            pub fn address(&self) -> u64 {
                self.span.address
            }

            /// Some of the elements. Panics if the range is out of bounds.
            #[inline]
            #[track_caller]
            pub fn slice(self, range: impl RangeBounds<usize>) -> Self {
                let (start, len) = within(range, self.len());
                Self::new(self.span.part(start * size_of::<T>(), len * size_of::<T>()))
            }

            /// The elements before `middle`, and the rest. Panics if it is out of bounds.
            #[inline]
            #[track_caller]
            pub fn split_at(self, middle: usize) -> (Self, Self) {
                (Self::new(self.span).slice(..middle), self.slice(middle..))
            }

            /// The same bytes as another type.
            ///
            /// # Errors
            /// If they are not aligned for `U`, or not a whole number of them.
            #[inline]
            pub fn cast<U: Pod>(self) -> Result<$view<'a, U>> {
                check_cast::<U>(self.span).map(|()| $view::new(self.span))
            }
        }

        impl<T: Pod> fmt::Debug for $view<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(
                    f,
                    "{}({} at {:#x})",
                    stringify!($view),
                    self.len(),
                    self.address()
                )
            }
        }
    };
}

view!(View);
view!(ViewMut);

impl<T: Pod> ViewMut<'_, T> {
    /// Lends the view to be written, and keeps it.
    #[inline]
    pub fn reborrow(&mut self) -> ViewMut<'_, T> {
        ViewMut::new(self.span)
    }

    /// Lends the view to be read.
    #[inline]
    pub fn as_view(&self) -> View<'_, T> {
        View::new(self.span)
    }
}

impl<T> Copy for View<'_, T> {}

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<'a, T: Pod> From<&View<'a, T>> for View<'a, T> {
    #[inline]
    fn from(view: &View<'a, T>) -> Self {
        *view
    }
}

impl<'a, T: Pod> From<&'a ViewMut<'_, T>> for View<'a, T> {
    #[inline]
    fn from(view: &'a ViewMut<'_, T>) -> Self {
        view.as_view()
    }
}

impl<'a, T: Pod> From<&'a mut ViewMut<'_, T>> for ViewMut<'a, T> {
    #[inline]
    fn from(view: &'a mut ViewMut<'_, T>) -> Self {
        view.reborrow()
    }
}

/// The start and length of `range` among `len` elements.
#[inline]
#[track_caller]
fn within(range: impl RangeBounds<usize>, len: usize) -> (usize, usize) {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    assert!(
        start <= end && end <= len,
        "the range {start}..{end} is out of bounds for {len} elements"
    );
    (start, end - start)
}

#[inline]
fn check_cast<U>(Span { address, bytes, .. }: Span<'_>) -> Result<()> {
    if address % align_of::<U>() as u64 != 0 || bytes % size_of::<U>() != 0 {
        let element = std::any::type_name::<U>();
        let problem = format!("{bytes} bytes at {address:#x} are not whole, aligned {element}");
        return Err(Error::invalid("cast", problem));
    }
    Ok(())
}
