//! Inputs, the timing of one case, the floor, and the peers.

use std::collections::HashMap;

use cuda_replay::ops::Rows;
use cuda_replay::{Buffer, Carried, Graph, LaunchConfig, Queue, Result, Stream};
use serde_json::Value;
use test_support::bench::{Bench, median_gpu_us, python_lines};
use test_support::kernels::ops;

use crate::data::{Float, converted};

/// A timed graph holds this many calls, which take turns among the sets of inputs.
const CALLS: usize = 16;
const INPUT_SETS: usize = 8;
const SAMPLES: usize = 9;

/// Rows on the device, enough for every set.
pub struct Inputs<T> {
    pub width: usize,
    values: Buffer<T>,
}

impl<T: Float> Inputs<T> {
    /// Makes a few million values with `row(seed)`, and repeats them.
    pub fn new(stream: &mut Stream, rows: usize, row: impl Fn(u64) -> Vec<f32>) -> Result<Self> {
        let mut distinct = row(0);
        let width = distinct.len();
        (1..(INPUT_SETS * rows).min(4 + (1 << 21) / width))
            .for_each(|seed| distinct.extend(row(seed as u64)));
        let mut values = stream.alloc(INPUT_SETS * rows * width)?;
        let mut filled = distinct.len();
        stream.write(values.slice_mut(..filled), &converted(&distinct))?;
        while filled < values.len() {
            let more = filled.min(values.len() - filled);
            let (done, rest) = values.view_mut().split_at(filled);
            stream
                .queue()
                .copy(rest.slice(..more), done.as_view().slice(..more))?;
            filled += more;
        }
        Ok(Self { width, values })
    }

    pub fn set(&self, set: usize, rows: usize) -> Result<Rows<'_, T>> {
        let len = rows * self.width;
        Rows::new(self.values.slice(set * len..(set + 1) * len), self.width)
    }
}

/// The microseconds of one `call(q, carried, input_set)`.
pub fn time_us<C: Carried>(
    stream: &mut Stream,
    carried: &mut C,
    call: impl Fn(&mut Queue, &mut C, usize) -> Result<()>,
) -> Result<f64> {
    let calls = |q: &mut Queue, c: &mut C| (0..CALLS).try_for_each(|i| call(q, c, i % INPUT_SETS));
    let mut graph = Graph::freeze(stream, carried, calls)?;
    Ok(median_gpu_us(stream, SAMPLES, |stream| graph.launch(stream, carried))? / CALLS as f64)
}

struct Timed {
    case: String,
    us: f64,
    floor_us: Option<f64>,
    peer: Option<&'static str>,
}

/// Our times, kept until the peers have been timed too.
pub struct Results {
    pub bench: Bench,
    pub stream: Stream,
    kernels: ops::Kernels,
    floors: HashMap<usize, f64>,
    timed: Vec<Timed>,
}

impl Results {
    pub fn new(bench: Bench) -> Result<Self> {
        Ok(Self {
            stream: Stream::new(bench.device())?,
            kernels: ops::Kernels::load(bench.device())?,
            floors: HashMap::new(),
            timed: Vec::new(),
            bench,
        })
    }

    /// `peer` names the baseline if the peers have the case. `bytes` is what one call must read.
    pub fn add(
        &mut self,
        case: String,
        us: f64,
        bytes: Option<usize>,
        peer: Option<&'static str>,
    ) -> Result<()> {
        let floor_us = bytes.map(|bytes| self.floor_us(bytes)).transpose()?;
        self.timed.push(Timed {
            case,
            us,
            floor_us,
            peer,
        });
        Ok(())
    }

    /// The best time of a kernel that only reads `bytes`.
    fn floor_us(&mut self, bytes: usize) -> Result<f64> {
        if let Some(&floor) = self.floors.get(&bytes) {
            return Ok(floor);
        }
        let len = bytes / 16 * 4;
        let mut words = self.stream.alloc::<u32>(INPUT_SETS * len)?;
        self.stream.queue().fill(&mut words, 0x3f9d_70a4)?;
        let (mut maxima, mut floor) = (self.stream.alloc::<u32>(1 << 16)?, f64::INFINITY);
        for blocks in [16, 64, 256, 1024, 4096] {
            floor = floor.min(time_us(&mut self.stream, &mut maxima, |q, maxima, set| {
                let (config, words) = (
                    LaunchConfig::new(blocks, 512),
                    words.slice(set * len..(set + 1) * len),
                );
                // SAFETY: the words are aligned to 16 bytes, and each warp has a maximum.
                unsafe { self.kernels.read_once(q, config, words, maxima) }
            })?);
        }
        self.floors.insert(bytes, floor);
        Ok(floor)
    }

    /// Times the peers and prints every line. A case that they lack has the floor as its baseline.
    pub fn report(self) {
        let shared = self.timed.iter().filter(|timed| timed.peer.is_some());
        let peers = time_peers(&shared.map(|timed| timed.case.as_str()).collect::<Vec<_>>());
        for Timed {
            case,
            us,
            floor_us,
            peer,
        } in &self.timed
        {
            let line = peers
                .iter()
                .find(|line| line["case"] == **case)
                .unwrap_or(&Value::Null);
            let floor = floor_us.map(|floor| ("floor_us", floor));
            match peer {
                Some(peer) => {
                    let name = line["baseline"].as_str().unwrap_or(peer);
                    self.bench.report_with(
                        case,
                        *us,
                        name,
                        line["baseline_us"].as_f64(),
                        floor.as_slice(),
                    );
                }
                None => self.bench.report(case, *us, "read-once floor", *floor_us),
            }
        }
    }
}

/// The lines that peers.py prints.
fn time_peers(cases: &[&str]) -> Vec<Value> {
    if cases.is_empty() {
        return Vec::new();
    }
    python_lines(include_str!("peers.py"), cases)
}
