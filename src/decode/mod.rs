//! The decode loop, run by the GPU alone: forward, sample, advance, decide whether to go on.
//!
//! An engine gives a [`Decoder`] its forward pass, and admits sequences to the rows of a batch.
//! [`Decoder::run`] is then one graph launch. It returns when the host has something to do, and
//! meanwhile each sequence's [`Tokens`] arrive on whichever thread or task reads them.
//!
//! ```no_run
//! use cuda_replay::decode::{Config, Decoder, Request, Step};
//! use cuda_replay::{Buffer, Device, Queue, Result, Stream};
//!
//! fn forward(q: &mut Queue, cache: &mut Buffer<f32>, step: Step<f32>) -> Result<()> {
//!     // Your kernels: from `step.tokens` and `step.positions` to `step.logits`.
//!     q.fill(step.logits, 0.0)
//! }
//!
//! let mut stream = Stream::new(&Device::new(0)?)?;
//! let cache = stream.zeros(1 << 20)?;
//! let config = Config::new(1, 32_000, 4096); // rows, vocabulary, context
//! let mut decoder = Decoder::new(&mut stream, config, cache, forward)?;
//!
//! let request = Request { prompt: &[1], stop_tokens: &[2], ..Request::default() };
//! let tokens = decoder.admit(&mut stream, 0, &request)?;
//! let reader = std::thread::spawn(|| tokens.for_each(|token| println!("{token:?}")));
//! decoder.run(&mut stream)?;
//! # reader.join().unwrap();
//! # Ok::<(), cuda_replay::Error>(())
//! ```

mod config;
mod decoder;
mod remote;
mod rows;
mod state;
mod tokens;

mod kernels {
    crate::include_kernels!("decode");
}

pub use config::{Config, Mode, Request};
pub use decoder::{Decoder, Pause};
pub use remote::Remote;
pub use state::Step;
pub use tokens::{Finish, TokenStream, Tokens};
