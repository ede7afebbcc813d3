//! A model's weights on the device, packed as the projections read them.

use crate::kernels::{layers::STAGE_ROWS, pack};
use crate::{Shape, Tensors, ensure_memory};
use anyhow::{Result, bail};
use cuda_replay::{Buffer, LaunchConfig, Stream, View, bf16};
use safetensors::Dtype;

/// `outputs` rows of `depth` weights, with the gain of the norm before them folded in.
pub struct Matrix {
    pub values: Buffer<bf16>,
    pub outputs: usize,
    pub depth: usize,
}

pub struct Layer {
    /// Queries, then keys, then values.
    pub heads: Matrix,
    pub attended: Matrix,
    /// Gate and up rows, in turn.
    pub gated: Matrix,
    pub down: Matrix,
}

pub struct Weights {
    pub embeddings: Matrix,
    pub layers: Vec<Layer>,
    pub logits: Matrix,
}

impl Weights {
    pub fn load(stream: &mut Stream, shape: &Shape, tensors: &dyn Tensors) -> Result<Self> {
        let &Shape {
            vocabulary,
            width,
            feed_forward,
            ..
        } = shape;
        let layer = 2 * (shape.query_width() + shape.key_width()) + 3 * feed_forward;
        let values = (2 * vocabulary + shape.layers * layer) * width;
        ensure_memory(stream.device(), "the weights", values * size_of::<bf16>())?;

        let kernels = pack::Kernels::load(stream.device())?;
        let mut packer = Packer {
            stream,
            tensors,
            kernels,
        };
        let embeddings = "model.embed_tokens";
        let head = if shape.tied_embeddings {
            embeddings
        } else {
            "lm_head"
        };
        Ok(Self {
            embeddings: packer.matrix(None, width, &[Part::whole(embeddings, vocabulary)])?,
            logits: packer.matrix(Some("model.norm"), width, &[Part::whole(head, vocabulary)])?,
            layers: (0..shape.layers)
                .map(|index| packer.layer(shape, index))
                .collect::<Result<_>>()?,
        })
    }
}

/// A tensor's place in a matrix, as `Packing` in pack.cu describes it.
struct Part<'a> {
    name: &'a str,
    rows: usize,
    first_row: usize,
    partner: usize,
}

impl<'a> Part<'a> {
    fn new(name: &'a str, rows: usize, first_row: usize, partner: usize) -> Self {
        Self {
            name,
            rows,
            first_row,
            partner,
        }
    }

    fn whole(name: &'a str, rows: usize) -> Self {
        Self::new(name, rows, 0, 1)
    }
}

struct Packer<'a> {
    stream: &'a mut Stream,
    tensors: &'a dyn Tensors,
    kernels: pack::Kernels,
}

impl Packer<'_> {
    fn layer(&mut self, shape: &Shape, index: usize) -> Result<Layer> {
        let name = |part| format!("model.layers.{index}.{part}");
        let [q, k, v, o] = ["q", "k", "v", "o"].map(|x| name(format!("self_attn.{x}_proj")));
        let [gate, up, down] = ["gate", "up", "down"].map(|x| name(format!("mlp.{x}_proj")));
        let [first_norm, second_norm] =
            ["input", "post_attention"].map(|x| name(format!("{x}_layernorm")));

        let (width, inner) = (shape.width, shape.feed_forward);
        let (queries, keys, half) = (shape.query_width(), shape.key_width(), shape.head_size / 2);
        let heads = [
            Part::new(&q, queries, 0, half),
            Part::new(&k, keys, queries, half),
            Part::new(&v, keys, queries + keys, 1),
        ];
        let gated = [
            Part::new(&gate, inner, 0, inner),
            Part::new(&up, inner, 1, inner),
        ];
        Ok(Layer {
            heads: self.matrix(Some(&first_norm), width, &heads)?,
            attended: self.matrix(None, queries, &[Part::whole(&o, width)])?,
            gated: self.matrix(Some(&second_norm), width, &gated)?,
            down: self.matrix(None, inner, &[Part::whole(&down, width)])?,
        })
    }

    fn matrix(&mut self, norm: Option<&str>, depth: usize, parts: &[Part]) -> Result<Matrix> {
        let rows: usize = parts.iter().map(|part| part.rows).sum();
        let outputs = rows.next_multiple_of(STAGE_ROWS as usize);
        let mut values = self.stream.zeros(outputs * depth)?;
        let gains = norm.map(|name| self.upload(name, &[depth])).transpose()?;
        for part in parts {
            let (stored, tensor) = self.upload(part.name, &[part.rows, depth])?;
            let packing = pack::Packing {
                stored,
                gains_stored: gains.as_ref().map_or(0, |(stored, _)| *stored),
                columns: depth as i32,
                first_row: part.first_row as i32,
                partner: part.partner as i32,
            };
            let gains = gains
                .as_ref()
                .map_or(View::empty(), |(_, gains)| gains.view());
            let config = LaunchConfig::new(part.rows as u32, 256);
            // SAFETY: `upload` checked both tensors' sizes, and the parts' rows tile the matrix.
            unsafe {
                self.kernels.pack(
                    &mut self.stream.queue(),
                    config,
                    &tensor,
                    gains,
                    packing,
                    &mut values,
                )
            }?;
        }
        Ok(Matrix {
            values,
            outputs,
            depth,
        })
    }

    fn upload(&mut self, name: &str, shape: &[usize]) -> Result<(i32, Buffer<u8>)> {
        let name = format!("{name}.weight");
        let (dtype, bytes) = self.tensors.upload(self.stream, &name, shape)?;
        let stored = match dtype {
            Dtype::BF16 => pack::STORED_BF16,
            Dtype::F16 => pack::STORED_F16,
            Dtype::F32 => pack::STORED_F32,
            other => bail!("{name} is {other}, and only BF16, F16 and F32 are supported"),
        };
        assert_eq!(
            bytes.len(),
            shape.iter().product::<usize>() * dtype.bitsize() / 8
        );
        Ok((stored, bytes))
    }
}
