//! Set-up that the GPU tests share.

use cuda_replay::ops::{Draw, Rows, SampleOptions, Sampler, Settings};
use cuda_replay::{Buffer, Device, Error, Result, Stream};

use crate::data::{Float, converted};
use crate::random::aim_at;

pub fn stream() -> Result<Stream> {
    Stream::new(&Device::new(0)?)
}

/// Settings that differ from the default in the filters alone.
pub fn filters(temperature: f32, top_k: u32, top_p: f32, min_p: f32) -> Settings {
    Settings {
        temperature,
        top_k,
        top_p,
        min_p,
        ..Settings::default()
    }
}

pub fn tokens(stream: &mut Stream, draws: &Buffer<Draw>) -> Result<Vec<Option<u32>>> {
    Ok(stream
        .read(draws)?
        .iter()
        .map(|draw| draw.token().ok())
        .collect())
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, field: &str) {
    let error = result.err();
    assert!(
        matches!(&error, Some(Error::Invalid { what, .. }) if *what == field),
        "expected `{field}` to be refused, and got {error:?}"
    );
}

/// A sampler whose slots all draw from one row.
pub struct OneRow<T: Float = f32> {
    pub stream: Stream,
    pub sampler: Sampler,
    /// The row as its format rounds it.
    pub logits: Vec<f32>,
    pub prompt: Vec<u32>,
    /// A mask for one row, or none.
    pub allowed: Vec<u32>,
    stored: Buffer<T>,
    offset: usize,
}

impl OneRow {
    pub fn new(row: &[f32], slots: usize) -> Result<Self> {
        Self::stored_at(row, slots, 0)
    }
}

impl<T: Float> OneRow<T> {
    /// The row starts `offset` elements into its buffer, after values that would win every draw.
    pub fn stored_at(row: &[f32], slots: usize, offset: usize) -> Result<Self> {
        let mut stream = stream()?;
        let stored: Vec<T> = converted(&[&vec![f32::INFINITY; offset], row].concat());
        Ok(Self {
            sampler: Sampler::with_penalties(&mut stream, slots, row.len())?,
            logits: stored[offset..].iter().map(|&x| x.into()).collect(),
            prompt: Vec::new(),
            allowed: Vec::new(),
            stored: stream.upload(&stored)?,
            offset,
            stream,
        })
    }

    /// Gives each slot its own number as a seed.
    pub fn reset(&mut self, settings: &Settings) -> Result<()> {
        (0..self.sampler.slots()).try_for_each(|slot| self.start(slot, settings, slot as u64, 0))
    }

    /// One draw from each of the first `rows` slots.
    pub fn draw(&mut self, rows: usize) -> Result<Vec<Option<u32>>> {
        let mut draws = self.stream.alloc(rows)?;
        let allowed = self.stream.upload(&self.allowed.repeat(rows))?;
        let logits = Rows::strided(self.stored.slice(self.offset..), rows, self.logits.len(), 0)?;
        let options = SampleOptions {
            allowed: allowed.view(),
            ..SampleOptions::default()
        };
        self.sampler
            .sample_with(&mut self.stream.queue(), logits, &mut draws, options)?;
        tokens(&mut self.stream, &draws)
    }

    /// For each point, the draw whose first attempt falls on it.
    pub fn draw_at(&mut self, settings: &Settings, points: &[u64]) -> Result<Vec<u32>> {
        for (slot, &point) in points.iter().enumerate() {
            let (seed, draws) = aim_at(point);
            self.start(slot, settings, seed, draws)?;
        }
        let drawn = self.draw(points.len())?;
        Ok(drawn
            .iter()
            .map(|token| token.expect("the row has a candidate"))
            .collect())
    }

    fn start(&mut self, slot: usize, settings: &Settings, seed: u64, draws: u64) -> Result<()> {
        let (q, settings) = (
            &mut self.stream.queue(),
            Settings {
                seed,
                ..settings.clone()
            },
        );
        self.sampler.reset(q, slot, &settings, &self.prompt)?;
        self.sampler.seek(q, slot, draws)
    }
}
