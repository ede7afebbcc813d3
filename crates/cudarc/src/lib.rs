//! Replays a cudarc engine's step as a CUDA graph, with its kernels and buffers as they are.
