//! The command line.

use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};
use cuda_replay::decode;
use cuda_replay::ops::Settings;
use generate::{DEFAULT_MODEL, Defaults};

/// Answers prompts with a Llama model, whose decode loop runs on the GPU alone.
#[derive(Parser)]
#[command(version, allow_negative_numbers = true)]
pub struct Options {
    /// What to answer, or - to read it from standard input. Several are decoded together
    #[arg(required = true, value_name = "PROMPT")]
    pub prompts: Vec<String>,
    /// A folder, or a model on the Hugging Face Hub
    #[arg(long, value_name = "NAME_OR_FOLDER", default_value = DEFAULT_MODEL)]
    pub model: String,
    /// The system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    pub system: Option<String>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long)]
    pub raw: bool,
    /// The longest answer [default: the model's, or 512]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    pub max_tokens: Option<usize>,
    /// The most prompts to decode at once
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    pub batch: usize,
    /// How the steps reach the GPU; the text is the same
    #[arg(long, value_enum, default_value_t = Mode::Loop)]
    pub mode: Mode,
    /// Which GPU to use
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub device: usize,
    #[command(flatten)]
    pub sampling: Sampling,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Mode {
    /// A launch for each kernel
    Eager,
    /// A graph launch for each token
    Replay,
    /// One graph launch for the whole answer
    Loop,
}

impl From<Mode> for decode::Mode {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Eager => Self::Eager,
            Mode::Replay => Self::Replay,
            Mode::Loop => Self::Loop,
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (defaults come from the model's generation_config.json)")]
pub struct Sampling {
    /// 0 takes the likeliest token
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Keep the fewest tokens whose probability reaches P
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep tokens at least P times as likely as the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Above 1, discourages tokens of the prompt and the answer
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// Taken from a token's logit for each time it is in the answer
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    frequency_penalty: f32,
    /// Taken from a token's logit once it is in the answer
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    presence_penalty: f32,
    /// The first prompt's seed; each later prompt takes the next [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl Sampling {
    /// The model's settings, overridden by the flags. Asking for a filter turns sampling on.
    pub fn settings(&self, defaults: &Defaults) -> Settings {
        let model = &defaults.sampling;
        let samples =
            defaults.do_sample || self.top_k.is_some() || self.top_p.or(self.min_p).is_some();
        Settings {
            temperature: self
                .temperature
                .unwrap_or(if samples { model.temperature } else { 0.0 }),
            top_k: self.top_k.unwrap_or(model.top_k),
            top_p: self.top_p.unwrap_or(model.top_p),
            min_p: self.min_p.unwrap_or(model.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(model.repetition_penalty),
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            seed: self.seed.unwrap_or_else(rand::random),
            ..Settings::default()
        }
    }
}
