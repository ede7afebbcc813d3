//! Prints a step's plan for Graphviz: `cargo run --example explain | dot -Tsvg > docs/plan.svg`.

use cuda_replay::ops::{Draw, Rows, Sampler, Selector};
use cuda_replay::{Device, Replayer, Result, Stream};

const VOCABULARY: usize = 32_000;

fn main() -> Result<()> {
    let device = Device::new(0)?;
    let mut stream = Stream::new(&device)?;
    let (mut sampler, selector) = (
        Sampler::new(&mut stream, 1, VOCABULARY)?,
        Selector::new(&device)?,
    );
    let mut logits = stream.alloc::<f32>(VOCABULARY)?.named("logits");
    let mut token = stream.alloc::<Draw>(1)?.named("token");
    let mut drafts = stream.alloc::<Draw>(1)?.named("drafts");
    let mut best = stream.alloc::<i32>(8)?.named("best");

    let mut replayer = Replayer::new();
    for _ in 0..3 {
        replayer.run(&mut stream, |q| {
            q.write(&mut logits, &[0.0; VOCABULARY])?;
            let row = Rows::new(&logits, VOCABULARY)?;
            sampler.sample(q, row, &mut token)?;
            sampler.sample(q, row, &mut drafts)?;
            selector.top_k(q, row, 8, &mut best)?;
            q.fill(&mut logits, 0.0)?;
            let banned = q.read(&token)?[0].token()? as usize;
            q.fill(logits.slice_mut(banned..=banned), f32::NEG_INFINITY)?;
            sampler.sample(q, Rows::new(&logits, VOCABULARY)?, &mut token)
        })?;
    }
    eprint!("{}", replayer.explain());
    print!("{}", replayer.explain().dot());
    Ok(())
}
