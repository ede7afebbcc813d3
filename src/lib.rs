//! CUDA graphs with eager meaning.

pub mod sys;
