//! Decodes 128 tokens with eager candle and inside the device loop, checks that they are the same,
//! and prints the time of a token as the `candle/` benchmark cases.

mod bridge;
mod model;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use cuda_replay::Stream;
use cuda_replay::decode::{Config, Decoder, Request};
use cuda_replay::ops::Settings;
use test_support::bench::{Bench, elapsed_us, median_of};

use bridge::Bridge;
use model::{CONTEXT, Model, Position, VOCABULARY};

const FIRST: u32 = 1;
const TOKENS: usize = 128;

fn main() -> Result<()> {
    let bench = Bench::from_args()?;
    let device = Device::new_cuda(0)?;
    // SAFETY: candle uses one stream, which the foreign door orders with ours.
    unsafe { device.as_cuda_device()?.disable_event_tracking() };
    device.set_seed(7)?;

    for (layers, width) in [(4, 256), (12, 512), (24, 1024)] {
        let case = format!("candle/layers{layers}/width{width}");
        if !bench.wants(&case) {
            continue;
        }
        let model = Model::random(&device, layers, width)?;
        let (expected, eager_us) = timed(|| decode_eagerly(&model, &device))?;

        let bridge = Bridge::new(&model, &device)?;
        let mut stream = Stream::new(bench.device())?;
        let config = Config::new(1, VOCABULARY, CONTEXT);
        let mut decoder = Decoder::new(&mut stream, config, (), |q, (), step| {
            bridge.forward(q, step)
        })?;
        ensure!(decoder.fallback().is_none(), "{:?}", decoder.fallback());
        let request = Request {
            prompt: &[FIRST],
            sampling: Settings::greedy(),
            max_tokens: TOKENS,
            ..Request::default()
        };
        let (tokens, us) = timed(|| {
            let tokens = decoder.admit(&mut stream, 0, &request)?;
            decoder.run(&mut stream)?;
            Ok(tokens.collect::<Result<_, _>>()?)
        })?;

        ensure!(tokens == expected, "{case}: {tokens:?} is not {expected:?}");
        eprintln!(
            "both decode the same {TOKENS} tokens, ending {:?}",
            &tokens[TOKENS - 8..]
        );
        bench.report(&case, us, "eager candle", Some(eager_us));
    }
    Ok(())
}

/// As fast as candle goes alone: each token stays on the device until the end.
fn decode_eagerly(model: &Model, device: &Device) -> Result<Vec<u32>> {
    let mut tokens = vec![Tensor::new(&[FIRST], device)?];
    for at in 0..TOKENS {
        tokens.push(model.forward(&tokens[at], Position::Host(at))?.argmax(1)?);
    }
    Ok(Tensor::cat(&tokens[1..], 0)?.to_vec1()?)
}

/// The tokens, and the median microseconds for one.
fn timed(mut decode: impl FnMut() -> Result<Vec<u32>>) -> Result<(Vec<u32>, f64)> {
    let mut tokens = Vec::new();
    let us = median_of(3, || {
        elapsed_us(|| decode().map(|decoded| tokens = decoded))
    })?;
    Ok((tokens, us / TOKENS as f64))
}
