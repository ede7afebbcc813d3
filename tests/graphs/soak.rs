//! Long runs hold memory flat.

use cuda_replay::{Buffer, Graph, Replayer, Result};

use crate::support::footprint::Footprint;
use crate::support::{Gpu, host, on_threads, scaled, seeded};

#[test]
#[ignore = "needs a GPU"]
fn a_million_replays_hold_memory_flat() -> Result<()> {
    let (gpu, steps) = (Gpu::take()?, scaled(1_000_000) as u32);
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let (mut x, mut expected) = (stream.zeros(1)?, [0]);
    // The salt changes at every eighth step, so that there are both hits and patches.
    let mut run = |steps: std::ops::Range<u32>| {
        steps.map(|step| step / 8).try_for_each(|salt| {
            host::stir(&host::mixed(&expected, 1, salt), &mut expected, 0);
            replayer.run(&mut stream, |q| {
                let mut scratch = q.alloc(1)?;
                gpu.mix(q, &x, &mut scratch, salt)?;
                gpu.stir(q, &scratch, &mut x, 0)
            })
        })
    };
    run(0..steps / 20)?;
    let warm = Footprint::now(&gpu.device)?;
    run(steps / 20..steps)?;
    warm.assert_flat(&gpu.device)?;

    assert_eq!(stream.read(&x)?, expected);
    assert_eq!(replayer.stats().fallbacks.new, 1);
    Ok(())
}

/// One request's life: a stream, a cache, a graph and state that all come and go.
fn serve(gpu: &Gpu, weights: &Buffer<u32>, seed: u32) -> Result<()> {
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let (mut x, mut expected) = (seeded(&mut stream, seed)?, host::seeded(seed));
    let mut graph = Graph::freeze(&mut stream, &mut x, |q, x| gpu.stir_early(q, weights, x, 0))?;
    let host_weights = host::seeded(0);
    for step in 0..50 {
        replayer.run(&mut stream, |q| {
            let mut token = q.alloc(1)?;
            q.write(&mut token, &[step])?;
            gpu.stir(q, &token, &mut x, 0)?;
            gpu.stir_early(q, weights, &mut x, step)
        })?;
        graph.launch(&mut stream, &mut x)?;
        host::stir(&[step], &mut expected, 0);
        host::stir(&host_weights, &mut expected, step);
        host::stir(&host_weights, &mut expected, 0);
    }
    assert_eq!(stream.read(&x)?, expected);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn eight_threads_that_share_weights_hold_memory_flat() -> Result<()> {
    let gpu = Gpu::take()?;
    let weights = seeded(&mut gpu.stream()?, 0)?;
    let serve_on_threads = |requests| {
        on_threads(8, |thread| {
            (0..requests)
                .try_for_each(|request| serve(&gpu, &weights, (8 * request + thread) as u32))
        })
    };
    serve_on_threads(scaled(10))?;
    let warm = Footprint::now(&gpu.device)?;
    serve_on_threads(scaled(40))?;
    warm.assert_flat(&gpu.device)
}
