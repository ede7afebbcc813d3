//! Compiles kernels and generates their launchers.
