//! From logits to a token.

use cuda_replay::ops::{SampleOptions, Sampler, Settings};
use cuda_replay::{Result, bf16};

use crate::data::{Float, SMOLLM2_VOCABULARY, Shape};
use crate::timing::{Inputs, Results, time_us};

const PEER: Option<&str> = Some("flashinfer");

/// What a batch asks for. Its rows take the settings in turn.
#[derive(Default)]
struct Request {
    settings: Vec<Settings>,
    prompt: Vec<u32>,
    output: Vec<u32>,
    is_masked: bool,
    top_logprobs: usize,
}

fn filters(top_k: u32, top_p: f32) -> Settings {
    Settings {
        temperature: 0.8,
        top_k,
        top_p,
        ..Settings::default()
    }
}

impl From<Settings> for Request {
    fn from(settings: Settings) -> Self {
        Self {
            settings: vec![settings],
            ..Self::default()
        }
    }
}

/// Cases that share their logits. Each is named `sample/KIND/vWIDTH/bROWS`, and then `suffix`.
struct Group<'a> {
    kinds: &'a [(&'a str, Request)],
    batches: &'a [usize],
    suffix: &'a str,
    peer: Option<&'static str>,
}

impl Group<'_> {
    fn time<T: Float>(&self, results: &mut Results, row: impl Fn(u64) -> Vec<f32>) -> Result<()> {
        let width = row(0).len();
        let named = |(kind, request), rows| {
            (
                format!("sample/{kind}/v{width}/b{rows}{}", self.suffix),
                request,
                rows,
            )
        };
        let cases: Vec<_> = (self.kinds.iter())
            .flat_map(|(kind, request)| {
                self.batches
                    .iter()
                    .map(move |&rows| named((kind, request), rows))
            })
            .filter(|(case, ..)| results.bench.wants(case))
            .collect();
        let Some(most) = cases.iter().map(|&(.., rows)| rows).max() else {
            return Ok(());
        };
        let inputs = Inputs::<T>::new(&mut results.stream, most, row)?;
        for (case, request, rows) in cases {
            let us = time_request(results, &inputs, request, rows)?;
            results.add(case, us, Some(rows * width * size_of::<T>()), self.peer)?;
        }
        Ok(())
    }
}

fn time_request<T: Float>(
    results: &mut Results,
    inputs: &Inputs<T>,
    request: &Request,
    rows: usize,
) -> Result<f64> {
    let (stream, top_logprobs) = (&mut results.stream, request.top_logprobs);
    let mut sampler = Sampler::with_penalties(stream, rows, inputs.width)?;
    for (slot, settings) in request.settings.iter().cycle().take(rows).enumerate() {
        let settings = Settings {
            seed: slot as u64,
            ..settings.clone()
        };
        sampler.resume(
            &mut stream.queue(),
            slot,
            &settings,
            &request.prompt,
            &request.output,
        )?;
    }
    let mask_words = usize::from(request.is_masked) * rows * inputs.width.div_ceil(32);
    let allowed = stream.upload(&vec![0x0100_4001_u32; mask_words])?;
    let entries = if top_logprobs > 0 {
        rows * (top_logprobs + 1)
    } else {
        0
    };
    let mut state = (sampler, stream.alloc(rows)?, stream.alloc(entries)?);
    time_us(stream, &mut state, |q, (sampler, draws, logprobs), set| {
        let (allowed, logprobs) = (allowed.view(), logprobs.view_mut());
        let options = SampleOptions {
            allowed,
            logprobs,
            top_logprobs,
            ..SampleOptions::default()
        };
        sampler.sample_with(q, inputs.set(set, rows)?, draws, options)
    })
}

/// A row whose nucleus at p = 0.9 is `size` scattered tokens, to within a few.
fn nucleus_of(size: usize, width: usize, seed: u64) -> Vec<f32> {
    let noise = Shape::Diffuse.row(width, seed);
    let (inside, outside) = (0.905 / size as f32, 0.095 / (width - size) as f32);
    let logit = |i: usize| {
        let is_inside = (i * 7919 + seed as usize) % width < size;
        0.8 * if is_inside { inside } else { outside }.ln() + 0.01 * noise[i]
    };
    (0..width).map(logit).collect()
}

pub fn run(results: &mut Results) -> Result<()> {
    if !results.bench.wants_group("sample/") {
        return Ok(());
    }
    let peaked = |width| move |seed| Shape::Peaked.row(width, seed);
    let kinds = [
        ("filtered/k50", filters(50, 0.9).into()),
        ("filtered/k1000", filters(1000, 0.9).into()),
        ("filtered/p", filters(0, 0.9).into()),
        ("plain", filters(0, 1.0).into()),
    ];
    let targets = Group {
        kinds: &kinds,
        batches: &[1, 8, 64, 256],
        suffix: "",
        peer: PEER,
    };
    for width in [32_000, 129_280, 248_320] {
        targets.time::<f32>(results, peaked(width))?;
    }

    let top_p = [("support/p", filters(0, 0.9).into())];
    let support = Group {
        kinds: &top_p,
        batches: &[1],
        suffix: "/equal",
        peer: None,
    };
    for size in [1, 8, 64, 512, 4096, 12_928, 100_000] {
        let group = Group {
            suffix: &format!("/nucleus{size}"),
            ..support
        };
        group.time::<f32>(results, |seed| nucleus_of(size, 129_280, seed))?;
    }
    support.time::<f32>(results, |seed| Shape::Equal.row(129_280, seed))?;

    let kinds = [
        ("other/k50", filters(50, 0.9).into()),
        ("other/p", filters(0, 0.9).into()),
    ];
    let others = Group {
        kinds: &kinds,
        batches: &[3, 100],
        suffix: "",
        peer: PEER,
    };
    for width in [50_257, 151_936] {
        others.time::<f32>(results, peaked(width))?;
        Group {
            suffix: "/bf16",
            peer: None,
            ..others
        }
        .time::<bf16>(results, peaked(width))?;
    }
    Group {
        suffix: "/smollm2",
        peer: None,
        ..others
    }
    .time::<f32>(results, |seed| Shape::SmolLm2.row(SMOLLM2_VOCABULARY, seed))?;
    Group {
        kinds: &special_requests(),
        peer: None,
        ..others
    }
    .time::<f32>(results, peaked(151_936))
}

fn special_requests() -> [(&'static str, Request); 8] {
    let usual = || Request::from(filters(50, 0.9));
    let scattered = |count: u32| (0..count).map(|i| i * i % 151_931).collect();
    let penalised = Settings {
        repetition_penalty: 1.1,
        frequency_penalty: 0.1,
        ..filters(50, 0.9)
    };
    let min_p = Settings {
        min_p: 0.05,
        ..filters(0, 1.0)
    };
    let mix = vec![
        filters(50, 0.9),
        filters(0, 0.95),
        Settings::greedy(),
        filters(1000, 1.0),
        min_p.clone(),
    ];
    [
        ("other/greedy", Settings::greedy().into()),
        ("other/min_p", min_p.into()),
        ("other/p0.1", filters(0, 0.1).into()),
        ("other/k5000", filters(5000, 0.9).into()),
        (
            "other/mixed",
            Request {
                settings: mix,
                ..usual()
            },
        ),
        (
            "other/masked",
            Request {
                is_masked: true,
                ..usual()
            },
        ),
        (
            "other/logprobs",
            Request {
                top_logprobs: 20,
                ..usual()
            },
        ),
        (
            "other/penalties",
            Request {
                prompt: scattered(16_000),
                output: scattered(4000),
                ..penalised.into()
            },
        ),
    ]
}
