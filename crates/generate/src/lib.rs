//! A Llama decoder on cuda-replay's public API, whose whole decode loop is one graph launch.
//!
//! Start with [`Model::step`], the forward pass, and [`Engine`], which hands it to the library.

mod attention;
mod cache;
mod chat;
mod checkpoint;
mod cublas;
mod defaults;
mod engine;
mod folder;
mod hub;
mod model;
mod projection;
mod shape;
mod weights;

mod kernels {
    pub mod attention {
        cuda_replay::include_kernels!("attention");
    }
    pub mod layers {
        cuda_replay::include_kernels!("layers");
    }
    pub mod pack {
        cuda_replay::include_kernels!("pack");
    }
}

pub use cache::{BLOCK_SIZE, Cache};
pub use chat::{Answer, Chat};
pub use checkpoint::{Checkpoint, Tensors};
pub use defaults::Defaults;
pub use engine::{Engine, Job, Totals};
pub use folder::Folder;
pub use model::Model;
pub use shape::Shape;

/// The model that `generate` runs unless told otherwise.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Fails before a long load, rather than part of the way through it.
fn ensure_memory(device: &cuda_replay::Device, what: &str, bytes: usize) -> anyhow::Result<()> {
    let free = device.free_memory()?;
    let (need, have) = (bytes >> 20, free >> 20);
    anyhow::ensure!(
        bytes <= free,
        "too little GPU memory for {what}: {need} MiB needed, {have} MiB free"
    );
    Ok(())
}
