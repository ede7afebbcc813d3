//! How a model's authors want it sampled: its `generation_config.json`.

use crate::Folder;
use anyhow::Result;
use cuda_replay::ops::Settings;
use serde::Deserialize;

/// The sampling settings and stop tokens that a model comes with.
#[derive(Debug)]
pub struct Defaults {
    /// The settings to sample with. They apply only if [`do_sample`](Self::do_sample) is set.
    pub sampling: Settings,
    /// Whether to sample, rather than take the likeliest token.
    pub do_sample: bool,
    /// The tokens that end an answer.
    pub stop_tokens: Vec<u32>,
    /// The longest answer, if the model says.
    pub max_tokens: Option<usize>,
}

#[derive(Default, Deserialize)]
struct Config {
    eos_token_id: Option<Ids>,
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<u32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    max_new_tokens: Option<usize>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "eos_token_id must be a token id or a list of them"
)]
enum Ids {
    One(u32),
    Many(Vec<u32>),
}

impl Defaults {
    /// Reads `generation_config.json`, or `config.json` where that is absent. What they leave
    /// out has the value that transformers gives it.
    pub fn read(folder: &Folder) -> Result<Self> {
        let mut model: Config = folder.json("config.json")?.unwrap_or_default();
        let model_stops = model.eos_token_id.take();
        let config = folder.json("generation_config.json")?.unwrap_or(model);
        Ok(Self {
            sampling: Settings {
                temperature: config.temperature.unwrap_or(1.0),
                top_k: config.top_k.unwrap_or(50),
                top_p: config.top_p.unwrap_or(1.0),
                min_p: config.min_p.unwrap_or(0.0),
                repetition_penalty: config.repetition_penalty.unwrap_or(1.0),
                ..Settings::default()
            },
            do_sample: config.do_sample.unwrap_or(false),
            stop_tokens: match config.eos_token_id.or(model_stops) {
                None => Vec::new(),
                Some(Ids::One(id)) => vec![id],
                Some(Ids::Many(ids)) => ids,
            },
            max_tokens: config.max_new_tokens,
        })
    }
}
