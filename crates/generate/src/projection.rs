//! Chooses how a matrix product is made: in the kernel that finishes it, or by cuBLAS.

use crate::cublas::Cublas;
use crate::kernels::layers::{self, Product};
use crate::weights::Matrix;
use cuda_replay::{Buffer, Device, LaunchConfig, Queue, Result, View, bf16};
use std::sync::OnceLock;

const WARPS: usize = layers::WARPS as usize;
const STAGE_ROWS: usize = layers::STAGE_ROWS as usize;
const TILE_TOKENS: usize = layers::TILE_TOKENS as usize;

/// The fused product reads the weights again for each tile of tokens. Past this many, that takes
/// longer than a call of cuBLAS and a second kernel.
const MOST_WEIGHTS_REREAD: usize = 16 << 20;
/// A large matrix takes several waves of blocks, so that a slow multiprocessor gets fewer.
const MOST_BYTES_PER_BLOCK: usize = 128 << 10;
/// What the driver and a kernel's own variables take of a block's shared memory.
const SHARED_OVERHEAD: usize = 1024;

/// What a `project_*` kernel needs beside its operands.
pub struct Projection {
    pub config: LaunchConfig,
    pub shape: Product,
    products: Option<Buffer<f32>>,
}

impl Projection {
    pub fn products(&self) -> View<'_, f32> {
        self.products.as_ref().map_or(View::empty(), Buffer::view)
    }
}

pub struct Projector {
    device: Device,
    epsilon: f32,
    /// Half of a multiprocessor's, so that one product fetches while the one before it runs.
    shared_memory: usize,
    /// Opened on first use, which takes longer than a small model's short prompt does.
    cublas: OnceLock<anyhow::Result<Cublas>>,
}

impl Projector {
    pub fn new(device: &Device, kernels: &layers::Kernels, epsilon: f32) -> Result<Self> {
        let shared_memory = device.properties().max_shared_memory / 2 - SHARED_OVERHEAD;
        for kernel in [
            &kernels.project_heads,
            &kernels.project_residual,
            &kernels.project_gated,
            &kernels.project_logits,
        ] {
            kernel.allow_shared_memory(shared_memory as u32)?;
        }
        Ok(Self {
            device: device.clone(),
            epsilon,
            shared_memory,
            cublas: OnceLock::new(),
        })
    }

    /// Why cuBLAS was wanted and not used.
    pub fn cublas_problem(&self) -> Option<&anyhow::Error> {
        self.cublas.get()?.as_ref().err()
    }

    /// Plans the product of `x` and `matrix`, and queues it if cuBLAS is to make it.
    pub fn prepare(&self, q: &mut Queue, matrix: &Matrix, x: &Buffer<bf16>) -> Result<Projection> {
        let tokens = x.len() / matrix.depth;
        let shape = Product {
            tokens: tokens as i32,
            outputs: matrix.outputs as i32,
            depth: matrix.depth as i32,
            epsilon: self.epsilon,
            ..Product::default()
        };
        let Some(cublas) = self.cublas_for(matrix, tokens) else {
            return Ok(self.fused(matrix, tokens, shape));
        };
        let mut products = q.alloc(tokens * matrix.outputs)?;
        cublas.multiply(
            q,
            x.view(),
            matrix.values.view(),
            matrix.depth,
            products.view_mut(),
        )?;
        let blocks = matrix.outputs.div_ceil(layers::FINISH_OUTPUTS as usize);
        let config = LaunchConfig::new(
            (tokens as u32, blocks as u32),
            WARPS as u32 * layers::WARP as u32,
        );
        Ok(Projection {
            config,
            shape,
            products: Some(products),
        })
    }

    fn cublas_for(&self, matrix: &Matrix, tokens: usize) -> Option<&Cublas> {
        if (tokens.div_ceil(TILE_TOKENS) - 1) * matrix.values.len() <= MOST_WEIGHTS_REREAD {
            return None;
        }
        self.cublas
            .get_or_init(|| Cublas::open(&self.device))
            .as_ref()
            .ok()
    }

    fn fused(&self, matrix: &Matrix, tokens: usize, mut shape: Product) -> Projection {
        let (tiles, token_tiles) = (matrix.outputs / STAGE_ROWS, tokens.div_ceil(TILE_TOKENS));
        let multiprocessors = self.device.properties().multiprocessors as usize;
        let bytes = matrix.values.len() * size_of::<bf16>();
        let waves = if token_tiles > 1 {
            2
        } else {
            bytes.div_ceil(multiprocessors * MOST_BYTES_PER_BLOCK)
        };
        let blocks = match waves {
            // Even with fewer tiles, for the reason that `attention::least_blocks` gives.
            1 => multiprocessors,
            _ => (waves * multiprocessors / token_tiles).clamp(1, tiles),
        };

        let span = matrix.depth.min(layers::SPAN as usize);
        // Rows an odd multiple of 64 bytes apart are read with no bank conflict.
        let pitch = span.next_multiple_of(64) + 32;
        let stage = STAGE_ROWS * pitch * size_of::<bf16>();
        let partials = tokens.min(TILE_TOKENS) * layers::PARTIALS_BYTES_PER_TOKEN as usize;
        let stages = (tiles.div_ceil(blocks) * matrix.depth.div_ceil(span))
            .min((self.shared_memory - partials) / stage)
            .min(layers::MOST_STAGES as usize);

        (shape.stages, shape.pitch) = (stages as i32, pitch as i32);
        let config = LaunchConfig::new(
            (blocks as u32, token_tiles as u32),
            layers::FUSED_THREADS as u32,
        )
        .shared_memory((stages * stage + partials) as u32);
        Projection {
            config,
            shape,
            products: None,
        }
    }
}
