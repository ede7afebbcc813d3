//! Kernels and a benchmark harness for cuda-replay's own tests.

pub mod bench;
pub mod raw;

/// A module of launchers for each file in `kernels`.
pub mod kernels {
    include!(concat!(env!("OUT_DIR"), "/modules.rs"));
}
