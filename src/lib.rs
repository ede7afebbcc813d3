//! CUDA graphs with eager meaning.
