//! The README's example: a step with host state, replayed as a graph.

use cuda_replay::ops::{Draw, Rows, Sampler, Settings};
use cuda_replay::{Device, Replayer, Result, Stream};

#[rustfmt::skip]
fn main() -> Result<()> {
    let mut stream = Stream::new(&Device::new(0)?)?;
    let mut sampler = Sampler::new(&mut stream, 1, 32_000)?;
    let settings = Settings { top_k: 50, top_p: 0.9, seed: 7, ..Settings::default() };
    sampler.reset(&mut stream.queue(), 0, &settings, &[])?;
    let mut tokens = stream.alloc::<Draw>(100)?;

    let mut replayer = Replayer::new();
    for position in 0..100 {
        replayer.run(&mut stream, |q| {
            let logits = q.zeros::<f32>(32_000)?; // your forward pass goes here
            let token = tokens.slice_mut(position..=position); // moves each step, and is never stale
            sampler.sample(q, Rows::new(&logits, 32_000)?, token)
        })?;
    }
    println!("{:?}\n{:?}", stream.read(&tokens)?, replayer.stats());
    Ok(())
}
