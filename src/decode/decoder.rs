//! Admits sequences to a batch, and runs the loop until it needs the host.

use super::config::{Config, MOST_STOP_TOKENS, Mode, Request};
use super::kernels::{NEEDS_BLOCK, RUNNING};
use super::remote::Remote;
use super::rows::{Batch, Row};
use super::state::{State, Step};
use super::tokens::{self, Finish, Tokens};
use crate::ops::{Logit, require};
use crate::{Carried, Error, Explanation, Graph, HostWords, Queue, Replayer, Result, Stream};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

/// The sleep between two looks at the log.
const POLL: Duration = Duration::from_micros(50);
/// A kernel that faults writes nothing, so after this long with no token the driver is asked.
const PATIENCE: Duration = Duration::from_millis(100);

/// Why [`Decoder::run`] returned. All is empty if no sequence could run, or at a step limit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pause {
    /// How many steps the run made.
    pub steps: usize,
    /// The rows whose sequences ended. They, and their blocks, are free.
    pub ended: Vec<(usize, Finish)>,
    /// The rows that sit out until [`Decoder::add_blocks`] gives them room.
    pub need_blocks: Vec<usize>,
    /// Whether [`Remote::interrupt`] was called.
    pub interrupted: bool,
}

enum Drive {
    Eager,
    Replay(Box<Replayer>),
    Loop(Box<Graph>),
}

/// A batch of sequences, and the loop that decodes them with the forward pass `F`.
///
/// `C` is the device memory that the pass changes, such as its cache. `L` is its logits' type.
/// The [module's page](super) has an example.
pub struct Decoder<C, F, L = f32> {
    config: Config,
    forward: F,
    state: State<C, L>,
    drive: Drive,
    fallback: Option<String>,
    batch: Batch,
    remote: Remote,
    finished: HostWords<u32>,
}

impl<C, F, L> Decoder<C, F, L>
where
    C: Carried,
    F: Fn(&mut Queue, &mut C, Step<'_, L>) -> Result<()>,
    L: Logit,
{
    /// Allocates the batch and, in [`Mode::Loop`], builds the graph. No step runs.
    ///
    /// # Errors
    /// If a size is out of range, memory runs out, or `forward` fails as it is recorded.
    pub fn new(stream: &mut Stream, config: Config, carried: C, forward: F) -> Result<Self> {
        config.validate()?;
        let mut state = State::new(stream, config, carried)?;
        let mut fallback = None;
        let drive = match config.mode {
            Mode::Eager => Drive::Eager,
            Mode::Replay => Drive::Replay(Box::default()),
            Mode::Loop => match Self::freeze(stream, &config, &mut state, &forward) {
                Ok(graph) => Drive::Loop(Box::new(graph)),
                Err(reason @ (Error::NotRecordable { .. } | Error::DriverTooOld { .. })) => {
                    tracing::warn!(%reason, "the host drives the decode loop");
                    fallback = Some(reason.to_string());
                    Drive::Replay(Box::default())
                }
                Err(error) => return Err(error),
            },
        };
        Ok(Self {
            batch: Batch::new(config.rows, state.log.host()),
            remote: Remote::new(state.step_limit.host()),
            finished: state.finished.host(),
            config,
            forward,
            state,
            drive,
            fallback,
        })
    }

    fn freeze(
        stream: &mut Stream,
        config: &Config,
        state: &mut State<C, L>,
        forward: &F,
    ) -> Result<Graph> {
        Graph::freeze(stream, state, |q, state| {
            state.start(q)?;
            let bound = config.max_context as u32;
            q.repeat_while(
                bound,
                state,
                |state| &mut state.go,
                |q, state| state.step(q, forward),
            )
        })
    }

    /// Puts a sequence in a free row. It takes its first step in the next run.
    ///
    /// # Errors
    /// [`Error::Invalid`] names what is wrong with the row or the request. The row stays as it was.
    pub fn admit(&mut self, stream: &mut Stream, row: usize, request: &Request) -> Result<Tokens> {
        let config = self.config;
        require!(
            row < config.rows,
            "row",
            "{row} is outside a batch of {}",
            config.rows
        );
        require!(
            self.batch.get(row).is_none(),
            "row",
            "{row} still has a sequence"
        );
        let mut sequence = config.sequence(request)?;
        config.validate_blocks(0, request.blocks)?;
        let blocks = if config.blocks.is_some() {
            request.blocks
        } else {
            &[row as u32]
        };
        sequence.reserved = (blocks.len() * config.block_size) as i32;
        require!(
            sequence.position < sequence.reserved,
            "blocks",
            "they hold {} tokens, and the prompt has {}",
            sequence.reserved,
            request.prompt.len()
        );

        self.state
            .sampler
            .reset(&mut stream.queue(), row, &request.sampling, request.prompt)?;
        self.write_blocks(stream, row, 0, blocks)?;
        let stops = self.state.stop_tokens.slice_mut(row * MOST_STOP_TOKENS..);
        stream.write(
            stops.slice(..request.stop_tokens.len()),
            request.stop_tokens,
        )?;

        let remote = self.remote();
        let (sender, tokens) = tokens::channel(move || remote.allow_steps(0));
        *self.batch.entry(row) = Some(Row {
            sequence,
            sender,
            read: 0,
        });
        Ok(tokens)
    }

    /// Adds blocks of a paged cache after those that a row has, whether or not it needs them yet.
    ///
    /// # Errors
    /// If the row is free, a block is outside the cache, or they are more than a context fills.
    pub fn add_blocks(&mut self, stream: &mut Stream, row: usize, blocks: &[u32]) -> Result<()> {
        let Some(&Row { mut sequence, .. }) = self.batch.get(row) else {
            return Err(Error::invalid("row", format!("{row} has no sequence")));
        };
        let held = sequence.reserved as usize / self.config.block_size;
        self.config.validate_blocks(held, blocks)?;
        self.write_blocks(stream, row, held, blocks)?;
        sequence.reserved += (blocks.len() * self.config.block_size) as i32;
        if sequence.status == NEEDS_BLOCK && !blocks.is_empty() {
            sequence.status = RUNNING;
        }
        if let Some(row) = self.batch.entry(row) {
            row.sequence = sequence;
        }
        Ok(())
    }

    fn write_blocks(
        &mut self,
        stream: &mut Stream,
        row: usize,
        held: usize,
        blocks: &[u32],
    ) -> Result<()> {
        let start = row * self.config.table_width() + held;
        stream.write(
            self.state.tables.slice_mut(start..start + blocks.len()),
            bytemuck::cast_slice(blocks),
        )
    }

    /// Decodes until a sequence ends, is cancelled or needs a block, or until an interrupt.
    ///
    /// In [`Mode::Loop`] that is one graph launch and one wait. In between, this thread sleeps, and
    /// wakes to pass tokens to their readers.
    ///
    /// # Errors
    /// If the forward pass fails or a kernel faults. Every sequence then ends, and its reader gets
    /// the error too.
    pub fn run(&mut self, stream: &mut Stream) -> Result<Pause> {
        self.run_for(stream, u32::MAX)
    }

    /// Like [`run`](Self::run), for at most `max_steps` steps.
    pub fn run_for(&mut self, stream: &mut Stream, max_steps: u32) -> Result<Pause> {
        self.remote.allow_steps(max_steps);
        let asked = self.pause(0);
        if asked.interrupted
            || !asked.ended.is_empty()
            || !self.batch.any_running()
            || max_steps == 0
        {
            return Ok(asked);
        }
        match self.take_steps(stream) {
            Ok(steps) => Ok(self.pause(steps)),
            Err(error) => {
                // Nothing may still be writing to the log when its rows are freed.
                self.remote.allow_steps(0);
                let _ = stream.synchronize();
                self.batch.fail(&error);
                Err(error)
            }
        }
    }

    fn pause(&mut self, steps: usize) -> Pause {
        Pause {
            steps,
            ended: self.batch.retire(self.remote.take_cancel_all()),
            need_blocks: self.batch.need_blocks(),
            interrupted: self.remote.take_interrupt(),
        }
    }

    fn take_steps(&mut self, stream: &mut Stream) -> Result<usize> {
        let Self {
            forward,
            state,
            batch,
            drive,
            finished,
            ..
        } = self;
        if let Some(sequences) = batch.take_changes() {
            stream.write(&mut state.sequences, &sequences)?;
        }
        batch.rewind();
        finished[0].store(0, Relaxed);
        let is_finished = || finished[0].load(Relaxed) != 0;

        if let Drive::Loop(graph) = drive {
            graph.launch(stream, state)?;
            follow(stream, batch, is_finished)?;
        } else {
            state.start(&mut stream.queue())?;
            stream.synchronize()?;
            while !is_finished() {
                match drive {
                    Drive::Replay(replayer) => replayer.run(stream, |q| state.step(q, forward))?,
                    _ => state.step(&mut stream.queue(), forward)?,
                }
                stream.synchronize()?;
                batch.forward_tokens();
            }
        }
        Ok(batch.forward_tokens())
    }

    /// Cancels every sequence now, and forgets what a [`Remote`] has asked. The graph and every
    /// address stay.
    pub fn reset(&mut self) {
        self.batch.retire(true);
        self.pause(0);
    }

    /// A handle that stops the loop from other threads.
    pub fn remote(&self) -> Remote {
        self.remote.clone()
    }

    /// The forward pass's memory.
    pub fn carried(&self) -> &C {
        &self.state.engine
    }

    /// The forward pass's memory, for a prompt pass to fill. In [`Mode::Loop`], replacing one of
    /// its buffers makes the next run fail with [`Error::Stale`].
    pub fn carried_mut(&mut self) -> &mut C {
        &mut self.state.engine
    }

    /// Why the host drives the loop, if [`Mode::Loop`] was asked for and could not be had.
    pub fn fallback(&self) -> Option<&str> {
        self.fallback.as_deref()
    }

    /// The graph's nodes and edges, unless the mode is [`Mode::Eager`].
    pub fn explain(&self) -> Option<Explanation> {
        match &self.drive {
            Drive::Eager => None,
            Drive::Replay(replayer) => Some(replayer.explain()),
            Drive::Loop(graph) => Some(graph.explain()),
        }
    }
}

/// Passes tokens on until the device's loop ends. A synchronisation alone would spin a core.
fn follow(stream: &mut Stream, batch: &mut Batch, is_finished: impl Fn() -> bool) -> Result<()> {
    let (mut steps, mut heard) = (0, Instant::now());
    while !is_finished() {
        thread::sleep(POLL);
        let now = batch.forward_tokens();
        if now > steps {
            (steps, heard) = (now, Instant::now());
        } else if heard.elapsed() > PATIENCE {
            if stream.is_idle()? {
                break;
            }
            heard = Instant::now();
        }
    }
    stream.synchronize()
}
