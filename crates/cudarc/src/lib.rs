//! Replays a cudarc engine's step as a CUDA graph, with its kernels and buffers as they are.
//!
//! A [`ReplayStream`] stands where the engine kept its `Arc<CudaStream>`. Outside a step it is that
//! stream. Inside [`ReplayStream::step`], the same calls are recorded and replayed.
//!
//! ```no_run
//! use cuda_replay_cudarc::ReplayStream;
//! use cudarc::driver::{CudaContext, CudaFunction, LaunchConfig};
//!
//! # fn example(advance: &CudaFunction) -> Result<(), Box<dyn std::error::Error>> {
//! let context = CudaContext::new(0)?;
//! // SAFETY: one stream does all the work, and each kernel's buffers outlive the step.
//! let stream = unsafe {
//!     context.disable_event_tracking();
//!     ReplayStream::new(context.new_stream()?)
//! }?;
//! let mut state = stream.alloc_zeros::<f32>(1024)?;
//! for position in 0..128u32 {
//!     stream.step(|| {
//!         let mut launch = stream.launch_builder(advance);
//!         launch.arg(&mut state).arg(&position);
//!         // SAFETY: as for cudarc's own launch.
//!         unsafe { launch.launch(LaunchConfig::for_num_elems(1024)) }
//!     })?;
//! }
//! # Ok(()) }
//! ```
//!
//! The functions of this module lend cudarc's objects to the rest of `cuda_replay`, for an engine
//! that wants only the sampler, the decode loop or an audit.

mod borrow;
mod kernels;
mod launch;
mod memory;
mod step;
mod stream;
mod temporary;
mod tripwire;

pub use borrow::{address, audit, device, stream, view, view_mut};
pub use cuda_replay::{self, Error, Foreign, Result};
pub use launch::{KernelArg, LaunchArgs};
pub use stream::ReplayStream;
pub use temporary::Temporary;
