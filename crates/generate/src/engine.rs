//! Runs jobs through a `Decoder`: reserves their blocks, caches their prompts, refills free rows.

use crate::{BLOCK_SIZE, Cache, Model};
use anyhow::Result;
use cuda_replay::decode::{Config, Decoder, Mode, Remote, Request, Step, Tokens};
use cuda_replay::ops::Settings;
use cuda_replay::{Queue, Stream};
use std::mem;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

/// One answer to generate.
#[derive(Clone, Debug)]
pub struct Job {
    /// The tokens to continue.
    pub prompt: Vec<u32>,
    /// How to choose each token.
    pub sampling: Settings,
    /// The tokens that end the answer.
    pub stop_tokens: Vec<u32>,
    /// The longest answer.
    pub max_tokens: usize,
}

impl Job {
    fn context(&self) -> usize {
        self.prompt.len().saturating_add(self.max_tokens)
    }

    fn blocks(&self) -> usize {
        self.context().div_ceil(BLOCK_SIZE)
    }
}

/// Where the time of [`Engine::run`] went.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// The time in prompt passes.
    pub prompt_time: Duration,
    /// The time in decode steps.
    pub decode_time: Duration,
    /// How many times the decode loop was started.
    pub runs: usize,
}

type Forward<'m> = Box<dyn Fn(&mut Queue, &mut Cache, Step<f32>) -> cuda_replay::Result<()> + 'm>;

/// A model, its cache and its decode loop, sized for a list of jobs.
pub struct Engine<'m> {
    model: &'m Model,
    jobs: &'m [Job],
    decoder: Decoder<Cache, Forward<'m>>,
    free_blocks: Vec<u32>,
    /// The blocks of the job in each row. A free row has none.
    rows: Vec<Vec<u32>>,
}

impl<'m> Engine<'m> {
    /// Makes room for any `batch` of the jobs at once, and builds the loop.
    pub fn new(
        stream: &mut Stream,
        model: &'m Model,
        jobs: &'m [Job],
        batch: usize,
        mode: Mode,
    ) -> Result<Self> {
        let rows = batch.min(jobs.len());
        let mut needs: Vec<_> = jobs.iter().map(Job::blocks).collect();
        needs.sort_unstable();
        let blocks = needs.iter().rev().take(rows).sum();
        let context = jobs.iter().map(Job::context).max().unwrap_or(0);
        let config = Config::new(rows, model.shape().vocabulary(), context)
            .paged(BLOCK_SIZE, blocks)
            .penalties(jobs.iter().any(|job| job.sampling.needs_penalties()))
            .mode(mode);
        let cache = Cache::new(stream, model.shape(), blocks)?;
        // SAFETY: the cache and the decoder were both sized from this model.
        let forward: Forward = Box::new(|q, cache, step| unsafe { model.step(q, cache, step) });
        Ok(Self {
            model,
            jobs,
            decoder: Decoder::new(stream, config, cache, forward)?,
            free_blocks: (0..blocks as u32).rev().collect(),
            rows: vec![Vec::new(); rows],
        })
    }

    /// The means to stop [`run`](Self::run) from another thread, with `interrupt`.
    pub fn remote(&self) -> Remote {
        self.decoder.remote()
    }

    /// Why the loop runs on the host, if it was meant for the device.
    pub fn fallback(&self) -> Option<&str> {
        self.decoder.fallback()
    }

    /// Runs the jobs in order, handing each one's tokens to `started` as it begins.
    /// If that breaks, or on an interrupt, the jobs that are left are cancelled.
    pub fn run(
        &mut self,
        stream: &mut Stream,
        mut started: impl FnMut(Tokens) -> ControlFlow<()>,
    ) -> Result<Totals> {
        let mut totals = Totals::default();
        let mut waiting = self.jobs.iter();
        'serve: loop {
            let start = Instant::now();
            while let Some(row) = self.rows.iter().position(Vec::is_empty)
                && let Some(job) = waiting.next()
            {
                if started(self.admit(stream, row, job)?).is_break() {
                    break 'serve;
                }
            }
            stream.synchronize()?;
            totals.prompt_time += start.elapsed();
            if self.rows.iter().all(Vec::is_empty) {
                break;
            }

            let start = Instant::now();
            let pause = self.decoder.run(stream)?;
            totals.decode_time += start.elapsed();
            totals.runs += 1;
            for (row, _) in pause.ended {
                self.free_blocks.append(&mut self.rows[row]);
            }
            if pause.interrupted {
                break;
            }
        }
        self.decoder.reset();
        self.free_blocks
            .extend(self.rows.iter_mut().flat_map(mem::take));
        Ok(totals)
    }

    fn admit(&mut self, stream: &mut Stream, row: usize, job: &Job) -> Result<Tokens> {
        self.rows[row] = self
            .free_blocks
            .split_off(self.free_blocks.len() - job.blocks());
        let blocks = &self.rows[row];
        let request = Request {
            prompt: &job.prompt,
            sampling: job.sampling.clone(),
            stop_tokens: &job.stop_tokens,
            max_tokens: job.max_tokens,
            blocks,
        };
        let tokens = self.decoder.admit(stream, row, &request)?;
        // The first step feeds the prompt's last token.
        let before_last = &job.prompt[..job.prompt.len() - 1];
        self.model.cache_prompt(
            &mut stream.queue(),
            self.decoder.carried_mut(),
            before_last,
            blocks,
        )?;
        Ok(tokens)
    }
}
