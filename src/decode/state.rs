//! The loop's device memory, and the step that it repeats.

use super::config::{Config, MOST_STOP_TOKENS};
use super::kernels::{Kernels, Layout, Sequence};
use crate::ops::{Draw, Logit, Rows, SampleOptions, Sampler};
use crate::{
    Buffer, Carried, Condition, LaunchConfig, Mapped, Queue, Result, Stream, View, ViewMut, Visitor,
};

/// What a forward pass is given: an element of each view for each row, at addresses that never
/// change.
///
/// A row with no running sequence has token 0, position 0, length 0 and slot −1. The pass must
/// write nothing to the cache for it. Its logits are ignored.
pub struct Step<'a, L = f32> {
    /// The token to feed.
    pub tokens: View<'a, u32>,
    /// That token's position in its sequence.
    pub positions: View<'a, i32>,
    /// How many tokens it attends to, itself included.
    pub lengths: View<'a, i32>,
    /// Where in the cache its key and value go.
    pub cache_slots: View<'a, i32>,
    /// For each row, `max_context.div_ceil(block_size)` blocks, valid as far as its length.
    pub block_tables: View<'a, i32>,
    /// For the pass to fill: `vocabulary` logits for each row.
    pub logits: ViewMut<'a, L>,
}

pub(super) struct State<C, L> {
    pub engine: C,
    pub sampler: Sampler,
    pub go: Condition,
    logits: Buffer<L>,
    draws: Buffer<Draw>,
    steps: Buffer<u32>,
    tokens: Buffer<u32>,
    positions: Buffer<i32>,
    lengths: Buffer<i32>,
    cache_slots: Buffer<i32>,
    sampler_slots: Buffer<i32>,
    // The host writes these between runs.
    pub sequences: Buffer<Sequence>,
    pub stop_tokens: Buffer<u32>,
    pub tables: Buffer<i32>,
    // The host uses these during a run.
    pub step_limit: Mapped<u32>,
    pub log: Mapped<u32>,
    pub finished: Mapped<u32>,

    config: Config,
    kernels: Kernels,
}

// SAFETY: it owns these fields, and a step changes no other.
unsafe impl<C: Carried, L: Logit> Carried for State<C, L> {
    fn visit(&mut self, visitor: &mut Visitor) {
        let fields: [&mut dyn Carried; 17] = [
            &mut self.engine,
            &mut self.sampler,
            &mut self.go,
            &mut self.logits,
            &mut self.draws,
            &mut self.steps,
            &mut self.tokens,
            &mut self.positions,
            &mut self.lengths,
            &mut self.cache_slots,
            &mut self.sampler_slots,
            &mut self.sequences,
            &mut self.stop_tokens,
            &mut self.tables,
            &mut self.step_limit,
            &mut self.log,
            &mut self.finished,
        ];
        for field in fields {
            field.visit(visitor);
        }
    }
}

impl<C, L: Logit> State<C, L> {
    pub fn new(stream: &mut Stream, config: Config, engine: C) -> Result<Self> {
        let Config {
            rows, vocabulary, ..
        } = config;
        let device = stream.device().clone();
        let sampler = if config.penalties {
            Sampler::with_penalties
        } else {
            Sampler::new
        };
        Ok(Self {
            engine,
            sampler: sampler(stream, rows, vocabulary)?,
            go: Condition::new(stream, 0)?,
            logits: stream.zeros(rows * vocabulary)?.named("logits"),
            draws: stream.zeros(rows)?.named("draws"),
            steps: stream.zeros(1)?.named("steps"),
            tokens: stream.zeros(rows)?.named("tokens"),
            positions: stream.zeros(rows)?.named("positions"),
            lengths: stream.zeros(rows)?.named("lengths"),
            cache_slots: stream.zeros(rows)?.named("cache slots"),
            sampler_slots: stream.zeros(rows)?.named("sampler slots"),
            sequences: stream.zeros(rows)?.named("sequences"),
            stop_tokens: stream.zeros(rows * MOST_STOP_TOKENS)?.named("stop tokens"),
            tables: stream
                .zeros(rows * config.table_width())?
                .named("block tables"),
            step_limit: Mapped::zeroed(&device, 1)?,
            log: Mapped::zeroed(&device, rows * config.max_context)?,
            finished: Mapped::zeroed(&device, 1)?,
            config,
            kernels: Kernels::load(&device)?,
        })
    }

    /// Derives the first step's inputs from the sequences as the host left them.
    pub fn start(&mut self, q: &mut Queue) -> Result<()> {
        self.advance(q, false)
    }

    pub fn step(
        &mut self,
        q: &mut Queue,
        forward: &impl Fn(&mut Queue, &mut C, Step<L>) -> Result<()>,
    ) -> Result<()> {
        let step = Step {
            tokens: self.tokens.view(),
            positions: self.positions.view(),
            lengths: self.lengths.view(),
            cache_slots: self.cache_slots.view(),
            block_tables: self.tables.view(),
            logits: self.logits.view_mut(),
        };
        forward(q, &mut self.engine, step)?;
        let logits = Rows::new(self.logits.view(), self.config.vocabulary)?;
        let options = SampleOptions {
            slots: self.sampler_slots.view(),
            ..SampleOptions::default()
        };
        self.sampler
            .sample_with(q, logits, &mut self.draws, options)?;
        self.advance(q, true)
    }

    fn advance(&mut self, q: &mut Queue, sampled: bool) -> Result<()> {
        let layout = Layout {
            block_size: self.config.block_size as i32,
            table_width: self.config.table_width() as i32,
        };
        let draws = if sampled {
            self.draws.view().cast()?
        } else {
            View::empty()
        };
        // SAFETY: every buffer has an entry for each row. `Config::sequence` keeps a running row's
        // position, and so the steps of a run, within its table and the log.
        unsafe {
            self.kernels.advance(
                q,
                LaunchConfig::new(1, self.config.rows as u32),
                layout,
                &self.step_limit,
                &self.stop_tokens,
                &self.tables,
                draws,
                &mut self.sequences,
                &mut self.steps,
                &mut self.tokens,
                &mut self.positions,
                &mut self.lengths,
                &mut self.cache_slots,
                &mut self.sampler_slots,
                &mut self.log,
                &mut self.finished,
                self.go.flag_mut(),
            )
        }
    }
}
