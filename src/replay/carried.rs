//! The state that a frozen graph or a device body may change.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use crate::driver::{Allocation, Buffer, Mapped, Pinned};

/// Device memory, and nothing else that changes.
///
/// A frozen graph or a device body runs its closure to record it, and never again. So the closure
/// is `Fn`, and the only state that it can change is a `Carried` value. Declare one with
/// [`carried!`](crate::carried), or use a tuple. Buffers in it may be swapped.
///
/// # Safety
/// `visit` passes on memory that the value owns outright, not through a lock or a shared pointer,
/// and always in the same order. The closure must have no way to change the value's host fields.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not device memory, so a frozen graph or a device body cannot carry it",
    note = "keep a value that changes in a `Buffer`, or run the step through a `Replayer`"
)]
pub unsafe trait Carried {
    /// Calls `visit` on each field that holds memory.
    fn visit(&mut self, visitor: &mut Visitor<'_>);
}

/// Passed through [`Carried::visit`] to each buffer.
pub struct Visitor<'a> {
    visit: &'a mut dyn FnMut(Slot<'_>),
    /// A hash of every container's length, which changes if a buffer moves from one to another.
    lengths: u64,
}

/// A place that holds an allocation.
pub(super) enum Slot<'a> {
    /// Any other buffer's allocation may be put here.
    Movable(&'a mut Arc<Allocation>),
    /// The host, or a running loop, knows this one by its address.
    Fixed(&'a Arc<Allocation>),
}

impl Slot<'_> {
    pub(super) fn allocation(&self) -> &Arc<Allocation> {
        match self {
            Self::Movable(allocation) => allocation,
            Self::Fixed(allocation) => allocation,
        }
    }
}

impl Visitor<'_> {
    pub(super) fn fixed(&mut self, allocation: &Arc<Allocation>) {
        (self.visit)(Slot::Fixed(allocation));
    }
}

/// Returns a hash of the lengths of the containers.
pub(super) fn for_each_slot(
    carried: &mut (impl Carried + ?Sized),
    mut visit: impl FnMut(Slot<'_>),
) -> u64 {
    let mut visitor = Visitor {
        visit: &mut visit,
        lengths: 0,
    };
    carried.visit(&mut visitor);
    visitor.lengths
}

/// Defines a struct and makes it [`Carried`]. A field of host state does not compile.
///
/// ```
/// use cuda_replay::{Buffer, Condition, carried};
///
/// carried! {
///     /// What a decode loop changes.
///     pub struct State {
///         pub position: Buffer<u32>,
///         pub layers: Vec<Buffer<f32>>,
///         pub more: Condition,
///     }
/// }
/// ```
#[macro_export]
macro_rules! carried {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $ty:ty),* $(,)?
        }
    ) => {
        $(#[$attribute])*
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $ty),*
        }

        // SAFETY: it has its members to itself, and they are all carried.
        unsafe impl $crate::Carried for $name {
            fn visit(&mut self, _visitor: &mut $crate::Visitor<'_>) {
                $($crate::Carried::visit(&mut self.$field, _visitor);)*
            }
        }
    };
}

// SAFETY: it owns its allocation.
unsafe impl<T> Carried for Buffer<T> {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        (visitor.visit)(Slot::Movable(&mut self.allocation));
    }
}

// SAFETY: it owns its allocation.
unsafe impl<T> Carried for Mapped<T> {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.fixed(&self.allocation);
    }
}

// SAFETY: it owns its allocation.
unsafe impl<T> Carried for Pinned<T> {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.fixed(&self.allocation);
    }
}

// SAFETY: it has its members to itself, and they are all carried.
unsafe impl<C: Carried + ?Sized> Carried for &mut C {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        C::visit(self, visitor);
    }
}

// SAFETY: it has its members to itself, and they are all carried.
unsafe impl<C: Carried + ?Sized> Carried for Box<C> {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        C::visit(self, visitor);
    }
}

macro_rules! containers {
    ($([$($generics:tt)*] $container:ty;)*) => {$(
        // SAFETY: it has its members to itself, and they are all carried.
        unsafe impl<$($generics)*> Carried for $container {
            fn visit(&mut self, visitor: &mut Visitor<'_>) {
                let items = self.iter_mut();
                visitor.lengths = FxBuildHasher.hash_one((visitor.lengths, items.len()));
                items.for_each(|item: &mut C| item.visit(visitor));
            }
        }
    )*};
}

containers! {
    [C: Carried] Option<C>;
    [C: Carried] Vec<C>;
    [C: Carried] [C];
    [C: Carried, const N: usize] [C; N];
}

macro_rules! tuples {
    ($(($($index:tt $member:ident),*))*) => {$(
        // SAFETY: it has its members to itself, and they are all carried.
        unsafe impl<$($member: Carried),*> Carried for ($($member,)*) {
            fn visit(&mut self, _visitor: &mut Visitor<'_>) {
                $(self.$index.visit(_visitor);)*
            }
        }
    )*};
}

tuples! {
    ()
    (0 A)
    (0 A, 1 B)
    (0 A, 1 B, 2 C)
    (0 A, 1 B, 2 C, 3 D)
    (0 A, 1 B, 2 C, 3 D, 4 E)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F)
}
