//! The decode step of a sparse-attention indexer: store a key, score the cache, take the top k.
//!
//! The chain runs beside a main branch that recycles its scratch memory. Replayed as a graph, it
//! gives the same bits as it does eagerly. A control then runs the same launches on two streams
//! with no order between them, and gets other bits.
//!
//!     cargo run --release --example sparse_indexer [STEPS]

use cuda_replay::ops::{
    Indexer, IndexerConfig, KeyFormat, NewKeys, PageTable, Queries, Rows, Selector, TopKOptions,
};
use cuda_replay::{
    Buffer, Device, Error, LaunchConfig, Queue, Replayer, Result, Stream, ViewMut, bf16,
};
use test_support::kernels::{graphs, ops};

const SEQUENCES: usize = 80;
const HEADS: usize = 16;
const K: usize = 512;
const RATIO: usize = 4;
const PAGE: usize = 64;
const MAX_STEPS: usize = 10_000;
const MAX_KEYS: usize = 4096;
const SCRATCH: usize = SEQUENCES * MAX_KEYS;

/// What a step only reads.
struct Model {
    config: IndexerConfig,
    indexer: Indexer,
    selector: Selector,
    inputs: ops::Kernels,
    layers: graphs::Kernels,
    norm_weight: Buffer<bf16>,
    rotations: Buffer<f32>,
    head_weights: Buffer<f32>,
    pages: Buffer<i32>,
}

/// What the indexer's branch changes.
struct Sequences {
    lengths: Buffer<i32>,
    key_counts: Buffer<i32>,
    slots: Buffer<i32>,
    keys: Buffer<bf16>,
    heads: Buffer<bf16>,
    cache: Buffer<u8>,
    chosen: Buffer<i32>,
    /// A hash of every step's `chosen`.
    digest: Buffer<u32>,
}

impl Model {
    fn new(stream: &mut Stream, format: KeyFormat) -> Result<Self> {
        let config = IndexerConfig {
            format,
            page_size: PAGE,
            compression_ratio: RATIO as u32,
            epsilon: 1e-6,
        };
        let angle = |i: usize| (i / 32) as f32 * 1e4_f32.powf((i % 32) as f32 / -32.0);
        let rotations: Vec<f32> = (0..MAX_KEYS * RATIO * 32)
            .flat_map(|i| [angle(i).cos(), angle(i).sin()])
            .collect();
        let page_count = SCRATCH / PAGE;
        let scattered: Vec<i32> = (0..page_count)
            .map(|i| (i * 37 % page_count) as i32)
            .collect();
        let device = stream.device().clone();
        Ok(Self {
            config,
            indexer: Indexer::new(&device, config)?,
            selector: Selector::new(&device)?,
            inputs: ops::Kernels::load(&device)?,
            layers: graphs::Kernels::load(&device)?,
            norm_weight: stream.upload(&[bf16::ONE; 128])?,
            rotations: stream.upload(&rotations)?,
            head_weights: stream.upload(&[0.25; SEQUENCES * HEADS])?,
            pages: stream.upload(&scattered)?,
        })
    }

    /// Some start as padding, with a negative length, and some with more than `K` keys.
    fn sequences(&self, stream: &mut Stream) -> Result<Sequences> {
        let lengths: Vec<i32> = (0..SEQUENCES as i32).map(|row| 75 * row - 200).collect();
        Ok(Sequences {
            lengths: stream.upload(&lengths)?,
            key_counts: stream.zeros(SEQUENCES)?,
            slots: stream.zeros(SEQUENCES)?,
            keys: stream.zeros(SEQUENCES * 128)?,
            heads: stream.zeros(SEQUENCES * HEADS * 128)?,
            cache: stream.zeros(self.pages.len() * self.config.page_bytes())?,
            chosen: stream.zeros(SEQUENCES * K)?,
            digest: stream.zeros(SEQUENCES * K)?,
        })
    }

    /// The indexer's branch.
    fn choose_keys(
        &self,
        q: &mut Queue,
        s: &mut Sequences,
        mut scores: ViewMut<f32>,
    ) -> Result<()> {
        // SAFETY: each view has a share for each block, and no length outgrows the page table.
        unsafe {
            self.inputs.next_token(
                q,
                LaunchConfig::new(SEQUENCES as u32, 256),
                &mut s.lengths,
                &mut s.key_counts,
                &mut s.slots,
                &self.pages,
                RATIO as i32,
                PAGE as i32,
                &mut s.keys,
                &mut s.heads,
            )?;
        }
        let new = NewKeys {
            keys: Rows::new(&s.keys, 128)?,
            norm_weight: self.norm_weight.view(),
            rotations: self.rotations.view(),
            lengths: s.lengths.view(),
            slots: s.slots.view(),
        };
        self.indexer.store(q, new, &mut s.cache)?;

        let (lengths, pages) = (s.key_counts.view(), self.pages.view());
        let queries = Queries {
            heads: s.heads.view(),
            weights: self.head_weights.view(),
            lengths,
            pages,
        };
        self.indexer.score(q, queries, &s.cache, &mut scores)?;

        let page_table = Some(PageTable {
            pages,
            page_size: PAGE,
        });
        let options = TopKOptions {
            lengths,
            page_table,
            ..TopKOptions::default()
        };
        self.selector
            .top_k_with(q, Rows::new(&scores, MAX_KEYS)?, K, &mut s.chosen, options)?;

        let (chosen, all) = (
            s.chosen.view().cast::<u32>()?,
            LaunchConfig::new(SEQUENCES as u32, 256),
        );
        // SAFETY: it stays inside its views with any grid.
        unsafe { self.layers.stir(q, all, chosen, &mut s.digest, 0, 0) }
    }

    /// One layer of the main branch, which fills its scratch memory and reads it back.
    fn layer(
        &self,
        q: &mut Queue,
        hidden: &mut Buffer<u32>,
        mut scratch: ViewMut<u32>,
    ) -> Result<()> {
        let grid = LaunchConfig::new(128, 256);
        // SAFETY: both stay inside their views with any grid.
        unsafe {
            self.layers.mix(q, grid, &*hidden, &mut scratch, 0, 0)?;
            self.layers.stir(q, grid, &scratch, hidden, 0, 0)
        }
    }

    fn step(
        &self,
        q: &mut Queue,
        sequences: &mut Sequences,
        hidden: &mut Buffer<u32>,
    ) -> Result<()> {
        let mut layer = |q: &mut Queue| {
            let mut scratch = q.alloc(SCRATCH)?;
            self.layer(q, hidden, scratch.view_mut())
        };
        let mut scores = q.alloc(SCRATCH)?;
        self.choose_keys(q, sequences, scores.view_mut())?;
        // These run beside the indexer.
        layer(q)?;
        layer(q)?;
        // One of these gets the scores' memory, so it waits for the top-k that reads it.
        drop(scores);
        let (mut first, mut second) = (q.alloc(SCRATCH)?, q.alloc(SCRATCH)?);
        self.layer(q, hidden, first.view_mut())?;
        self.layer(q, hidden, second.view_mut())
    }

    /// Runs `steps` from the start, and returns the bits of both branches and the cache.
    fn run(
        &self,
        stream: &mut Stream,
        steps: usize,
        mut step: impl FnMut(&mut Stream, &mut Sequences, &mut Buffer<u32>) -> Result<()>,
    ) -> Result<(Vec<u32>, Vec<u32>, Vec<u8>)> {
        let (mut sequences, mut hidden) = (self.sequences(stream)?, stream.zeros(4096)?);
        for _ in 0..steps {
            step(stream, &mut sequences, &mut hidden)?;
        }
        Ok((
            stream.read(&sequences.digest)?,
            stream.read(&hidden)?,
            stream.read(&sequences.cache)?,
        ))
    }
}

fn compare(stream: &mut Stream, format: KeyFormat, steps: usize) -> Result<()> {
    let model = Model::new(stream, format)?;
    let eagerly =
        |stream: &mut Stream, s: &mut _, hidden: &mut _| model.step(&mut stream.queue(), s, hidden);
    let eager = model.run(stream, steps, eagerly)?;
    let mut replayer = Replayer::new();
    let replayed = model.run(stream, steps, |stream, s, hidden| {
        replayer.run(stream, |q| model.step(q, s, hidden))
    })?;
    assert!(replayed == eager, "the replays differ from the eager steps");

    // Operations 0 to 4 are the indexer's, and 5 to 8 the first two layers'.
    let edges = replayer.explain().edges();
    let chained = edges
        .iter()
        .filter(|e| e.to <= 4 && e.to == e.from + 1 && e.programmatic);
    assert_eq!(chained.count(), 4, "{edges:?}");
    let crossing: Vec<_> = edges.iter().filter(|e| e.from <= 4 && e.to > 4).collect();
    assert!(
        !crossing.is_empty() && crossing.iter().all(|e| e.to > 8),
        "{crossing:?}"
    );
    println!(
        "{format:?}: {} replays equal the eager steps",
        replayer.stats().hits
    );

    // The control: the main branch reuses the scores' memory on a stream of its own.
    let steps = steps.min(200);
    let expected = model.run(stream, steps, eagerly)?.0;
    let (mut other, scratch) = (Stream::new(stream.device())?, stream.alloc::<u32>(SCRATCH)?);
    let unordered = model.run(stream, steps, |stream, s, hidden| {
        // SAFETY: `scratch` outlives the work. The race is the point, and the kernels stay in
        // bounds whatever the scores are.
        let raw = || unsafe { ViewMut::<u32>::from_raw(scratch.address(), SCRATCH) };
        model.choose_keys(&mut stream.queue(), s, raw().cast()?)?;
        model.layer(&mut other.queue(), hidden, raw())
    })?;
    other.synchronize()?;
    let wrong = unordered
        .0
        .iter()
        .zip(&expected)
        .filter(|(a, b)| a != b)
        .count();
    println!(
        "{format:?}: without the ordering, {wrong} of {} indices went wrong",
        expected.len()
    );
    Ok(())
}

fn main() -> Result<()> {
    let steps = std::env::args()
        .nth(1)
        .map_or(Ok(MAX_STEPS), |steps| steps.parse());
    let Ok(steps @ 3..=MAX_STEPS) = steps else {
        return Err(Error::invalid(
            "STEPS",
            format!("it must be from 3 to {MAX_STEPS}"),
        ));
    };
    let mut stream = Stream::new(&Device::new(0)?)?;
    compare(&mut stream, KeyFormat::Bf16, steps)?;
    compare(&mut stream, KeyFormat::Fp8, steps)
}
