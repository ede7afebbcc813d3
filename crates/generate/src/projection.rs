//! Chooses how a matrix product is made: in the kernel that finishes it, or by cuBLAS.

use crate::cublas::Cublas;
use crate::kernels::layers::{
    self, FINISH_OUTPUTS, MOST_WARPS, Product, SPAN, TILE_OUTPUTS, TILE_TOKENS, VECTOR, WARP,
};
use crate::weights::Matrix;
use cuda_replay::{Buffer, Device, LaunchConfig, Queue, Result, View, bf16};
use std::sync::OnceLock;

/// From this many tokens, cuBLAS is faster than the fused product.
const MANY_TOKENS: usize = 65;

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
    epsilon: f32,
    /// Opened on first use, which takes longer than a short prompt does.
    cublas: OnceLock<anyhow::Result<Cublas>>,
}

impl Projector {
    pub fn new(kernels: &layers::Kernels, epsilon: f32) -> Result<Self> {
        let most = fused_shared_memory(MOST_WARPS, TILE_TOKENS);
        for kernel in [
            &kernels.project_heads,
            &kernels.project_residual,
            &kernels.project_gated,
            &kernels.project_logits,
        ] {
            kernel.allow_shared_memory(most as _)?;
        }
        Ok(Self {
            epsilon,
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
        };
        let Some(cublas) = self.cublas_for(q.device(), tokens) else {
            return Ok(Projection {
                config: fused_config(shape),
                shape,
                products: None,
            });
        };
        let mut products = q.alloc(tokens * matrix.outputs)?;
        cublas.multiply(
            q,
            x.view(),
            matrix.values.view(),
            matrix.depth,
            products.view_mut(),
        )?;
        let grid = (tokens as u32, tiles(shape.outputs, FINISH_OUTPUTS));
        let config = LaunchConfig::new(grid, (MOST_WARPS * WARP) as u32)
            .shared_memory(MOST_WARPS as u32 * 4);
        Ok(Projection {
            config,
            shape,
            products: Some(products),
        })
    }

    fn cublas_for(&self, device: &Device, tokens: usize) -> Option<&Cublas> {
        if tokens < MANY_TOKENS {
            return None;
        }
        self.cublas
            .get_or_init(|| Cublas::open(device))
            .as_ref()
            .ok()
    }
}

fn tiles(size: i32, tile: i32) -> u32 {
    (size as u32).div_ceil(tile as u32)
}

fn fused_config(shape: Product) -> LaunchConfig {
    // It takes two warps to finish a tile.
    let warps = (tiles(shape.depth, SPAN) as i32).clamp(2, MOST_WARPS);
    let grid = (
        tiles(shape.tokens, TILE_TOKENS),
        tiles(shape.outputs, TILE_OUTPUTS),
    );
    LaunchConfig::new(grid, (warps * WARP) as u32)
        .shared_memory(fused_shared_memory(warps, shape.tokens.min(TILE_TOKENS)))
}

fn fused_shared_memory(warps: i32, tokens: i32) -> u32 {
    (warps * (TILE_OUTPUTS + tokens) * (SPAN + VECTOR)) as u32 * size_of::<bf16>() as u32
}
