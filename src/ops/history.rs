//! A slot's biases and token counts, in the form that kernels/sample/adjustment.cuh describes.

use std::collections::BTreeMap;

use super::Settings;
use super::kernels::sample::{
    DETAIL_BIAS_SHIFT, DETAIL_MAX_COUNT, DETAIL_PROMPT, Detail, MARK_BITS, MARK_DETAILED,
    MARK_PROMPT, MAX_BIASES, PACK,
};

/// What starts a slot's history. Detail words that no mark points to need no clearing.
pub(super) struct History {
    /// The biases, then the marks.
    pub head: Vec<u32>,
    pub details: Vec<Detail>,
}

impl History {
    /// The words that one slot takes on the device.
    pub fn words(vocabulary: usize) -> usize {
        Self::head_words(vocabulary) + vocabulary
    }

    fn head_words(vocabulary: usize) -> usize {
        MAX_BIASES as usize + vocabulary.div_ceil(PACK as usize)
    }

    /// Every token must be within the vocabulary, and the settings valid.
    pub fn new(vocabulary: usize, settings: &Settings, prompt: &[u32], output: &[u32]) -> Self {
        let mut history = Self {
            head: vec![0; Self::head_words(vocabulary)],
            details: Vec::new(),
        };
        // Only the repetition penalty looks at the prompt.
        if settings.repetition_penalty != 1.0 {
            (prompt.iter()).for_each(|&token| _ = history.replace_mark(token, MARK_PROMPT));
        }
        let mut words = BTreeMap::<u32, u32>::new();
        for &token in output {
            let count = words.entry(token).or_default();
            *count = (*count + 1).min(DETAIL_MAX_COUNT);
        }
        for (place, &(token, bias)) in settings.logit_bias.iter().enumerate() {
            history.head[place] = bias.to_bits();
            *words.entry(token).or_default() |= (place as u32 + 1) << DETAIL_BIAS_SHIFT;
        }
        for (token, mut word) in words {
            let mark = (MARK_PROMPT + word).min(MARK_DETAILED);
            if history.replace_mark(token, mark) == MARK_PROMPT {
                word |= DETAIL_PROMPT;
            }
            if mark == MARK_DETAILED {
                history.details.push(Detail { token, word });
            }
        }
        history
    }

    fn replace_mark(&mut self, token: u32, mark: u32) -> u32 {
        let word = &mut self.head[(MAX_BIASES + token / PACK) as usize];
        let shift = token % PACK * MARK_BITS;
        let old = (*word >> shift) & MARK_DETAILED;
        *word ^= (old ^ mark) << shift;
        old
    }
}
