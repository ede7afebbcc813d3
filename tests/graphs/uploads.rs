//! A copy from the host has landed before the next launch, and owns its bytes.

use std::ptr;

use cuda_replay::driver::Capture;
use cuda_replay::{Graph, Pinned, Replayer, Result};
use test_support::raw::Launch;

use crate::support::{Gpu, LEN, STALL_US, host, scaled, seeded};

const LOGITS: usize = 5 * 248_320;
const ROUNDS: usize = 500;

/// How many entries of a log are not the floats 1, 2, 3 and so on.
fn stale_entries(log: &[u32]) -> usize {
    assert_eq!(log[0] as usize, log.len() - 1, "every launch logs once");
    (1..log.len())
        .filter(|&round| f32::from_bits(log[round]) != round as f32)
        .count()
}

#[test]
#[ignore = "needs a GPU"]
fn a_replay_straight_after_a_large_upload_sees_it() -> Result<()> {
    let (gpu, rounds) = (Gpu::take()?, scaled(ROUNDS));
    let mut stream = gpu.stream()?;
    let mut logits = stream.zeros::<f32>(LOGITS)?;
    let mut log = stream.zeros::<u32>(1 + rounds)?;
    let mut graph = Graph::freeze(&mut stream, &mut log, |q, log| {
        gpu.log_last(q, logits.view().cast()?, log)
    })?;

    let mut fresh = vec![0.0; LOGITS];
    for round in 1..=rounds {
        fresh[LOGITS - 1] = round as f32;
        stream.write(&mut logits, &fresh)?;
        graph.launch(&mut stream, &mut log)?;
    }
    assert_eq!(stale_entries(&stream.read(&log)?), 0);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn control_a_synchronous_copy_returns_before_its_data_lands() -> Result<()> {
    let gpu = Gpu::take()?;
    let (driver, mut stream) = (gpu.device.bind()?, gpu.stream()?);
    let (logits, log) = (
        stream.zeros::<f32>(LOGITS)?,
        stream.zeros::<u32>(1 + ROUNDS)?,
    );
    let log_last = Launch::new(&gpu.kernels.log_last, 1, 1)
        .view(logits.address(), logits.len())
        .view(log.address(), log.len());

    let mut fresh = vec![0.0f32; LOGITS];
    for round in 1..=ROUNDS {
        gpu.device.synchronize()?;
        fresh[LOGITS - 1] = round as f32;
        // SAFETY: the sizes are the buffers', which outlive the work.
        unsafe {
            driver.cuMemcpyHtoD_v2(
                logits.address(),
                fresh.as_ptr().cast(),
                size_of_val(&fresh[..]),
            )?;
            log_last.on(stream.raw())?;
        }
    }
    gpu.device.synchronize()?;
    assert_ne!(stale_entries(&stream.read(&log)?), 0);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn refilling_the_host_buffer_behind_a_slow_kernel_keeps_each_upload() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let (mut x, mut log) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(3)?);
    let mut graph = Graph::freeze(&mut stream, &mut log, |q, log| gpu.log_last(q, &x, log))?;

    gpu.stall(&mut stream.queue(), &mut x)?;
    let mut refilled = vec![0; LEN];
    for value in [0xA, 0xB] {
        refilled.fill(value);
        stream.write(&mut x, &refilled)?;
        graph.launch(&mut stream, &mut log)?;
    }
    assert_eq!(stream.read(&log)?, [2, 0xA, 0xB]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn each_queued_replay_keeps_its_own_upload() -> Result<()> {
    const STEPS: u32 = 100;
    let gpu = Gpu::take()?;
    // Small uploads and large ones may travel differently.
    for len in [1, LEN, 100_000] {
        let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
        let (mut x, mut log) = (
            stream.zeros::<u32>(len)?,
            stream.zeros::<u32>(1 + STEPS as usize)?,
        );
        let mut refilled = vec![0; len];
        for step in 1..=STEPS {
            if step == 10 {
                gpu.stall(&mut stream.queue(), &mut x)?;
            }
            refilled.fill(step);
            replayer.run(&mut stream, |q| {
                q.write(&mut x, &refilled)?;
                gpu.log_last(q, &x, &mut log)
            })?;
        }
        assert_eq!(
            stream.read(log.slice(1..))?,
            Vec::from_iter(1..=STEPS),
            "{len} elements"
        );
        assert_eq!(replayer.stats().fallbacks.new, 1, "{len} elements");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn control_an_asynchronous_copy_reads_the_refilled_buffer() -> Result<()> {
    let gpu = Gpu::take()?;
    let (driver, mut stream) = (gpu.device.bind()?, gpu.stream()?);
    let (x, log) = (stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(3)?);
    let mut pinned = Pinned::<u32>::zeroed(&gpu.device, LEN)?;
    let refilled = pinned.as_mut_slice()?;
    let stall = Launch::new(&gpu.kernels.stall, 1, 1)
        .view(0, 0)
        .value(STALL_US);
    let log_last = Launch::new(&gpu.kernels.log_last, 1, 1)
        .view(x.address(), LEN)
        .view(log.address(), 3);

    // SAFETY: the sizes are the buffers', which outlive the work.
    unsafe {
        stall.on(stream.raw())?;
        for value in [0xA, 0xB] {
            refilled.fill(value);
            driver.cuMemcpyHtoDAsync_v2(
                x.address(),
                refilled.as_ptr().cast(),
                4 * LEN,
                stream.raw(),
            )?;
            log_last.on(stream.raw())?;
        }
    }
    assert_eq!(stream.read(&log)?, [2, 0xB, 0xB]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_frozen_upload_outlives_the_vec_that_it_came_from() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let mut x = seeded(&mut stream, 0)?;
    let mut graph = Graph::freeze(&mut stream, &mut x, |q, x| {
        let mut local = host::seeded(1);
        q.write(&mut *x, &local)?;
        // The stores must not be optimised away with the Vec.
        // SAFETY: each pointer is to a live element.
        local
            .iter_mut()
            .for_each(|word| unsafe { ptr::write_volatile(word, 0) });
        gpu.advance(q, x, 7)
    })?;

    for round in 0..5 {
        stream.write(&mut x, &host::seeded(2 + round))?;
        graph.launch(&mut stream, &mut x)?;
        assert_eq!(stream.read(&x)?, host::advanced(1, [7]));
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_replayed_step_uploads_from_local_vecs() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let (mut y, mut expected) = (seeded(&mut stream, 0)?, host::seeded(0));
    for step in 0..10 {
        replayer.run(&mut stream, |q| {
            let mut x = q.alloc(LEN)?;
            for seed in [step, step + 100] {
                q.write(&mut x, &host::seeded(seed))?;
                gpu.stir(q, &x, &mut y, 0)?;
                host::stir(&host::seeded(seed), &mut expected, 0);
            }
            Ok(())
        })?;
    }
    assert_eq!(stream.read(&y)?, expected);
    assert_eq!(replayer.stats().fallbacks.new, 1);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn control_a_captured_copy_reads_the_host_again_at_each_launch() -> Result<()> {
    let gpu = Gpu::take()?;
    let (driver, mut stream) = (gpu.device.bind()?, gpu.stream()?);
    let x = stream.zeros::<u32>(1)?;
    let mut pinned = Pinned::<u32>::zeroed(&gpu.device, 1)?;
    let source = pinned.as_mut_slice()?;

    source[0] = 0xA;
    // SAFETY: the copy is of one element, between buffers that outlive the launch.
    unsafe {
        let capture = Capture::begin(&gpu.device, stream.raw())?;
        driver.cuMemcpyHtoDAsync_v2(x.address(), source.as_ptr().cast(), 4, stream.raw())?;
        let graph = capture.end()?.instantiate()?;
        source[0] = 0xB;
        graph.launch(&mut stream)?;
    }
    assert_eq!(stream.read(&x)?, [0xB]);
    Ok(())
}
