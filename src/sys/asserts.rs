//! rustc's half of the ABI asserts. The build script has the C compiler assert the same numbers.

// Taking the address of a union's field is safe from Rust 1.92 on.
#![allow(unused_unsafe)]

use std::ffi::*;

use static_assertions::{assert_type_eq_all, const_assert_eq};

use super::*;

macro_rules! assert_layout {
    ($record:ident, size $size:literal, align $align:literal) => {
        const_assert_eq!(size_of::<$record>(), $size);
        const_assert_eq!(align_of::<$record>(), $align);
    };
}

macro_rules! assert_field {
    (struct $record:ident, $field:ident, at $offset:literal, size $size:literal) => {
        const_assert_eq!(memoffset::offset_of!($record, $field), $offset);
        const_assert_eq!(size_of_field(|r: &$record| &raw const r.$field), $size);
    };
    (union $record:ident, $field:ident, at $offset:literal, size $size:literal) => {
        const_assert_eq!(memoffset::offset_of_union!($record, $field), $offset);
        const_assert_eq!(
            // SAFETY: the closure is never called, and reads nothing.
            size_of_field(|r: &$record| unsafe { &raw const r.$field }),
            $size
        );
    };
}

/// The prototype must be the ABI that `cudaTypedefs.h` gives for the version that it is bound at.
macro_rules! assert_signature {
    ($typedef:ident, fn $symbol:ident($($name:ident: $ty:ty),*) -> $returns:ty) => {
        assert_type_eq_all!($typedef, Option<unsafe extern "C" fn($($ty),*) -> $returns>);
    };
}

const fn size_of_field<R, F>(_: fn(&R) -> *const F) -> usize {
    size_of::<F>()
}

include!(concat!(env!("OUT_DIR"), "/asserts.rs"));
