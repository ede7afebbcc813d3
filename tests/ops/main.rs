//! The sampler, selection and the indexer, against references on the CPU.

mod data;
mod gpu;
mod indexer;
mod random;
mod reference;
mod sampler_fit;
mod sampler_hazards;
mod sampler_kept;
mod sampler_state;
mod select;
