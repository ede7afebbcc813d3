//! Build-script support for cuda-replay and the crates that depend on it: finds the CUDA toolkit,
//! reads its ABI, compiles kernels and generates their launchers.

pub mod abi;
mod kernels;
mod toolkit;

pub use kernels::{KernelError, Kernels};
pub use toolkit::{Toolkit, ToolkitError, Version};
