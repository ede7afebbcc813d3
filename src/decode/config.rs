//! What a decoder is built for, and what a sequence asks of it.

use super::kernels::{self, Sequence};
use crate::ops::{Settings, require};
use crate::{Error, Result};

/// One block of threads advances them all.
const MOST_ROWS: usize = 1024;
const MOST_CONTEXT: usize = 1 << 24;
pub(super) const MOST_STOP_TOKENS: usize = kernels::MOST_STOP_TOKENS as usize;

/// How steps reach the GPU. A sequence's tokens are the same in each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// A launch for each kernel.
    Eager,
    /// A graph launch for each step, through a [`Replayer`](crate::Replayer).
    Replay,
    /// One graph launch for all the steps, or [`Replay`](Self::Replay) if a loop body cannot hold
    /// the forward pass.
    #[default]
    Loop,
}

/// The sizes that a [`Decoder`](super::Decoder) is built for.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub(super) rows: usize,
    pub(super) vocabulary: usize,
    pub(super) max_context: usize,
    pub(super) block_size: usize,
    /// How many blocks a paged cache has.
    pub(super) blocks: Option<usize>,
    pub(super) penalties: bool,
    pub(super) mode: Mode,
}

/// A sequence to decode.
#[derive(Clone, Debug)]
pub struct Request<'a> {
    /// The tokens so far. The engine caches all but the last, which the first step feeds.
    pub prompt: &'a [u32],
    /// How to choose each token, and the seed.
    pub sampling: Settings,
    /// Up to 64 tokens that end the sequence. The reader gets the one that does.
    pub stop_tokens: &'a [u32],
    /// The most tokens to make. The decoder's context limits them too, and by default alone.
    pub max_tokens: usize,
    /// The blocks of a paged cache that hold positions 0 onward: at least the prompt's.
    pub blocks: &'a [u32],
}

impl Default for Request<'_> {
    fn default() -> Self {
        Self {
            prompt: &[],
            sampling: Settings::default(),
            stop_tokens: &[],
            max_tokens: usize::MAX,
            blocks: &[],
        }
    }
}

impl Config {
    /// A batch of up to 1,024 `rows`, each for a sequence of up to `max_context` tokens.
    ///
    /// The cache is contiguous: a token's slot is `row * max_context + position`.
    pub fn new(rows: usize, vocabulary: usize, max_context: usize) -> Self {
        Self {
            rows,
            vocabulary,
            max_context,
            block_size: max_context,
            blocks: None,
            penalties: false,
            mode: Mode::default(),
        }
    }

    /// Makes the cache `blocks` blocks of `block_size` tokens, which the engine hands out.
    /// A token's slot is `block * block_size + position % block_size`.
    #[must_use]
    pub fn paged(self, block_size: usize, blocks: usize) -> Self {
        Self {
            block_size,
            blocks: Some(blocks),
            ..self
        }
    }

    /// Allows penalties and logit bias, for 4.5 bytes a token of the vocabulary in each row.
    #[must_use]
    pub fn penalties(self, penalties: bool) -> Self {
        Self { penalties, ..self }
    }

    /// Chooses how steps reach the GPU.
    #[must_use]
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    pub(super) fn table_width(&self) -> usize {
        self.max_context.div_ceil(self.block_size)
    }

    pub(super) fn validate(&self) -> Result<()> {
        let slots = self
            .blocks
            .unwrap_or(self.rows)
            .saturating_mul(self.block_size);
        for (what, value, least, most) in [
            ("rows", self.rows, 1, MOST_ROWS),
            ("max_context", self.max_context, 2, MOST_CONTEXT),
            ("block_size", self.block_size, 1, MOST_CONTEXT),
            ("cache slots", slots, 1, i32::MAX as usize),
        ] {
            require!(
                (least..=most).contains(&value),
                what,
                "{value} is not from {least} to {most}"
            );
        }
        Ok(())
    }

    /// The device's record of a request, before it has any blocks.
    pub(super) fn sequence(&self, request: &Request) -> Result<Sequence> {
        let &Request {
            prompt,
            stop_tokens,
            max_tokens,
            ..
        } = request;
        let &token = prompt
            .last()
            .ok_or_else(|| Error::invalid("prompt", "it is empty"))?;
        require!(
            prompt.len() < self.max_context,
            "prompt",
            "its {} tokens leave no room in a context of {}",
            prompt.len(),
            self.max_context
        );
        require!(max_tokens > 0, "max_tokens", "it is 0");
        require!(
            stop_tokens.len() <= MOST_STOP_TOKENS,
            "stop_tokens",
            "there are more than {MOST_STOP_TOKENS}"
        );
        all_below("prompt", prompt, self.vocabulary, "the vocabulary")?;
        all_below(
            "stop_tokens",
            stop_tokens,
            self.vocabulary,
            "the vocabulary",
        )?;
        let position = prompt.len() - 1;
        Ok(Sequence {
            status: kernels::RUNNING,
            token,
            position: position as i32,
            end: position
                .saturating_add(max_tokens)
                .min(self.max_context - 1) as i32,
            reserved: 0,
            stop_count: stop_tokens.len() as i32,
        })
    }

    /// Checks blocks that are to follow the `held` that a row has.
    pub(super) fn validate_blocks(&self, held: usize, blocks: &[u32]) -> Result<()> {
        let Some(count) = self.blocks else {
            require!(
                blocks.is_empty(),
                "blocks",
                "the cache is not paged; see Config::paged"
            );
            return Ok(());
        };
        let (total, width) = (held + blocks.len(), self.table_width());
        require!(
            total <= width,
            "blocks",
            "{total} are more than the {width} that a context fills"
        );
        all_below("blocks", blocks, count, "a cache")
    }
}

fn all_below(what: &'static str, ids: &[u32], count: usize, whole: &str) -> Result<()> {
    match ids.iter().find(|&&id| id as usize >= count) {
        Some(id) => Err(Error::invalid(
            what,
            format!("{id} is outside {whole} of {count}"),
        )),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn culprit<T: std::fmt::Debug>(result: Result<T>) -> &'static str {
        match result {
            Err(Error::Invalid { what, .. }) => what,
            other => panic!("expected a refusal, got {other:?}"),
        }
    }

    #[test]
    fn bad_sizes_are_named() {
        assert_eq!(culprit(Config::new(0, 10, 10).validate()), "rows");
        assert_eq!(culprit(Config::new(1025, 10, 10).validate()), "rows");
        assert_eq!(culprit(Config::new(1, 10, 1).validate()), "max_context");
        assert_eq!(
            culprit(Config::new(1, 10, 10).paged(0, 4).validate()),
            "block_size"
        );
        assert_eq!(
            culprit(Config::new(1, 10, 10).paged(4, usize::MAX).validate()),
            "cache slots"
        );
    }

    #[test]
    fn bad_requests_are_named() {
        let refused = |prompt, stop_tokens, max_tokens| {
            culprit(Config::new(1, 10, 4).sequence(&Request {
                prompt,
                stop_tokens,
                max_tokens,
                ..Request::default()
            }))
        };
        assert_eq!(refused(&[], &[], 1), "prompt");
        assert_eq!(refused(&[10], &[], 1), "prompt");
        assert_eq!(refused(&[1; 4], &[], 1), "prompt");
        assert_eq!(refused(&[1], &[10], 1), "stop_tokens");
        assert_eq!(refused(&[1], &[1; 65], 1), "stop_tokens");
        assert_eq!(refused(&[1], &[], 0), "max_tokens");
    }

    #[test]
    fn blocks_must_be_in_the_cache_and_fit_the_table() {
        let paged = Config::new(1, 10, 10).paged(4, 8);
        paged.validate_blocks(1, &[7, 0]).unwrap();
        assert_eq!(culprit(paged.validate_blocks(0, &[8])), "blocks");
        assert_eq!(culprit(paged.validate_blocks(2, &[0, 1])), "blocks");
        assert_eq!(
            culprit(Config::new(1, 10, 10).validate_blocks(0, &[0])),
            "blocks"
        );
    }

    #[test]
    fn the_context_bounds_a_sequence() {
        let request = Request {
            prompt: &[1, 2, 3],
            ..Request::default()
        };
        let sequence = Config::new(1, 10, 8).sequence(&request).unwrap();
        assert_eq!(sequence.end - sequence.position, 5);
    }
}
