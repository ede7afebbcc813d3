//! A cudarc program keeps its own buffers and stream, and adopts only the sampler.

use cuda_replay::ops::{Draw, Rows, Sampler, Settings};
use cuda_replay_cudarc::{view, view_mut};
use cudarc::driver::CudaContext;

const VOCABULARY: usize = 32_000;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // cudarc would panic where there is no driver.
    cuda_replay::Device::new(0)?;
    let engine = CudaContext::new(0)?.default_stream();
    let mut row = vec![0f32; VOCABULARY];
    (row[7], row[4_000], row[31_999]) = (3.0, 2.0, 1.0);
    let logits = engine.clone_htod(&row)?;
    let mut token = engine.alloc_zeros::<i32>(1)?;

    // SAFETY: `engine` is dropped last.
    let mut stream = unsafe { cuda_replay_cudarc::stream(&engine) }?;
    let mut sampler = Sampler::new(&mut stream, 1, VOCABULARY)?;
    let settings = Settings {
        top_k: 3,
        seed: 1,
        ..Settings::default()
    };
    sampler.reset(&mut stream.queue(), 0, &settings, &[])?;

    let mut tokens = Vec::new();
    for _ in 0..32 {
        // SAFETY: the launch is submitted at once, on the slices' own stream.
        let (from, to) = unsafe { (view(&logits), view_mut(&mut token)) };
        sampler.sample(
            &mut stream.queue(),
            Rows::new(from, VOCABULARY)?,
            to.cast::<Draw>()?,
        )?;
        tokens.extend(engine.clone_dtoh(&token)?);
    }
    println!("{tokens:?}");
    assert!(
        tokens
            .iter()
            .all(|token| [7, 4_000, 31_999].contains(token))
    );
    assert!(tokens.iter().any(|&token| token != tokens[0]));
    Ok(())
}
