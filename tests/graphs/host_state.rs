//! Whatever the host decides in a step, the Replayer follows.

use std::mem;

use cuda_replay::{Buffer, Queue, Replayer, Result, Stream, View};

use crate::support::{Gpu, LEN, host, seeded};

fn contents(stream: &mut Stream, buffer: &Buffer<u32>) -> Result<Vec<u32>> {
    stream.read(buffer)
}

#[test]
#[ignore = "needs a GPU"]
fn a_position_passed_by_value_advances() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let (mut x, mut position) = (seeded(&mut stream, 0)?, 0);
    for _ in 0..200 {
        replayer.run(&mut stream, |q| {
            gpu.advance(q, &mut x, position)?;
            position += 1;
            Ok(())
        })?;
    }
    assert_eq!(position, 200, "the closure runs once a step");
    assert_eq!(stream.read(&x)?, host::advanced(0, 0..200));
    assert_eq!(replayer.stats().fallbacks.new, 1);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_and_a_grid_chosen_by_length_follow_it_across_a_threshold() -> Result<()> {
    let gpu = Gpu::take()?;
    let replayer = gpu.compare(
        120,
        |stream| stream.zeros(2048),
        |q, cache, step| {
            // Up through the threshold and down again.
            let len = 2048 - 32 * step.abs_diff(60) as usize;
            let (seen, rest) = cache.view_mut().split_at(len - 64);
            let newest = rest.slice(..64);
            match len {
                ..1024 => gpu.stir(q, seen.as_view(), newest, step)?,
                _ => gpu.stir_plain(q, seen.as_view(), newest, step)?,
            }
            gpu.advance(q, cache.slice_mut(..len), 1)
        },
        contents,
    )?;
    assert_eq!(replayer.stats().fallbacks.new, 2, "one shape on each side");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn state_that_is_reset_with_new_buffers_is_followed() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let mut retired = Vec::new();
    for seed in 0..12 {
        let mut state = seeded(&mut stream, seed)?;
        for salt in [7, 7, 7] {
            replayer.run(&mut stream, |q| gpu.advance(q, &mut state, salt))?;
        }
        // Keeping every other buffer gives both new addresses and reused ones.
        assert_eq!(stream.read(&state)?, host::advanced(seed, [7; 3]));
        retired.extend((seed % 2 == 0).then_some((seed, state)));
    }
    for (seed, state) in retired {
        assert_eq!(stream.read(&state)?, host::advanced(seed, [7; 3]));
    }
    assert_eq!(replayer.stats().fallbacks.new, 1);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_sequence_rolls_back_to_a_snapshot_taken_in_an_earlier_step() -> Result<()> {
    let gpu = Gpu::take()?;
    let replayer = gpu.compare(
        60,
        |stream| Ok((seeded(stream, 0)?, None)),
        |q, (state, snapshot), step| {
            if step % 5 == 1 {
                let mut saved = q.alloc(LEN)?;
                q.copy(&mut saved, &*state)?;
                *snapshot = Some(saved);
            } else if step % 5 == 4 {
                *state = snapshot.take().expect("saved three steps ago");
            }
            let mut scratch = q.alloc(LEN)?;
            gpu.mix(q, &*state, &mut scratch, step)?;
            gpu.stir(q, &scratch, state, 0)
        },
        |stream, (state, _)| stream.read(state),
    )?;
    assert!(
        replayer.stats().fallbacks.new <= 3,
        "{:?}",
        replayer.stats()
    );
    Ok(())
}

/// Recurrent state that each step writes to the spare buffer and then swaps in.
struct PingPong {
    state: Buffer<u32>,
    spare: Buffer<u32>,
}

impl PingPong {
    fn new(stream: &mut Stream, seed: u32) -> Result<Self> {
        Ok(Self {
            state: seeded(stream, seed)?,
            spare: stream.zeros(LEN)?,
        })
    }

    fn step(&mut self, gpu: &Gpu, q: &mut Queue, salt: u32) -> Result<()> {
        gpu.mix(q, &self.state, &mut self.spare, salt)?;
        mem::swap(&mut self.state, &mut self.spare);
        Ok(())
    }
}

#[test]
#[ignore = "needs a GPU"]
fn swapping_layers_between_host_reads_are_replayed_in_runs() -> Result<()> {
    const STEPS: u32 = 30;
    let gpu = Gpu::take()?;
    let replayer = gpu.compare(
        STEPS,
        |stream| {
            let layers: Result<Vec<_>> = (1..=8).map(|seed| PingPong::new(stream, seed)).collect();
            Ok((seeded(stream, 0)?, layers?))
        },
        |q, (hidden, layers), _| {
            for (index, layer) in layers.iter_mut().enumerate() {
                let salt = if index % 4 == 3 {
                    q.read(hidden.slice(..1))?[0]
                } else {
                    0
                };
                layer.step(&gpu, q, salt)?;
                gpu.stir(q, &layer.state, &mut *hidden, 0)?;
            }
            Ok(())
        },
        |stream, (hidden, layers)| {
            let buffers = layers.iter().map(|layer| &layer.state).chain([hidden]);
            buffers
                .map(|buffer| stream.read(buffer))
                .collect::<Result<Vec<_>>>()
        },
    )?;

    // Two reads cut a step in three, and only the first step's segments ran eagerly.
    let stats = replayer.stats();
    assert_eq!(replayer.explain().segments().len(), 3);
    assert!(stats.fallbacks.new <= 3, "{stats:?}");
    assert_eq!(
        stats.fallbacks.new + stats.builds + stats.hits + stats.patches,
        3 * u64::from(STEPS)
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_handle_holds_the_result_after_any_number_of_swaps() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let (mut layer, mut expected) = (PingPong::new(&mut stream, 0)?, host::seeded(0));
    for swaps in [1, 2, 3, 3, 1, 4].repeat(5) {
        replayer.run(&mut stream, |q| {
            (0..swaps).try_for_each(|salt| layer.step(&gpu, q, salt))
        })?;
        expected = (0..swaps).fold(expected, |state, salt| host::mixed(&state, LEN, salt));
        assert_eq!(stream.read(&layer.state)?, expected, "{swaps} swaps");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn views_that_start_to_overlap_gain_an_edge() -> Result<()> {
    let gpu = Gpu::take()?;
    gpu.compare(
        24,
        |stream| seeded(stream, 0),
        |q, x, step| {
            // The same two kernels are independent for four steps, and then share one element.
            let start = 128 - (step as usize / 4) % 2;
            gpu.mix_after(100, q, View::empty(), x.slice_mut(..128), step)?;
            gpu.advance(q, x.slice_mut(start..start + 128), step)
        },
        contents,
    )?;
    Ok(())
}
