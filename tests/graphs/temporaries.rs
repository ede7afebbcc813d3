//! Allocation inside a recording.

use std::collections::VecDeque;

use cuda_replay::{Buffer, Graph, Queue, Replayer, Result, View};
use test_support::raw::{self, Edges, Launch};

use crate::support::footprint::{Footprint, MIB};
use crate::support::{Gpu, LEN, SLOW_US, STALL_US, host, seeded, spy::Spy};

#[test]
#[ignore = "needs a GPU"]
fn a_slow_reader_keeps_its_data_when_its_temporary_is_reused() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let (mut slow, mut fast) = (stream.zeros(LEN)?, stream.zeros(LEN)?);
    for step in 0..10 {
        let addresses = replayer.run(&mut stream, |q| {
            let mut first = q.alloc(LEN)?;
            q.fill(&mut first, step)?;
            gpu.mix_after(SLOW_US, q, &first, &mut slow, 0)?;
            let address = first.address();
            drop(first);

            let mut second = q.alloc(LEN)?;
            gpu.mix(q, View::empty(), &mut second, 9)?;
            gpu.mix(q, &second, &mut fast, 0)?;
            Ok([address, second.address()])
        })?;
        assert_eq!(
            addresses[0], addresses[1],
            "the test needs the memory to be reused"
        );
        assert_eq!(stream.read(&slow)?, host::mixed(&[step], LEN, 0));
        assert_eq!(
            stream.read(&fast)?,
            host::mixed(&host::mixed(&[], LEN, 9), LEN, 0)
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn control_a_parallel_branch_overwrites_what_a_slow_reader_needs() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let (shared, seen) = (seeded(&mut stream, 0)?, stream.zeros::<u32>(LEN)?);
    let mix = || Launch::new(&gpu.kernels.mix, 1, 128);
    let reader = mix()
        .view(shared.address(), LEN)
        .view(seen.address(), LEN)
        .value(0u32)
        .value(STALL_US);
    let writer = mix()
        .view(0, 0)
        .view(shared.address(), LEN)
        .value(9u32)
        .value(0u32);

    // SAFETY: the arguments are `mix`'s, and the buffers outlive the launch.
    unsafe {
        raw::graph(&gpu.device, Edges::Ordinary, [vec![reader, writer]])?.launch(&mut stream)
    }?;
    assert_eq!(
        stream.read(&seen)?,
        host::mixed(&host::mixed(&[], LEN, 9), LEN, 0)
    );
    Ok(())
}

/// Stirs `x` through a temporary, slowly.
fn through_scratch(gpu: &Gpu, q: &mut Queue, x: &mut Buffer<u32>) -> Result<()> {
    let mut scratch = q.alloc(LEN)?;
    gpu.mix(q, &*x, &mut scratch, 0)?;
    gpu.stir_after(SLOW_US, q, &scratch, x, 0)
}

#[test]
#[ignore = "needs a GPU"]
fn eager_allocations_between_replays_disturb_nothing_and_are_not_disturbed() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut other, mut replayer) = (gpu.stream()?, gpu.stream()?, Replayer::new());
    let mut x = seeded(&mut stream, 0)?;
    let mut graph = Graph::freeze(&mut stream, &mut x, |q, x| through_scratch(&gpu, q, x))?;

    let mut kept = Vec::new();
    for round in 0..12 {
        graph.launch(&mut stream, &mut x)?;
        replayer.run(&mut stream, |q| through_scratch(&gpu, q, &mut x))?;
        for mut buffer in [
            stream.queue().alloc(LEN)?,
            stream.alloc(LEN)?,
            other.queue().alloc(LEN)?,
        ] {
            let seed = kept.len() as u32;
            [&mut stream, &mut other][round % 2].write(&mut buffer, &host::seeded(seed))?;
            kept.push(buffer);
        }
    }

    let mut expected = host::seeded(0);
    (0..24).for_each(|_| host::stir(&host::mixed(&expected, LEN, 0), &mut expected, 0));
    assert_eq!(stream.read(&x)?, expected);
    for (seed, buffer) in (0..).zip(&kept) {
        assert_eq!(stream.read(buffer)?, host::seeded(seed));
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_allocation_that_outlives_its_step_owns_its_memory() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let x = seeded(&mut stream, 0)?;
    let step = |salt| {
        replayer.run(&mut stream, |q| {
            let mut output = q.zeros(LEN)?;
            gpu.stir(q, &x, &mut output, salt)?;
            Ok(output)
        })
    };
    let outputs: Vec<_> = (0..10).map(step).collect::<Result<_>>()?;
    drop((replayer, stream));

    let mut stream = gpu.stream()?;
    for (salt, output) in (0..).zip(&outputs) {
        assert_eq!(
            stream.read(output)?,
            host::mixed(&host::seeded(0), LEN, salt)
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn zeros_are_zero_again_in_each_replay() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let mut y = seeded(&mut stream, 0)?;
    let mut graph = Graph::freeze(&mut stream, &mut y, |q, y| {
        let mut sum = q.zeros(LEN)?;
        gpu.advance(q, &mut sum, 3)?;
        q.copy(y, &sum)
    })?;
    for _ in 0..3 {
        graph.launch(&mut stream, &mut y)?;
        assert_eq!(stream.read(&y)?, host::mixed(&[], LEN, 3));
    }
    Ok(())
}

/// Allocates and writes each size in turn, keeping the latest `window`. Returns the most bytes live.
fn churn(q: &mut Queue, sizes: &[usize], window: usize) -> Result<usize> {
    let (mut live, mut most) = (VecDeque::<Buffer<u8>>::new(), 0);
    for &size in sizes {
        let mut next = q.alloc(size)?;
        q.fill(next.slice_mut(..16), 1)?;
        live.push_back(next);
        most = most.max(live.iter().map(Buffer::len).sum());
        live.drain(..live.len().saturating_sub(window));
    }
    Ok(most)
}

#[test]
#[ignore = "needs a GPU"]
fn a_warm_step_asks_the_driver_for_no_memory() -> Result<()> {
    let (spy, gpu) = Spy::on_gpu()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let sizes: Vec<_> = (1..200)
        .map(|index| 16 + index * 7919 % 3000 * 1000)
        .collect();
    let mut calls_in = |steps| -> Result<_> {
        let before = spy.memory_calls();
        for _ in 0..steps {
            replayer.run(&mut stream, |q| churn(q, &sizes, 3))?;
        }
        Ok(spy.memory_calls() - before)
    };
    assert_ne!(calls_in(4)?, 0, "the spy sees allocations");
    assert_eq!(calls_in(20)?, 0);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn scratch_memory_is_within_half_again_of_the_most_that_is_live() -> Result<()> {
    let gpu = Gpu::take()?;
    let layer = [64, 192, 64, 64, 344, 172, 64];
    let patterns = [
        ("layers", layer.repeat(12), 2),
        (
            "layers, then logits",
            [layer.repeat(4), vec![1000]].concat(),
            1,
        ),
        ("growing", (1..=40).map(|index| 10 * index).collect(), 1),
        (
            "shrinking",
            (1..=40).rev().map(|index| 10 * index).collect(),
            2,
        ),
        (
            "scattered",
            (1..200).map(|index| 1 + index * 7919 % 101).collect(),
            8,
        ),
    ];
    let mut excesses = Vec::new();
    for (name, sizes, window) in patterns {
        let sizes: Vec<usize> = sizes.iter().map(|size| size * MIB).collect();
        let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
        let before = Footprint::now(&gpu.device)?.device;
        let mut live = 0;
        for _ in 0..4 {
            live = replayer.run(&mut stream, |q| churn(q, &sizes, window))?;
        }
        let taken = Footprint::now(&gpu.device)?.device.saturating_sub(before);
        assert!(stream.scratch_bytes() >= live);
        excesses.push((name, taken.max(stream.scratch_bytes()) as f64 / live as f64));
    }
    println!("{excesses:.2?}");
    assert!(excesses.iter().all(|(_, ratio)| *ratio <= 1.5));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn trimming_returns_the_scratch_memory_above_the_last_live_temporary() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let mut kept = stream.queue().zeros::<u32>(1)?;
    for round in 1..=4 {
        replayer.run(&mut stream, |q| {
            let mut large = q.alloc::<u32>(16 << 20)?;
            q.fill(&mut large, round)?;
            q.copy(&mut kept, large.slice(large.len() - 1..))
        })?;
        assert!(stream.scratch_bytes() >= 64 << 20);
        stream.trim_scratch()?;
        assert!(stream.scratch_bytes() <= 2 << 20);
        assert_eq!(stream.read(&kept)?, [round]);
    }
    Ok(())
}
