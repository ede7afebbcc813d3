//! The decode loop on a GPU, with a toy model that the host can follow exactly.

mod batches;
mod driver_calls;
mod failures;
mod streaming;
mod toy;
