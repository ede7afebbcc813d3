//! Owned, typed device memory.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::Allocation;
use crate::{Error, Result};

/// Device memory for some elements of `T`. Lend it with `&` to be read, or `&mut` to be written.
///
/// It may be dropped at any time, on any thread: the memory is freed after the work that uses it.
#[doc(alias = "CUdeviceptr")]
pub struct Buffer<T> {
    pub(crate) allocation: Arc<Allocation>,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Buffer<T> {
    pub(crate) fn new(allocation: Arc<Allocation>) -> Self {
        let element = PhantomData;
        Self {
            allocation,
            element,
        }
    }

    #[inline]
    pub(crate) fn allocation(&self) -> &Arc<Allocation> {
        &self.allocation
    }
}

/// Gives an owner of an allocation its length, name and views.
macro_rules! owner_of_memory {
    ($owner:ident<T: $bound:ident>) => {
        const _: () = {
            use std::ops::RangeBounds;
            use $crate::driver::{Span, View, ViewMut};

            impl<T: $bound> $owner<T> {
                /// The number of elements.
                #[inline]
                pub fn len(&self) -> usize {
                    self.view().len()
                }

                /// Whether there are no elements.
                #[inline]
                pub fn is_empty(&self) -> bool {
                    self.len() == 0
                }

                /// The device address of the first element.
                #[inline]
                pub fn address(&self) -> u64 {
                    self.allocation().address
                }

                /// Names the memory in errors and explanations. The first name stays.
                #[must_use]
                pub fn named(self, name: &str) -> Self {
                    self.allocation().set_name(name);
                    self
                }

                /// All of it, to be read.
                #[inline]
                pub fn view(&self) -> View<'_, T> {
                    View::new(Span::whole(self.allocation()))
                }

                /// All of it, to be written.
                #[inline]
                pub fn view_mut(&mut self) -> ViewMut<'_, T> {
                    ViewMut::new(Span::whole(self.allocation()))
                }

                /// Some elements, to be read. Panics if the range is out of bounds.
                #[inline]
                #[track_caller]
                pub fn slice(&self, range: impl RangeBounds<usize>) -> View<'_, T> {
                    self.view().slice(range)
                }

                /// Some elements, to be written. Panics if the range is out of bounds.
                #[inline]
                #[track_caller]
                pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> ViewMut<'_, T> {
                    self.view_mut().slice(range)
                }
            }

            impl<'a, T: $bound> From<&'a $owner<T>> for View<'a, T> {
                #[inline]
                fn from(owner: &'a $owner<T>) -> Self {
                    owner.view()
                }
            }

            impl<'a, T: $bound> From<&'a mut $owner<T>> for ViewMut<'a, T> {
                #[inline]
                fn from(owner: &'a mut $owner<T>) -> Self {
                    owner.view_mut()
                }
            }

            impl<T: $bound> fmt::Debug for $owner<T> {
                fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                    let (element, memory) =
                        (std::any::type_name::<T>(), self.allocation().describe());
                    write!(f, "{}<{element}>({memory})", stringify!($owner))
                }
            }
        };
    };
}
pub(super) use owner_of_memory;

owner_of_memory!(Buffer<T: Pod>);

pub(crate) fn size_in_bytes<T>(len: usize) -> Result<usize> {
    const {
        assert!(
            align_of::<T>() <= 256,
            "allocations are aligned to 256 bytes"
        )
    };
    match len.checked_mul(size_of::<T>()) {
        Some(bytes) if bytes <= isize::MAX as usize => Ok(bytes),
        _ => {
            let problem = format!("{len} elements of {} bytes overflow a size", size_of::<T>());
            Err(Error::invalid("length", problem))
        }
    }
}
