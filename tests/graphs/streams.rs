//! A buffer that changes streams is ordered with no event from the user.

use std::thread;

use cuda_replay::sys::Driver;
use cuda_replay::{Buffer, Device, Error, Graph, Queue, Replayer, Result, Stream, View};
use test_support::kernels::graphs::Kernels;
use test_support::raw::Launch;

use crate::support::{Gpu, LEN, SLOW_US, STALL_US, assert_fails, covering, host, seeded};

/// Calls `test` with an eager stream, and with a warm Replayer's, to run one step on.
fn eagerly_and_replayed(
    gpu: &Gpu,
    test: impl Fn(
        &mut dyn FnMut(&mut dyn FnMut(&mut Queue) -> Result<()>) -> Result<()>,
        &mut Stream,
    ) -> Result<()>,
) -> Result<()> {
    let (mut first, mut second, mut replayer) = (gpu.stream()?, gpu.stream()?, Replayer::new());
    test(&mut |step| step(&mut first.queue()), &mut second)?;
    (0..4).try_for_each(|_| test(&mut |step| replayer.run(&mut first, step), &mut second))
}

#[test]
#[ignore = "needs a GPU"]
fn a_read_on_another_stream_follows_the_write() -> Result<()> {
    let gpu = Gpu::take()?;
    eagerly_and_replayed(&gpu, |on_first, second| {
        let (mut x, mut y) = (seeded(second, 0)?, second.zeros(LEN)?);
        on_first(&mut |q| {
            gpu.stall(q, &mut x)?;
            gpu.advance(q, &mut x, 1)
        })?;
        gpu.mix(&mut second.queue(), &x, &mut y, 0)?;
        assert_eq!(
            second.read(&y)?,
            host::mixed(&host::advanced(0, [1]), LEN, 0)
        );
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_write_on_another_stream_follows_the_read() -> Result<()> {
    let gpu = Gpu::take()?;
    eagerly_and_replayed(&gpu, |on_first, second| {
        let (mut x, mut y) = (seeded(second, 0)?, second.zeros(LEN)?);
        on_first(&mut |q| gpu.mix_after(STALL_US, q, &x, &mut y, 0))?;
        second.write(&mut x, &host::seeded(1))?;
        assert_eq!(second.read(&y)?, host::mixed(&host::seeded(0), LEN, 0));
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_write_follows_the_reads_of_every_stream() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut writer = gpu.stream()?;
    let mut x = seeded(&mut writer, 0)?;
    let mut readers = Vec::new();
    for delay_us in [0, STALL_US, 0] {
        let mut stream = gpu.stream()?;
        let mut y = stream.zeros(LEN)?;
        gpu.mix_after(delay_us, &mut stream.queue(), &x, &mut y, 0)?;
        readers.push((stream, y));
    }
    gpu.advance(&mut writer.queue(), &mut x, 1)?;
    for (mut stream, y) in readers {
        assert_eq!(stream.read(&y)?, host::mixed(&host::seeded(0), LEN, 0));
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn memory_that_another_stream_still_reads_is_not_reused() -> Result<()> {
    let gpu = Gpu::take()?;
    let allocators: [fn(&mut Stream) -> Result<_>; 2] =
        [|s| s.alloc::<u32>(LEN), |s| s.queue().alloc(LEN)];
    for alloc in allocators {
        eagerly_and_replayed(&gpu, |on_first, second| {
            let (mut x, mut y) = (alloc(second)?, second.zeros(LEN)?);
            second.write(&mut x, &host::seeded(0))?;
            on_first(&mut |q| gpu.mix_after(STALL_US, q, &x, &mut y, 0))?;
            drop(x);
            let mut successor = alloc(second)?;
            second.queue().fill(&mut successor, 0)?;
            assert_eq!(second.read(&y)?, host::mixed(&host::seeded(0), LEN, 0));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn control_a_second_stream_overtakes_the_write() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut first, mut second) = (gpu.stream()?, gpu.stream()?);
    let (x, y) = (seeded(&mut first, 0)?, second.zeros::<u32>(LEN)?);
    let mix = || Launch::new(&gpu.kernels.mix, 1, 128);
    gpu.device.synchronize()?;

    // SAFETY: the arguments are `mix`'s, and the buffers outlive the launches.
    unsafe {
        mix()
            .view(0, 0)
            .view(x.address(), LEN)
            .value(1u32)
            .value(STALL_US)
            .on(first.raw())?;
        mix()
            .view(x.address(), LEN)
            .view(y.address(), LEN)
            .value(0u32)
            .value(0u32)
            .on(second.raw())?;
    }
    gpu.device.synchronize()?;
    assert_eq!(
        second.read(&y)?,
        host::mixed(&host::seeded(0), LEN, 0),
        "it read the old data"
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn control_a_free_on_one_stream_gives_away_what_another_reads() -> Result<()> {
    let gpu = Gpu::take()?;
    let (driver, mut reader, owner) = (gpu.device.bind()?, gpu.stream()?, gpu.stream()?);
    let y = reader.zeros::<u32>(LEN)?;
    let (mut x, mut successor) = (0, 0);

    // SAFETY: the late read is of memory that stays mapped, as part of the successor.
    unsafe {
        driver.cuMemAllocAsync(&mut x, 4 * LEN, owner.raw())?;
        driver.cuMemsetD32Async(x, 0xA, LEN, owner.raw())?;
        gpu.device.synchronize()?;
        let read = Launch::new(&gpu.kernels.mix, 1, 128)
            .view(x, LEN)
            .view(y.address(), LEN);
        read.value(0u32).value(STALL_US).on(reader.raw())?;
        driver.cuMemFreeAsync(x, owner.raw())?;
        driver.cuMemAllocAsync(&mut successor, 4 * LEN, owner.raw())?;
        driver.cuMemsetD32Async(successor, 0xB, LEN, owner.raw())?;
        gpu.device.synchronize()?;
        driver.cuMemFreeAsync(successor, owner.raw())?;
    }
    assert_eq!(reader.read(&y)?, host::mixed(&[0xB], LEN, 0));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_frozen_graph_is_ordered_with_other_streams_at_every_launch() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut other) = (gpu.stream()?, gpu.stream()?);
    let (mut input, mut y) = (seeded(&mut stream, 0)?, stream.zeros(LEN)?);
    let mut graph = Graph::freeze(&mut stream, &mut y, |q, y| {
        gpu.mix_after(SLOW_US, q, &input, y, 0)
    })?;
    for round in 0..6 {
        gpu.stir_after(
            SLOW_US,
            &mut other.queue(),
            View::empty(),
            &mut input,
            round,
        )?;
        graph.launch(&mut stream, &mut y)?;
        graph.launch(&mut stream, &mut y)?;
        if round % 2 == 1 {
            gpu.advance(&mut other.queue(), &mut y, 7)?;
            let mut expected = host::mixed(&host::advanced(0, 0..=round), LEN, 0);
            host::stir(&[], &mut expected, 7);
            assert_eq!(other.read(&y)?, expected);
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn work_cannot_overtake_another_streams_open_recording() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut other, mut replayer) = (gpu.stream()?, gpu.stream()?, Replayer::new());
    let mut x = seeded(&mut stream, 0)?.named("hidden");
    for _ in 0..4 {
        replayer.run(&mut stream, |q| {
            gpu.advance(q, &mut x, 1)?;
            let message = assert_fails!(other.read(&x), Error::Pending { .. });
            assert!(message.contains("hidden"), "{message}");
            assert_fails!(
                gpu.advance(&mut other.queue(), &mut x, 2),
                Error::Pending { .. }
            );
            assert_fails!(
                Replayer::new().run(&mut other, |q| q.fill(&mut x, 0)),
                Error::Pending { .. }
            );
            Ok(())
        })?;
    }
    assert_eq!(other.read(&x)?, host::advanced(0, [1; 4]));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_write_cannot_overtake_a_read_in_an_open_recording() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut other, mut replayer) = (gpu.stream()?, gpu.stream()?, Replayer::new());
    let (mut x, mut y) = (seeded(&mut stream, 0)?, stream.zeros(LEN)?);
    replayer.run(&mut stream, |q| {
        gpu.mix(q, &x, &mut y, 0)?;
        assert_eq!(
            other.read(&x)?,
            host::seeded(0),
            "two reads do not conflict"
        );
        assert_fails!(other.write(&mut x, &host::seeded(1)), Error::Pending { .. });
        Ok(())
    })?;
    assert_eq!(stream.read(&y)?, host::mixed(&host::seeded(0), LEN, 0));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn each_stage_of_a_pipeline_has_its_own_stream_and_replayer() -> Result<()> {
    const STEPS: u32 = 50;
    let gpu = Gpu::take()?;
    let (mut first, mut second) = (gpu.stream()?, gpu.stream()?);
    let (mut front, mut back) = (Replayer::new(), Replayer::new());
    let (mut hidden, mut output) = (seeded(&mut first, 0)?, seeded(&mut second, 1)?);
    let (mut expected_hidden, mut expected_output) = (host::seeded(0), host::seeded(1));

    // Each stage is the slow one in turn, and the host never waits for either.
    for step in 0..STEPS {
        let delay = |stage| if step / 5 % 2 == stage { SLOW_US } else { 0 };
        front.run(&mut first, |q| {
            gpu.stir_after(delay(0), q, View::empty(), &mut hidden, step)
        })?;
        back.run(&mut second, |q| {
            let mut received = q.alloc(LEN)?;
            q.copy(&mut received, &hidden)?;
            gpu.stir_after(delay(1), q, &received, &mut output, step)
        })?;
        host::stir(&[], &mut expected_hidden, step);
        host::stir(&expected_hidden, &mut expected_output, step);
    }

    // A stage can move to another thread with its cache.
    let finish = move || Ok::<_, Error>((second.read(&output)?, back.stats().fallbacks.new));
    assert_eq!(thread::spawn(finish).join().unwrap()?, (expected_output, 1));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_pipeline_stage_waits_for_its_input_and_not_for_the_step_after() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut first, mut second, mut replayer) = (gpu.stream()?, gpu.stream()?, Replayer::new());
    let (mut ready, mut later) = (seeded(&mut first, 0)?, seeded(&mut first, 1)?);
    let mut y = second.zeros(LEN)?;
    gpu.mix(&mut second.queue(), &ready, &mut y, 0)?;

    replayer.run(&mut first, |q| {
        gpu.stir_after(SLOW_US, q, View::empty(), &mut ready, 1)
    })?;
    replayer.run(&mut first, |q| {
        (0..10).try_for_each(|_| gpu.stall(q, &mut later))
    })?;
    gpu.mix(&mut second.queue(), &ready, &mut y, 0)?;
    assert_eq!(
        second.read(&y)?,
        host::mixed(&host::advanced(0, [1]), LEN, 0)
    );
    assert!(!first.is_idle()?, "the second stage waited for the stall");
    Ok(())
}

/// The GPU opened through a second table of driver functions counts as another device.
#[test]
#[ignore = "needs a GPU"]
fn a_pipeline_across_devices_orders_its_peer_copies() -> Result<()> {
    let gpu = Gpu::take()?;
    // SAFETY: it is the installed driver.
    let again = unsafe { Driver::open(Driver::LIBRARY) }?;
    let peer = Device::with_driver(Box::leak(Box::new(again)), 0)?;
    let peer_kernels = Kernels::load(&peer)?;
    let (mut first, mut second) = (gpu.stream()?, Stream::new(&peer)?);
    let (mut early, mut late) = (Replayer::new(), Replayer::new());
    let (mut x, mut sum) = (seeded(&mut first, 0)?, seeded(&mut second, 1)?);
    let stir = |q: &mut Queue, from: View<u32>, to: &mut Buffer<u32>| {
        // SAFETY: the kernel stays inside its views.
        unsafe { peer_kernels.stir(q, covering(LEN), from, to, 0, SLOW_US) }
    };

    let mut expected = host::seeded(1);
    for step in 0..20 {
        early.run(&mut first, |q| {
            gpu.stir_after(SLOW_US, q, View::empty(), &mut x, step)
        })?;
        late.run(&mut second, |q| {
            let mut received = q.alloc(LEN)?;
            q.copy(&mut received, &x)?;
            stir(q, received.view(), &mut sum)
        })?;
        host::stir(&host::advanced(0, 0..=step), &mut expected, 0);
    }
    assert_eq!(second.read(&sum)?, expected);
    assert_eq!(late.stats().hits, 18);

    assert_fails!(
        stir(&mut second.queue(), x.view(), &mut sum),
        Error::Invalid { .. }
    );
    assert_fails!(
        stir(&mut first.queue(), View::empty(), &mut x),
        Error::Arguments { .. }
    );
    assert_fails!(late.run(&mut first, |_| Ok(())), Error::Invalid { .. });
    Ok(())
}
