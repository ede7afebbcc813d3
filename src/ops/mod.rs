//! Safe kernels for the end of a decode step and for sparse attention.
//!
//! - [`Sampler`] takes logits to tokens in one launch.
//! - [`Selector`] finds a row's argmax, or the indices of its top k.
//! - [`Indexer`] stores and scores the keys of a sparse-attention indexer.
//!
//! Whatever changes from step to step is read from device memory, so each works eagerly, in a
//! graph and in a loop body.

mod clusters;
mod draw;
mod history;
mod indexer;
mod rows;
mod sampler;
mod selector;
mod settings;

pub use draw::{Draw, DrawError, Logprob};
pub use indexer::{Indexer, IndexerConfig, KeyFormat, NewKeys, Queries};
pub use rows::{Logit, MAX_ROWS, MAX_WIDTH, Rows};
pub use sampler::{PathCounts, SampleOptions, Sampler};
pub use selector::{PageTable, Selector, TopKOptions};
pub use settings::Settings;

mod kernels {
    pub mod indexer {
        crate::include_kernels!("indexer");
    }
    pub mod sample {
        crate::include_kernels!("sample");
    }
    pub mod select {
        crate::include_kernels!("select");
    }
}

/// Returns [`Error::Invalid`](crate::Error::Invalid) for `what` unless the condition holds.
macro_rules! require {
    ($condition:expr, $what:expr, $($problem:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::invalid($what, format!($($problem)+)));
        }
    };
}
pub(crate) use require;

/// Refuses a view that has other than `each` elements for each of `rows`.
fn require_len(what: &'static str, len: usize, rows: usize, each: usize) -> crate::Result<()> {
    if Some(len) == rows.checked_mul(each) {
        return Ok(());
    }
    let problem = format!("it has {len} elements, not {each} for each of {rows} rows");
    Err(crate::Error::invalid(what, problem))
}

/// The same for an argument that is left out by an empty view.
fn require_len_or_empty(
    what: &'static str,
    len: usize,
    rows: usize,
    each: usize,
) -> crate::Result<()> {
    match len {
        0 => Ok(()),
        _ => require_len(what, len, rows, each),
    }
}
