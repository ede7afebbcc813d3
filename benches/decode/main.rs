//! What the decode loop adds to a step, and how soon it stops.

use cuda_replay::decode::{Config, Decoder, Request, Step};
use cuda_replay::ops::{Draw, Rows, Sampler, Settings};
use cuda_replay::{Buffer, Condition, Graph, LaunchConfig, Queue, Result, Stream, ViewMut};
use std::thread;
use std::time::Instant;
use test_support::bench::{Bench, elapsed_us, median_of};
use test_support::kernels::{step, toy_model};

const VOCABULARY: usize = 32_000;
const STEPS: usize = 2000;
/// Enough that the loop does not pad a trip, which would hide what is measured.
const FORWARD_KERNELS: usize = 16;

fn main() -> Result<()> {
    let bench = Bench::from_args()?;
    let mut stream = Stream::new(bench.device())?;
    for (name, settings) in [
        ("greedy", Settings::greedy()),
        ("sampled", Settings::default()),
    ] {
        for rows in [1, 64] {
            let case = format!("decode/step/{name}/b{rows}");
            if bench.wants(&case) {
                let bare = bare_step_us(&mut stream, rows, &settings)?;
                bench.report(
                    &case,
                    step_us(&mut stream, rows, &settings)?,
                    "bare loop",
                    Some(bare),
                );
            }
        }
    }
    if bench.wants("decode/cancel") {
        bench.report("decode/cancel", cancel_us(&mut stream)?, "none", None);
    }
    Ok(())
}

fn request(settings: &Settings) -> Request<'static> {
    Request {
        prompt: &[0],
        sampling: settings.clone(),
        ..Request::default()
    }
}

/// A chain of kernels that leave the logits as they are.
fn forward(kernels: &step::Kernels, q: &mut Queue, logits: ViewMut<f32>) -> Result<()> {
    let mut first = logits.slice(..1);
    // SAFETY: the kernel stays inside its view.
    (0..FORWARD_KERNELS)
        .try_for_each(|_| unsafe { kernels.bump(q, LaunchConfig::new(1, 1), &mut first, 0.0) })
}

type Forward = Box<dyn Fn(&mut Queue, &mut (), Step) -> Result<()>>;

fn decoder(stream: &mut Stream, config: Config) -> Result<Decoder<(), Forward>> {
    let model = step::Kernels::load(stream.device())?;
    let pass: Forward = Box::new(move |q, (), step| forward(&model, q, step.logits));
    Decoder::new(stream, config, (), pass)
}

fn step_us(stream: &mut Stream, rows: usize, settings: &Settings) -> Result<f64> {
    let mut decoder = decoder(stream, Config::new(rows, VOCABULARY, STEPS + 1))?;
    median_of(9, || {
        let _readers = (0..rows)
            .map(|row| decoder.admit(stream, row, &request(settings)))
            .collect::<Result<Vec<_>>>()?;
        stream.synchronize()?;
        Ok(elapsed_us(|| decoder.run(stream).map(drop))? / STEPS as f64)
    })
}

/// From a reader's cancel to the end of its tokens.
fn cancel_us(stream: &mut Stream) -> Result<f64> {
    let mut decoder = decoder(stream, Config::new(1, VOCABULARY, 1 << 20))?;
    median_of(21, || {
        let mut tokens = decoder.admit(stream, 0, &request(&Settings::greedy()))?;
        let reader = thread::spawn(move || {
            tokens.nth(100);
            let start = Instant::now();
            tokens.cancel();
            tokens.for_each(drop);
            start.elapsed().as_secs_f64() * 1e6
        });
        decoder.run(stream)?;
        Ok(reader.join().expect("the reader does not panic"))
    })
}

cuda_replay::carried! {
    struct Bare {
        logits: Buffer<f32>,
        sampler: Sampler,
        draws: Buffer<Draw>,
        tokens: Buffer<i32>,
        positions: Buffer<i32>,
        go: Condition,
    }
}

/// A device loop that samples and feeds the tokens back, and neither streams nor can be cancelled.
fn bare_step_us(stream: &mut Stream, rows: usize, settings: &Settings) -> Result<f64> {
    let kernels = toy_model::Kernels::load(stream.device())?;
    let model = step::Kernels::load(stream.device())?;
    let mut bare = Bare {
        logits: stream.zeros(rows * VOCABULARY)?,
        sampler: Sampler::new(stream, rows, VOCABULARY)?,
        draws: stream.zeros(rows)?,
        tokens: stream.zeros(rows)?,
        positions: stream.zeros(rows)?,
        go: Condition::new(stream, 1)?,
    };
    for row in 0..rows {
        bare.sampler
            .reset(&mut stream.queue(), row, settings, &[])?;
    }
    let mut graph = Graph::freeze(stream, &mut bare, |q, bare| {
        bare.go.set(q, 1)?;
        q.repeat_while(
            STEPS as u32,
            bare,
            |bare| &mut bare.go,
            |q, bare| {
                forward(&model, q, bare.logits.view_mut())?;
                bare.sampler.sample(
                    q,
                    Rows::new(bare.logits.view(), VOCABULARY)?,
                    &mut bare.draws,
                )?;
                // SAFETY: a thread for each row, and an element for each row.
                unsafe {
                    kernels.feed_back(
                        q,
                        LaunchConfig::new(1, rows as u32),
                        STEPS as i32,
                        bare.draws.view().cast()?,
                        &mut bare.tokens,
                        &mut bare.positions,
                        bare.go.flag_mut(),
                    )
                }
            },
        )
    })?;
    median_of(9, || {
        let all = elapsed_us(|| {
            graph
                .launch(stream, &mut bare)
                .and_then(|()| stream.synchronize())
        })?;
        Ok(all / STEPS as f64)
    })
}
