//! The CUDA driver API, generated from the `cuda.h` that the crate is built with.
//!
//! Nothing here links against the driver. [`Driver`] opens it at run time, and has one method for
//! each function, named by the symbol that the header's prototype belongs to: `cuMemAlloc` is
//! [`Driver::cuMemAlloc_v2`]. C enums are transparent newtypes, so a value that the header does not
//! know is still a value. Every layout and signature is asserted at compile time, by rustc and by
//! the C compiler.
//!
//! ```no_run
//! use cuda_replay::sys::Driver;
//!
//! let mut version = 0;
//! // SAFETY: the call writes one `int`.
//! unsafe { Driver::system()?.cuDriverGetVersion(&mut version) }?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[cfg(not(snapshot))]
mod asserts;
mod error;
mod loader;
mod table;

#[allow(
    missing_docs,
    nonstandard_style,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
mod types {
    include!(concat!(env!("OUT_DIR"), "/types.rs"));
}

pub use error::{CallError, LoadError, Release};
pub use loader::{Driver, Function};
pub use table::{FUNCTIONS, VERIFIED, Verified};
pub use types::*;
