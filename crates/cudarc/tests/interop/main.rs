//! cudarc, cuBLAS and NCCL beside cuda-replay, on a GPU.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "every launch here passes buffers of `LEN` floats, which outlive it"
)]

mod adapter;
mod audit;
mod foreign;
mod half_ported;
mod libraries;
mod loops;
mod rig;
