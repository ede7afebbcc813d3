//! The Llama forward pass. The same code runs eagerly, as a graph, and as a loop's body.

use crate::attention::{Attention, Context};
use crate::kernels::layers::{self, Heads};
use crate::projection::Projector;
use crate::weights::{Matrix, Weights};
use crate::{BLOCK_SIZE, Cache, Shape, Tensors};
use anyhow::ensure;
use cuda_replay::decode::Step;
use cuda_replay::{Buffer, LaunchConfig, Queue, Result, Stream, View, bf16};

/// The most tokens of a prompt in one pass, which bounds the memory for activations.
const PROMPT_CHUNK: usize = 2048;

/// The tokens of one forward pass, with an element of each view for each.
struct Batch<'a> {
    tokens: View<'a, u32>,
    positions: View<'a, i32>,
    slots: View<'a, i32>,
    context: Context<'a>,
}

/// The residual stream, and its rounded copy that projections read.
struct Hidden {
    residual: Buffer<f32>,
    x: Buffer<bf16>,
}

/// A Llama model on a device.
pub struct Model {
    shape: Shape,
    weights: Weights,
    frequencies: Buffer<f32>,
    kernels: layers::Kernels,
    projector: Projector,
    attention: Attention,
}

impl Model {
    /// Copies the weights to the stream's device.
    pub fn load(stream: &mut Stream, shape: Shape, tensors: &dyn Tensors) -> anyhow::Result<Self> {
        let kernels = layers::Kernels::load(stream.device())?;
        Ok(Self {
            weights: Weights::load(stream, &shape, tensors)?,
            frequencies: stream.upload(&shape.frequencies)?,
            projector: Projector::new(stream.device(), &kernels, shape.epsilon)?,
            attention: Attention::new(stream.device(), &shape)?,
            kernels,
            shape,
        })
    }

    /// The model's dimensions.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Why cuBLAS could not be opened, if a large product had to do without it.
    pub fn cublas_problem(&self) -> Option<&anyhow::Error> {
        self.projector.cublas_problem()
    }

    /// One decode step: caches each row's token, and writes the logits of its next.
    ///
    /// # Safety
    /// `cache` must have this model's shape. `step` must be as a `Decoder` makes it, with this
    /// model's vocabulary and that cache's blocks.
    pub unsafe fn step(&self, q: &mut Queue, cache: &mut Cache, step: Step<f32>) -> Result<()> {
        let batch = Batch {
            tokens: step.tokens,
            positions: step.positions,
            slots: step.cache_slots,
            context: Context::Step {
                lengths: step.lengths,
                tables: step.block_tables,
            },
        };
        let (head, vocabulary) = (&self.weights.logits, self.shape.vocabulary as i32);
        // SAFETY: the caller answers for the batch, and for a row of logits to each token.
        unsafe {
            let x = self.forward(q, cache, &batch)?.x;
            let p = self.projector.prepare(q, head, &x)?;
            self.kernels.project_logits(
                q,
                p.config,
                &head.values,
                &x,
                p.products(),
                p.shape,
                vocabulary,
                step.logits,
            )
        }
    }

    /// The prompt pass: caches the keys and values of a sequence's first `tokens` in its `blocks`.
    pub fn cache_prompt(
        &self,
        q: &mut Queue,
        cache: &mut Cache,
        tokens: &[u32],
        blocks: &[u32],
    ) -> anyhow::Result<()> {
        if tokens.is_empty() {
            return Ok(());
        }
        self.shape.answer_limit(tokens, 1)?;
        let in_cache = |&block: &u32| (block as usize) < cache.blocks(&self.shape);
        ensure!(
            tokens.len() <= blocks.len() * BLOCK_SIZE && blocks.iter().all(in_cache),
            "the blocks do not hold the prompt, or are not in the cache"
        );
        // One upload: the tokens, their positions, their slots, and the table.
        let (n, blocks) = (tokens.len(), &blocks[..tokens.len().div_ceil(BLOCK_SIZE)]);
        let slots =
            (0..n).map(|at| blocks[at / BLOCK_SIZE] * BLOCK_SIZE as u32 + (at % BLOCK_SIZE) as u32);
        let words: Vec<_> = tokens
            .iter()
            .copied()
            .chain(0..n as u32)
            .chain(slots)
            .chain(blocks.iter().copied())
            .collect();
        let mut uploaded = q.alloc(words.len())?;
        q.write(&mut uploaded, &words)?;
        let indices = uploaded.view().cast::<i32>()?;

        for start in (0..n).step_by(PROMPT_CHUNK) {
            let end = n.min(start + PROMPT_CHUNK);
            let batch = Batch {
                tokens: uploaded.slice(start..end),
                positions: indices.slice(n + start..n + end),
                slots: indices.slice(2 * n + start..2 * n + end),
                context: Context::Prompt {
                    start,
                    table: indices.slice(3 * n..),
                },
            };
            // SAFETY: the tokens and the blocks were checked above.
            unsafe { self.forward(q, cache, &batch) }?;
        }
        Ok(())
    }

    /// # Safety
    /// The batch's tokens must be in the vocabulary, and its slots and tables in the cache.
    unsafe fn forward(&self, q: &mut Queue, cache: &mut Cache, batch: &Batch) -> Result<Hidden> {
        let (shape, k, tokens) = (&self.shape, &self.kernels, batch.tokens.len());
        let heads = Heads {
            queries: shape.query_heads as i32,
            key_values: shape.key_value_heads as i32,
            size: shape.head_size as i32,
        };
        let mut hidden = Hidden {
            residual: q.alloc(tokens * shape.width)?,
            x: q.alloc(tokens * shape.width)?,
        };
        let mut turns = q.alloc(tokens * shape.head_size)?;
        let mut queries = q.alloc(tokens * shape.query_width())?;
        let mut gated = q.alloc(tokens * shape.feed_forward)?;

        // SAFETY: the caller answers for the indices. Every buffer has a row for each token, as
        // wide as the matrix that reads or writes it.
        unsafe {
            let config = LaunchConfig::new(tokens as u32, 256);
            let (table, Hidden { residual, x }) = (&self.weights.embeddings.values, &mut hidden);
            k.embed(
                q,
                config,
                table,
                &self.frequencies,
                batch.tokens,
                batch.positions,
                residual,
                x,
                &mut turns,
                shape.width as i32,
            )?;

            for (layer, keys_values) in self.weights.layers.iter().zip(&mut cache.layers) {
                let (weights, x) = (&layer.heads.values, &hidden.x);
                let p = self.projector.prepare(q, &layer.heads, x)?;
                k.project_heads(
                    q,
                    p.config,
                    weights,
                    x,
                    p.products(),
                    p.shape,
                    heads,
                    &turns,
                    batch.slots,
                    &mut queries,
                    &mut *keys_values,
                )?;
                let attended = self.attention.attend(
                    q,
                    batch.context,
                    &queries,
                    keys_values,
                    &mut cache.arrivals,
                )?;
                self.add_product(q, &layer.attended, &attended, &mut hidden)?;

                let (weights, x) = (&layer.gated.values, &hidden.x);
                let p = self.projector.prepare(q, &layer.gated, x)?;
                k.project_gated(q, p.config, weights, x, p.products(), p.shape, &mut gated)?;
                self.add_product(q, &layer.down, &gated, &mut hidden)?;
            }
        }
        Ok(hidden)
    }

    fn add_product(
        &self,
        q: &mut Queue,
        matrix: &Matrix,
        input: &Buffer<bf16>,
        hidden: &mut Hidden,
    ) -> Result<()> {
        let Hidden { residual, x } = hidden;
        assert_eq!(input.len() / matrix.depth * matrix.outputs, x.len());
        let p = self.projector.prepare(q, matrix, input)?;
        // SAFETY: the product has the residual stream's shape.
        unsafe {
            self.kernels.project_residual(
                q,
                p.config,
                &matrix.values,
                input,
                p.products(),
                p.shape,
                residual,
                x,
            )
        }
    }
}
