//! A model's `config.json`, in the spellings of transformers 4 and 5.

use crate::Folder;
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use std::f32::consts::TAU;

/// The dimensions of a Llama model, checked to be ones that the kernels handle.
#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub(crate) vocabulary: usize,
    pub(crate) width: usize,
    pub(crate) feed_forward: usize,
    pub(crate) layers: usize,
    pub(crate) query_heads: usize,
    pub(crate) key_value_heads: usize,
    pub(crate) head_size: usize,
    pub(crate) context: usize,
    pub(crate) epsilon: f32,
    pub(crate) tied_embeddings: bool,
    /// Radians per position, for each pair of a head's dimensions.
    pub(crate) frequencies: Vec<f32>,
}

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
}

#[derive(Default, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
}

impl Shape {
    /// Reads the folder's `config.json`.
    pub fn read(folder: &Folder) -> Result<Self> {
        let file = "config.json";
        let config = folder.json(file)?.with_context(|| folder.lacks(file))?;
        Self::from_config(&config).with_context(|| folder.damaged(file))
    }

    /// Reads the contents of a `config.json`.
    pub fn from_config(json: &Value) -> Result<Self> {
        refuse_other_architectures(json)?;
        let config = Config::deserialize(json)?;
        let query_heads = config.num_attention_heads;
        let key_value_heads = config.num_key_value_heads.unwrap_or(query_heads);
        let context = config.max_position_embeddings.unwrap_or(2048);
        for (name, value, multiple, most) in [
            ("vocab_size", config.vocab_size, 1, 1_000_000),
            ("hidden_size", config.hidden_size, 8, 1 << 16),
            ("intermediate_size", config.intermediate_size, 8, 1 << 18),
            ("num_hidden_layers", config.num_hidden_layers, 1, 1 << 10),
            ("num_attention_heads", query_heads, 1, 1 << 10),
            ("num_key_value_heads", key_value_heads, 1, 1 << 10),
            ("max_position_embeddings", context, 1, 1 << 24),
        ] {
            ensure!(
                (1..=most).contains(&value),
                "{name} is {value}, and must be from 1 to {most}"
            );
            ensure!(
                value % multiple == 0,
                "{name} is {value}, and must be a multiple of {multiple}"
            );
        }
        ensure!(
            query_heads % key_value_heads == 0 && query_heads / key_value_heads <= 16,
            "num_attention_heads must be 1 to 16 times num_key_value_heads"
        );
        let head_size = config.head_dim.unwrap_or(config.hidden_size / query_heads);
        ensure!(
            matches!(head_size, 64 | 128),
            "head_dim is {head_size}, and must be 64 or 128"
        );
        let epsilon = config.rms_norm_eps.unwrap_or(1e-6);
        ensure!(
            epsilon > 0.0,
            "rms_norm_eps is {epsilon}, and must be above 0"
        );

        let rope = config
            .rope_scaling
            .or(config.rope_parameters)
            .unwrap_or_default();
        let theta = rope.rope_theta.or(config.rope_theta).unwrap_or(10_000.0);
        let frequencies = (0..head_size)
            .step_by(2)
            .map(|dimension| rope.scale(1.0 / theta.powf(dimension as f32 / head_size as f32)))
            .collect::<Result<Vec<_>>>()?;
        ensure!(
            frequencies
                .iter()
                .all(|frequency| frequency.is_finite() && *frequency > 0.0),
            "rope_theta and the RoPE scaling factors must be above 0"
        );
        Ok(Self {
            vocabulary: config.vocab_size,
            width: config.hidden_size,
            feed_forward: config.intermediate_size,
            layers: config.num_hidden_layers,
            query_heads,
            key_value_heads,
            head_size,
            context,
            epsilon,
            tied_embeddings: config.tie_word_embeddings.unwrap_or(false),
            frequencies,
        })
    }

    /// How many token ids there are.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// How many tokens the answer to `prompt` may have, up to `wanted`.
    ///
    /// # Errors
    /// If the prompt is empty, leaves no room, or holds a token that the model lacks.
    pub fn answer_limit(&self, prompt: &[u32], wanted: usize) -> Result<usize> {
        let (length, context) = (prompt.len(), self.context);
        ensure!(length > 0, "the prompt is empty");
        ensure!(
            length < context,
            "the prompt has {length} tokens, which leaves no room in the model's context of {context}"
        );
        if let Some(token) = prompt
            .iter()
            .find(|&&token| token as usize >= self.vocabulary)
        {
            bail!(
                "the prompt holds token {token}, but the model has only {}",
                self.vocabulary
            );
        }
        Ok(wanted.min(context - length))
    }

    pub(crate) fn query_width(&self) -> usize {
        self.query_heads * self.head_size
    }

    pub(crate) fn key_width(&self) -> usize {
        self.key_value_heads * self.head_size
    }
}

fn refuse_other_architectures(config: &Value) -> Result<()> {
    let kind = &config["model_type"];
    ensure!(
        kind == "llama",
        "model_type is {kind}, and only \"llama\" is supported"
    );
    for (pointer, supported) in [
        ("/hidden_act", Value::from("silu")),
        ("/attention_bias", false.into()),
        ("/mlp_bias", false.into()),
        ("/partial_rotary_factor", 1.0.into()),
        ("/rope_parameters/partial_rotary_factor", 1.0.into()),
        ("/quantization_config", Value::Null),
    ] {
        let value = config.pointer(pointer).unwrap_or(&Value::Null);
        ensure!(
            value.is_null() || *value == supported,
            "{} is {value}, and only {supported} is supported",
            &pointer[1..]
        );
    }
    Ok(())
}

impl Rope {
    fn scale(&self, frequency: f32) -> Result<f32> {
        let need =
            |value: Option<f32>, name| value.with_context(|| format!("RoPE scaling lacks {name}"));
        match self.rope_type.as_deref().or(self.r#type.as_deref()) {
            None | Some("default") => Ok(frequency),
            Some("linear") => Ok(frequency / need(self.factor, "factor")?),
            Some("llama3") => {
                // Dimensions that turn often within the trained context are kept, those that turn
                // rarely are slowed, and those between are blended.
                let slowed = frequency / need(self.factor, "factor")?;
                let low = need(self.low_freq_factor, "low_freq_factor")?;
                let high = need(self.high_freq_factor, "high_freq_factor")?;
                let trained = need(
                    self.original_max_position_embeddings,
                    "original_max_position_embeddings",
                )?;
                let kept = ((trained * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                Ok((1.0 - kept) * slowed + kept * frequency)
            }
            Some(other) => {
                bail!("rope_type is \"{other}\", and only default, linear and llama3 are supported")
            }
        }
    }
}
