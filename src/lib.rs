//! CUDA graphs with eager meaning, for LLM inference engines.
//!
//! Write a step once, against a [`Queue`]. It then runs in any of three ways, with the same bits as
//! the result:
//!
//! | How | With | For |
//! |---|---|---|
//! | Eagerly | [`Stream::queue`] | Prompts, and debugging |
//! | As a graph that is never stale | [`Replayer`] | Any step, host state and all |
//! | Frozen, or looping on the GPU | [`Graph`], [`Queue::repeat_while`] | Steps whose state is on the device |
//!
//! Work reads memory that is lent with `&`, and writes memory that is lent with `&mut`. That is all
//! the ordering there is: a graph's edges, the events between streams and the moment of each free
//! follow from it.
//!
//! ```no_run
//! use cuda_replay::{Device, Replayer, Stream};
//!
//! let mut stream = Stream::new(&Device::new(0)?)?;
//! let mut history = stream.zeros::<u32>(100)?;
//! let mut replayer = Replayer::new();
//! for position in 0..100 {
//!     replayer.run(&mut stream, |q| q.fill(history.slice_mut(position..=position), 7))?;
//! }
//! assert_eq!(stream.read(&history)?, [7; 100]);
//! # Ok::<(), cuda_replay::Error>(())
//! ```

// Generated launchers name the crate, here as in any other.
extern crate self as cuda_replay;

#[cfg(feature = "kernels")]
pub mod decode;
pub mod driver;
mod error;
#[cfg(feature = "kernels")]
pub mod ops;
mod plan;
mod record;
mod replay;
pub mod sys;

pub use bytemuck;
pub use half::{bf16, f16};

#[doc(inline)]
pub use driver::{
    Arg, Buffer, Device, Dimensions, Event, HostWords, Kernel, LaunchConfig, Mapped, MemoryPool,
    Module, Pinned, Properties, Stream, View, ViewMut, Word,
};
pub use error::{Error, Result};
pub use replay::{
    Argument, Carried, Condition, Edge, Explanation, Fallbacks, Foreign, Graph, Limits, Outcome,
    Queue, Replayer, Segment, Stats, Visitor, audit,
};

/// Brings in the launchers that `cuda-replay-build` generated for the `.cu` file with this stem.
///
/// It defines `Kernels`, with `load` and a method for each kernel, and the structs and constants
/// that the kernels take. Give each file a module of its own.
#[macro_export]
macro_rules! include_kernels {
    ($stem:literal) => {
        include!(concat!(env!("OUT_DIR"), "/cuda_replay/", $stem, ".rs"));
    };
}

#[cfg(all(doctest, feature = "kernels"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/getting-started.md")]
#[doc = include_str!("../docs/graphs.md")]
struct ManualExamples;
