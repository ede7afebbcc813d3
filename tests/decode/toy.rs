//! The toy model: its forward pass, and the same on the host.

use cuda_replay::decode::{Config, Decoder, Mode, Pause, Request, Step, Tokens};
use cuda_replay::ops::Settings;
use cuda_replay::{Buffer, Device, LaunchConfig, Queue, Result, Stream};
use test_support::kernels::toy_model::{Kernels, Toy};

pub const MODES: [Mode; 3] = [Mode::Eager, Mode::Replay, Mode::Loop];
pub const VOCABULARY: usize = 1000;
pub const BLOCK_SIZE: usize = 4;
pub const TOY: Toy = Toy {
    vocabulary: VOCABULARY as i32,
    block_size: BLOCK_SIZE as i32,
    nanoseconds: 0,
    nan_at: -1,
    fault_at: -1,
};
/// Slow enough that a run of `LONG` steps outlasts any delay of the test's threads.
pub const SLOW: Toy = Toy {
    nanoseconds: 200_000,
    ..TOY
};
pub const LONG: usize = 100_000;

type Forward = Box<dyn Fn(&mut Queue, &mut Buffer<u32>, Step) -> Result<()> + Send>;

pub fn forward(device: &Device, toy: Toy) -> Result<Forward> {
    let kernels = Kernels::load(device)?;
    Ok(Box::new(move |q, cache, step| {
        let Step {
            tokens,
            positions,
            lengths,
            cache_slots,
            block_tables,
            logits,
        } = step;
        let config = LaunchConfig::new(tokens.len() as u32, 32);
        // SAFETY: the tests size the cache and the logits as they do the decoder.
        unsafe {
            kernels.toy_forward(
                q,
                config,
                toy,
                tokens,
                positions,
                lengths,
                cache_slots,
                block_tables,
                cache,
                logits,
            )
        }
    }))
}

pub struct Rig {
    pub stream: Stream,
    pub decoder: Decoder<Buffer<u32>, Forward>,
    blocks_per_row: usize,
}

impl Rig {
    pub fn new(toy: Toy, rows: usize, context: usize, mode: Mode) -> Result<Self> {
        let device = Device::new(0)?;
        Self::with_forward(&device, forward(&device, toy)?, rows, context, mode)
    }

    pub fn with_forward(
        device: &Device,
        forward: Forward,
        rows: usize,
        context: usize,
        mode: Mode,
    ) -> Result<Self> {
        let mut stream = Stream::new(device)?;
        let blocks_per_row = context.div_ceil(BLOCK_SIZE);
        let blocks = rows * blocks_per_row;
        let cache = stream.zeros(blocks * BLOCK_SIZE)?;
        let config = Config::new(rows, VOCABULARY, context)
            .paged(BLOCK_SIZE, blocks)
            .penalties(true)
            .mode(mode);
        let decoder = Decoder::new(&mut stream, config, cache, forward)?;
        Ok(Self {
            stream,
            decoder,
            blocks_per_row,
        })
    }

    /// A row's share of the cache, backwards so that slots do not follow positions.
    pub fn blocks(&self, row: usize) -> Vec<u32> {
        (row * self.blocks_per_row..(row + 1) * self.blocks_per_row)
            .rev()
            .map(|block| block as u32)
            .collect()
    }

    /// Admits the request with all of the row's blocks, unless it names some, and caches its prompt.
    pub fn admit(&mut self, row: usize, request: &Request) -> Result<Tokens> {
        let all = self.blocks(row);
        let blocks = if request.blocks.is_empty() {
            &all
        } else {
            request.blocks
        };
        let tokens = self.decoder.admit(
            &mut self.stream,
            row,
            &Request {
                blocks,
                ..request.clone()
            },
        )?;
        for (at, &token) in request.prompt[..request.prompt.len() - 1]
            .iter()
            .enumerate()
        {
            let slot = blocks[at / BLOCK_SIZE] as usize * BLOCK_SIZE + at % BLOCK_SIZE;
            self.stream.write(
                self.decoder.carried_mut().slice_mut(slot..=slot),
                &[mix(token, at as u32)],
            )?;
        }
        Ok(tokens)
    }

    pub fn run(&mut self) -> Result<Pause> {
        self.decoder.run(&mut self.stream)
    }

    pub fn run_to_end(&mut self) -> Result<()> {
        while self.run()? != Pause::default() {}
        Ok(())
    }

    pub fn generate(&mut self, row: usize, request: &Request) -> Result<Vec<u32>> {
        let tokens = self.admit(row, request)?;
        self.run_to_end()?;
        tokens.collect()
    }
}

pub fn greedy(prompt: &[u32], max_tokens: usize) -> Request<'_> {
    Request {
        prompt,
        max_tokens,
        sampling: Settings::greedy(),
        ..Request::default()
    }
}

fn mix(a: u32, b: u32) -> u32 {
    let x = a
        .wrapping_mul(31)
        .wrapping_add(b + 1)
        .wrapping_mul(0x9E37_79B1);
    (x ^ x >> 15).wrapping_mul(0x85EB_CA6B)
}

/// The `count` tokens that greedy decoding must give.
pub fn expected(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    let mut context = 0_u32;
    for at in 0..prompt.len() + count - 1 {
        context = context.wrapping_add(mix(tokens[at], at as u32));
        if at + 1 == tokens.len() {
            tokens.extend(
                (0..VOCABULARY as u32)
                    .rev()
                    .max_by_key(|&token| mix(context, token) >> 8),
            );
        }
    }
    tokens.split_off(prompt.len())
}
