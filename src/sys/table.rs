//! Expands the generated list of functions into the methods of [`Driver`].

use std::ffi::*;
use std::mem::transmute;

use super::*;

/// How much of the header the build asserted.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Verified {
    /// Structs and unions, by size and alignment.
    pub records: usize,
    /// Their fields, by offset and size.
    pub fields: usize,
    /// The values of enums.
    pub enum_values: usize,
    /// Function signatures.
    pub signatures: usize,
}

macro_rules! functions {
    ($(
        $slot:literal $name:ident $since:literal $(#[$docs:meta])*
        fn $symbol:ident($($parameter:ident: $ty:ty),*) -> CUresult;
    )*) => {
        /// Every function of the header, sorted by symbol.
        pub static FUNCTIONS: &[Function] = &[$(
            Function { symbol: stringify!($symbol), name: stringify!($name), since: $since }
        ),*];

        /// # Safety
        ///
        /// Each of these is the C function, and its arguments must be what NVIDIA's reference asks.
        #[allow(non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]
        impl Driver {$(
            $(#[$docs])*
            #[inline]
            pub unsafe fn $symbol(&self, $($parameter: $ty),*) -> Result<(), CallError> {
                type Prototype = unsafe extern "C" fn($($ty),*) -> CUresult;
                // SAFETY: whoever filled the slot vouched that it holds this symbol, whose
                // signature is asserted. The caller vouches for the arguments.
                check($slot, unsafe {
                    transmute::<unsafe extern "C" fn(), Prototype>(self.slot($slot)?)($($parameter),*)
                })
            }
        )*}
    };
}

macro_rules! result_names {
    ($($name:ident)*) => {
        impl CUresult {
            /// The header's name for this code, such as `CUDA_ERROR_OUT_OF_MEMORY`.
            pub fn name(self) -> Option<&'static str> {
                static NAMES: &[(CUresult, &str)] = &[$((CUresult::$name, stringify!($name))),*];
                NAMES.iter().find(|(code, _)| *code == self).map(|(_, name)| *name)
            }
        }
    };
}

macro_rules! verified {
    ($records:literal, $fields:literal, $enum_values:literal, $signatures:literal) => {
        /// How much of the header this build asserted.
        pub const VERIFIED: Verified = Verified {
            records: $records,
            fields: $fields,
            enum_values: $enum_values,
            signatures: $signatures,
        };
    };
}

#[inline]
fn check(slot: usize, code: CUresult) -> Result<(), CallError> {
    match code {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(CallError::Failed {
            symbol: FUNCTIONS[slot].symbol,
            code,
        }),
    }
}

include!(concat!(env!("OUT_DIR"), "/functions.rs"));
