//! A small Llama-style transformer with random weights and a preallocated KV cache.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::ops::{rms_norm, softmax_last_dim};
use candle_nn::{Linear, rotary_emb};

pub const VOCABULARY: usize = 32_000;
pub const CONTEXT: usize = 256;
const HEAD: usize = 64;
const EPSILON: f32 = 1e-5;

/// Where the token stands in its sequence. The two arms are the model's whole edit.
pub enum Position<'a> {
    /// As candle's models have it. It picks offsets and shapes, which a capture would bake.
    Host(usize),
    /// One `u32` on the device. Shapes are fixed, and a mask hides the rest of the cache.
    Device(&'a Tensor),
}

pub struct Model {
    embedding: Tensor,
    layers: Vec<Layer>,
    norm: Tensor,
    head: Linear,
    /// Each has a row for each position.
    cos: Tensor,
    sin: Tensor,
    masks: Tensor,
}

struct Layer {
    norm: Tensor,
    qkv: [Linear; 3],
    out: Linear,
    gate_up: [Linear; 2],
    down: Linear,
    /// `[1, heads, CONTEXT, HEAD]`
    keys: Tensor,
    values: Tensor,
}

/// What the layers need to know of the position.
struct Place {
    cos: Tensor,
    sin: Tensor,
    slot: Slot,
}

enum Slot {
    Offset(usize),
    Masked { indexes: Tensor, mask: Tensor },
}

impl Model {
    pub fn random(device: &Device, layers: usize, width: usize) -> Result<Self> {
        let linear = |from: usize, to: usize| -> Result<Linear> {
            let weight = Tensor::randn(0f32, (from as f32).powf(-0.5), (to, from), device)?;
            Ok(Linear::new(weight, None))
        };
        let norm = Tensor::ones(width, DType::F32, device)?;
        let cache = || Tensor::zeros((1, width / HEAD, CONTEXT, HEAD), DType::F32, device);
        let layer = |_| {
            Ok(Layer {
                norm: norm.clone(),
                qkv: [
                    linear(width, width)?,
                    linear(width, width)?,
                    linear(width, width)?,
                ],
                out: linear(width, width)?,
                gate_up: [linear(width, 3 * width)?, linear(width, 3 * width)?],
                down: linear(3 * width, width)?,
                keys: cache()?,
                values: cache()?,
            })
        };
        let table = |columns: usize, entry: fn(f32, f32) -> f32| {
            let entries =
                (0..CONTEXT * columns).map(|i| entry((i / columns) as f32, (i % columns) as f32));
            Tensor::from_iter(entries, device)?.reshape((CONTEXT, columns))
        };
        let angles = table(HEAD / 2, |position, i| {
            position * 1e4f32.powf(-2.0 * i / HEAD as f32)
        })?;
        Ok(Self {
            embedding: Tensor::randn(0f32, 1.0, (VOCABULARY, width), device)?,
            layers: (0..layers).map(layer).collect::<Result<_>>()?,
            head: linear(width, VOCABULARY)?,
            cos: angles.cos()?,
            sin: angles.sin()?,
            masks: table(CONTEXT, |position, key| {
                if key > position {
                    f32::NEG_INFINITY
                } else {
                    0.0
                }
            })?,
            norm,
        })
    }

    /// The logits, `[1, VOCABULARY]`, that follow one token.
    pub fn forward(&self, token: &Tensor, position: Position) -> Result<Tensor> {
        let mut x = self.embedding.index_select(token, 0)?;
        let place = match position {
            Position::Host(at) => Place {
                cos: self.cos.narrow(0, at, 1)?,
                sin: self.sin.narrow(0, at, 1)?,
                slot: Slot::Offset(at),
            },
            Position::Device(at) => Place {
                cos: self.cos.index_select(at, 0)?,
                sin: self.sin.index_select(at, 0)?,
                slot: Slot::Masked {
                    indexes: at
                        .broadcast_as((1, x.dim(1)? / HEAD, 1, HEAD))?
                        .contiguous()?,
                    mask: self.masks.index_select(at, 0)?,
                },
            },
        };
        for layer in &self.layers {
            x = (layer.attend(&x, &place)? + x)?;
            x = (layer.feed_forward(&x)? + x)?;
        }
        self.head.forward(&rms_norm(&x, &self.norm, EPSILON)?)
    }
}

impl Layer {
    fn attend(&self, x: &Tensor, place: &Place) -> Result<Tensor> {
        let x = rms_norm(x, &self.norm, EPSILON)?;
        let [q, k, v] =
            (self.qkv.each_ref()).map(|linear| linear.forward(&x)?.reshape((1, (), 1, HEAD)));
        let q = (rotary_emb::rope(&q?, &place.cos, &place.sin)? / (HEAD as f64).sqrt())?;
        let k = rotary_emb::rope(&k?, &place.cos, &place.sin)?;
        let (scores, values) = match &place.slot {
            Slot::Offset(at) => {
                self.keys.slice_set(&k, 2, *at)?;
                self.values.slice_set(&v?, 2, *at)?;
                let keys = self.keys.narrow(2, 0, at + 1)?;
                (q.matmul(&keys.t()?)?, self.values.narrow(2, 0, at + 1)?)
            }
            Slot::Masked { indexes, mask } => {
                self.keys.scatter_set(indexes, &k, 2)?;
                self.values.scatter_set(indexes, &v?, 2)?;
                (
                    q.matmul(&self.keys.t()?)?.broadcast_add(mask)?,
                    self.values.clone(),
                )
            }
        };
        let mixed = softmax_last_dim(&scores)?.matmul(&values)?;
        self.out.forward(&mixed.reshape((1, ()))?)
    }

    fn feed_forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = rms_norm(x, &self.norm, EPSILON)?;
        let [gate, up] = self.gate_up.each_ref().map(|linear| linear.forward(&x));
        self.down.forward(&(gate?.silu()? * up?)?)
    }
}

#[test]
fn both_kinds_of_position_give_the_same_logits() -> Result<()> {
    let model = Model::random(&Device::Cpu, 2, 128)?;
    for at in 0..4u32 {
        let token = Tensor::new(&[at + 5], &Device::Cpu)?;
        let masked = model.forward(&token, Position::Device(&Tensor::new(&[at], &Device::Cpu)?))?;
        let narrowed = model.forward(&token, Position::Host(at as usize))?;
        assert!((masked - narrowed)?.abs()?.max_all()?.to_scalar::<f32>()? < 1e-4);
    }
    Ok(())
}
