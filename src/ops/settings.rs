//! One request's sampling settings.

use std::collections::HashSet;
use std::f64::consts::LOG2_E;

use super::kernels::sample::{MAX_BIASES, SlotSettings};
use super::require;
use crate::Result;

/// How to draw one sequence's tokens. The fields apply in the order given.
///
/// The default draws from the softmax of the logits as they are.
///
/// ```
/// use cuda_replay::ops::Settings;
///
/// let settings = Settings { temperature: 0.8, top_p: 0.9, seed: 7, ..Settings::default() };
/// assert!(settings.validate().is_ok());
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// Added to the logits of up to 1,024 distinct tokens. Minus infinity bans one.
    pub logit_bias: Vec<(u32, f32)>,
    /// For tokens in the prompt or the output, divides a positive logit and multiplies a negative
    /// one. 1 is off.
    pub repetition_penalty: f32,
    /// Taken off a token's logit for each time that it is in the output.
    pub frequency_penalty: f32,
    /// Taken off a token's logit if it is in the output.
    pub presence_penalty: f32,
    /// Divides the logits. 0 is greedy.
    pub temperature: f32,
    /// Keeps exactly this many tokens, by logit and then lowest id. 0 is off.
    pub top_k: u32,
    /// Keeps the fewest of those that reach this share of their probability, and at least one.
    /// 1 is off.
    pub top_p: f32,
    /// Keeps the tokens that are at least this many times as likely as the likeliest. 0 is off.
    pub min_p: f32,
    /// Chooses the sequence of random numbers. Slots with equal seeds get equal numbers.
    pub seed: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            logit_bias: Vec::new(),
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
        }
    }
}

impl Settings {
    /// Always takes the likeliest token, and the lowest id of a tie.
    pub fn greedy() -> Self {
        Self {
            temperature: 0.0,
            ..Self::default()
        }
    }

    /// Whether these need a sampler made [`with_penalties`](super::Sampler::with_penalties).
    pub fn needs_penalties(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.frequency_penalty != 0.0
            || self.presence_penalty != 0.0
            || !self.logit_bias.is_empty()
    }

    /// Checks all that does not depend on the vocabulary.
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid), naming the field.
    pub fn validate(&self) -> Result<()> {
        macro_rules! field {
            ($name:literal, $value:expr, $range:expr, $rule:literal) => {
                require!(
                    $range.contains(&$value),
                    $name,
                    "it is {}, and must be {}",
                    $value,
                    $rule
                );
            };
        }
        let (finite, positive) = (f32::MIN..=f32::MAX, f32::MIN_POSITIVE..=f32::MAX);
        field!(
            "repetition_penalty",
            self.repetition_penalty,
            positive,
            "finite and above 0"
        );
        field!(
            "frequency_penalty",
            self.frequency_penalty,
            finite,
            "finite"
        );
        field!("presence_penalty", self.presence_penalty, finite, "finite");
        field!(
            "temperature",
            self.temperature,
            (0.0..=f32::MAX),
            "finite and at least 0"
        );
        field!("top_p", self.top_p, (0.0..=1.0), "from 0 to 1");
        field!("min_p", self.min_p, (0.0..=1.0), "from 0 to 1");

        let biases = self.logit_bias.len();
        require!(
            biases <= MAX_BIASES as usize,
            "logit_bias",
            "it has {biases} tokens, and may have {MAX_BIASES}"
        );
        let mut seen = HashSet::new();
        for &(token, bias) in &self.logit_bias {
            require!(
                seen.insert(token),
                "logit_bias",
                "it has token {token} twice"
            );
            require!(
                bias < f32::INFINITY,
                "logit_bias",
                "token {token} has {bias}, and must have a finite bias or minus infinity"
            );
        }
        Ok(())
    }

    /// The kernel's form of valid settings.
    pub(super) fn for_device(&self, vocabulary: usize) -> SlotSettings {
        let temperature = f64::from(self.temperature);
        let is_greedy = temperature == 0.0 || self.top_p == 0.0;
        SlotSettings {
            seed: self.seed,
            scale: ((LOG2_E / temperature) as f32).clamp(0.0, f32::MAX),
            top_k: match self.top_k {
                _ if is_greedy => 1,
                k if k as usize >= vocabulary => 0,
                k => k,
            },
            top_p: self.top_p,
            min_p_gap: (temperature * f64::from(self.min_p).ln()) as f32,
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            has_history: self.needs_penalties().into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    #[test]
    fn a_bad_setting_is_refused_by_name() {
        type Spoil = fn(&mut Settings);
        let cases: [(&str, Spoil); 13] = [
            ("temperature", |s| s.temperature = -0.1),
            ("temperature", |s| s.temperature = f32::INFINITY),
            ("top_p", |s| s.top_p = 1.5),
            ("top_p", |s| s.top_p = f32::NAN),
            ("min_p", |s| s.min_p = -0.5),
            ("repetition_penalty", |s| s.repetition_penalty = 0.0),
            ("repetition_penalty", |s| s.repetition_penalty = f32::NAN),
            ("frequency_penalty", |s| s.frequency_penalty = f32::NAN),
            ("presence_penalty", |s| s.presence_penalty = f32::INFINITY),
            ("logit_bias", |s| s.logit_bias = vec![(1, f32::NAN)]),
            ("logit_bias", |s| s.logit_bias = vec![(1, f32::INFINITY)]),
            ("logit_bias", |s| s.logit_bias = vec![(1, 1.0), (1, 2.0)]),
            ("logit_bias", |s| {
                s.logit_bias = (0..1025).map(|t| (t, 1.0)).collect()
            }),
        ];
        for (field, spoil) in cases {
            let mut settings = Settings::default();
            spoil(&mut settings);
            let result = settings.validate();
            assert!(
                matches!(result, Err(Error::Invalid { what, .. }) if what == field),
                "{field}: {result:?}"
            );
        }
    }

    #[test]
    fn the_ends_of_each_range_are_accepted() -> Result<()> {
        for end in [0.0, 1.0] {
            let settings = Settings {
                temperature: end,
                top_p: end,
                min_p: end,
                top_k: 1 << 30,
                logit_bias: vec![(0, f32::NEG_INFINITY)],
                ..Settings::default()
            };
            settings.validate()?;
        }
        Ok(())
    }
}
