//! A kernel's arguments, with what the kernel does to each.

use std::ffi::c_void;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::signature::Element;
use super::{Span, View, ViewMut};

/// One argument of [`Queue::launch`](crate::Queue::launch), or one declared access.
///
/// Memory fills a pointer parameter, or an `In`, `Out` or `Const` view.
pub struct Arg<'a> {
    pub(crate) payload: Payload<'a>,
    pub(super) element: Element,
    stays_on_thread: PhantomData<*const ()>,
}

#[derive(Clone, Copy)]
pub(crate) enum Payload<'a> {
    Bytes(&'a [u8]),
    Untyped(*const u8),
    Memory {
        span: Span<'a>,
        len: usize,
        usage: Usage,
    },
}

/// What an operation does to a range of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Usage {
    Read,
    /// A read that may come before the kernel's wait.
    EarlyRead,
    Write,
}

impl<'a> Arg<'a> {
    /// A scalar or a struct, copied when the launch is queued.
    #[inline]
    pub fn value<T: Pod>(value: &'a T) -> Self {
        Self::new(
            Payload::Bytes(bytemuck::bytes_of(value)),
            Element::of::<T>(),
        )
    }

    /// A value of any type, checked by its size alone.
    #[inline]
    pub fn bytes(bytes: &'a [u8]) -> Self {
        Self::new(Payload::Bytes(bytes), Element::Any)
    }

    /// A value as `cuLaunchKernel` takes it.
    ///
    /// # Safety
    /// For `'a`, as many bytes as the parameter has are initialised and readable at `value`.
    #[inline]
    pub unsafe fn untyped(value: *const c_void) -> Self {
        Self::new(Payload::Untyped(value.cast()), Element::Any)
    }

    /// Memory that the kernel reads, after its wait if it has one.
    #[inline]
    pub fn reads<T: Pod>(view: impl Into<View<'a, T>>) -> Self {
        Self::memory::<T>(view.into().span, Usage::Read)
    }

    /// Memory that the kernel may read before its wait, such as weights.
    #[inline]
    pub fn constant<T: Pod>(view: impl Into<View<'a, T>>) -> Self {
        Self::memory::<T>(view.into().span, Usage::EarlyRead)
    }

    /// Memory that the kernel writes, and may read, after its wait if it has one.
    #[inline]
    pub fn writes<T: Pod>(view: impl Into<ViewMut<'a, T>>) -> Self {
        Self::memory::<T>(view.into().span, Usage::Write)
    }

    #[inline]
    fn memory<T: Pod>(span: Span<'a>, usage: Usage) -> Self {
        let len = span.bytes / size_of::<T>();
        Self::new(Payload::Memory { span, len, usage }, Element::of::<T>())
    }

    #[inline]
    fn new(payload: Payload<'a>, element: Element) -> Self {
        Self {
            payload,
            element,
            stays_on_thread: PhantomData,
        }
    }

    /// The memory, unless this is a value or an empty view.
    #[inline(always)]
    pub(crate) fn access(&self) -> Option<(Span<'a>, Usage)> {
        match self.payload {
            Payload::Memory { span, usage, .. } if span.bytes > 0 => Some((span, usage)),
            _ => None,
        }
    }
}
