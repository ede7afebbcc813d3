//! The driver layer: devices, pools, host memory, events, launch features and the raw WHILE node.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use cuda_replay::driver::RawGraph;
use cuda_replay::{
    Buffer, Device, Error, LaunchConfig, Mapped, MemoryPool, Pinned, Queue, Replayer, Result, View,
    bytemuck::Pod,
};
use test_support::kernels::graphs_features::Kernels;
use test_support::raw::Launch;

use crate::support::footprint::MIB;
use crate::support::{Gpu, LEN, STALL_US, assert_fails, host, seeded};

#[test]
#[ignore = "needs a GPU"]
fn a_device_describes_itself() -> Result<()> {
    let gpu = Gpu::take()?;
    let properties = gpu.device.properties();
    assert!(!properties.name.is_empty() && !properties.name.contains('\0'));
    assert!(properties.multiprocessors > 0 && properties.l2_bytes > 0);
    assert!(properties.max_shared_memory > 48 << 10 && properties.driver_version >= 12_000);
    assert_eq!(properties.clusters, properties.compute_capability >= (9, 0));
    assert!((1..properties.total_memory).contains(&gpu.device.free_memory()?));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_ordinal_past_the_last_device_is_refused() -> Result<()> {
    let _gpu = Gpu::take()?;
    assert!(Device::new(Device::count()?).is_err());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_pool_keeps_freed_memory_until_it_is_trimmed() -> Result<()> {
    let gpu = Gpu::take()?;
    let (pool, mut stream) = (MemoryPool::new(&gpu.device)?, gpu.stream()?);
    drop(pool.alloc::<u8>(&mut stream, 100 * MIB)?);
    stream.synchronize()?;
    assert!(pool.reserved()? >= 100 * MIB);
    pool.trim(0)?;
    assert_eq!(pool.reserved()?, 0);

    let mut x = pool.alloc(&mut stream, LEN)?;
    drop(pool);
    gpu.mix(&mut stream.queue(), View::empty(), &mut x, 1)?;
    assert_eq!(stream.read(&x)?, host::mixed(&[], LEN, 1));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn pinned_memory_waits_for_the_copies_that_use_it() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let (mut input, mut output) = (
        Pinned::zeroed(&gpu.device, LEN)?,
        Pinned::zeroed(&gpu.device, LEN)?,
    );
    let mut x = stream.zeros(LEN)?;
    for seed in 0..4 {
        input.as_mut_slice()?.copy_from_slice(&host::seeded(seed));
        replayer.run(&mut stream, |q| {
            gpu.stall(q, &mut x)?;
            q.copy(&mut x, &input)?;
            gpu.advance(q, &mut x, 1)?;
            q.copy(&mut output, &x)?;
            assert_fails!(output.as_slice(), Error::Pending { .. });
            assert_fails!(input.as_mut_slice(), Error::Pending { .. });
            Ok(())
        })?;
        if seed % 2 == 0 {
            input.as_mut_slice()?.fill(0);
        }
        assert_eq!(output.as_slice()?, host::advanced(seed, [1]));
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn mapped_memory_is_shared_with_the_host() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let mut mailbox = Mapped::<u32>::zeroed(&gpu.device, 2)?;
    let words = mailbox.host();
    for question in 0..4 {
        words[0].store(question, Release);
        replayer.run(&mut stream, |q| {
            let (question, answer) = mailbox.view_mut().split_at(1);
            gpu.mix(q, question.as_view(), answer, 0)
        })?;
        stream.synchronize()?;
        assert_eq!(host::mixed(&[question], 1, 0), [words[1].load(Acquire)]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_fill_of_any_element_size_stays_inside_its_view() -> Result<()> {
    fn check<T: Pod + PartialEq + std::fmt::Debug>(gpu: &Gpu, values: [T; 2]) -> Result<()> {
        let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
        for (value, end) in values.repeat(3).into_iter().zip(4..) {
            let (mut x, mut expected) = (stream.zeros::<T>(11)?, [T::zeroed(); 11]);
            replayer.run(&mut stream, |q| q.fill(x.slice_mut(1..end), value))?;
            expected[1..end].fill(value);
            assert_eq!(stream.read(&x)?, expected);
        }
        Ok(())
    }
    let gpu = Gpu::take()?;
    check(&gpu, [1u8, 2])?;
    check(&gpu, [0x0102u16, 0x0303])?;
    check(&gpu, [1.5f32, -0.0])?;
    check(&gpu, [0x0102_0304_0506_0708i64, -1])?;
    check(&gpu, [[1u8, 2, 3], [4; 3]])?;
    check(&gpu, [[1u8, 2, 3, 4], [5, 6, 5, 6]])?;
    check(&gpu, [[1.0f32, 2.0, 3.0], [0.0; 3]])
}

#[test]
#[ignore = "needs a GPU"]
fn events_order_streams_and_measure_the_work_between_them() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut other) = (gpu.stream()?, gpu.stream()?);
    let mut x = seeded(&mut stream, 0)?;
    let start = stream.timing_mark()?;
    gpu.stall(&mut stream.queue(), &mut x)?;
    let end = stream.timing_mark()?;
    other.wait(&end)?;
    other.mark()?.synchronize()?;

    assert!(end.is_done()? && stream.is_idle()?);
    // The kernel watches the device's clock, so it cannot be quicker.
    assert!(end.elapsed_since(&start)? > Duration::from_micros((STALL_US / 2).into()));
    Ok(())
}

/// Runs `launch` on `0..len`, between two other kernels, eagerly and as a graph, and asserts that
/// it leaves `expected`.
fn assert_leaves(
    gpu: &Gpu,
    expected: &[u32],
    launch: impl Fn(&mut Queue, &mut Buffer<u32>) -> Result<()>,
) -> Result<()> {
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    // SAFETY: the kernel touches no memory.
    let neighbour = |q: &mut Queue, x: &mut Buffer<u32>| unsafe {
        gpu.kernels.stall(q, LaunchConfig::new(1, 1), x, 20)
    };
    // New buffers each time, so that the graph is patched too.
    let mut buffers = Vec::new();
    for _ in 0..4 {
        let mut x = stream.upload(&Vec::from_iter(0..expected.len() as u32))?;
        replayer.run(&mut stream, |q| {
            neighbour(q, &mut x)?;
            launch(q, &mut x)?;
            neighbour(q, &mut x)
        })?;
        assert_eq!(stream.read(&x)?, expected);
        buffers.push(x);
    }
    let stats = replayer.stats();
    assert_eq!(stats.builds + stats.patches, 3, "{stats:?}");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn blocks_of_a_cluster_share_memory() -> Result<()> {
    let gpu = Gpu::take()?;
    let k = Kernels::load(&gpu.device)?;
    k.ask_neighbour.allow_large_clusters()?;
    for size in [2, 8, 16] {
        let config = LaunchConfig::new(32, 1).cluster(size);
        assert_ne!(k.ask_neighbour.active_clusters(config)?, 0);
        let expected: Vec<_> = (0..32)
            .map(|block| block / size * size + (block + 1) % size)
            .collect();
        // SAFETY: there is an element for each block.
        assert_leaves(&gpu, &expected, |q, x| unsafe {
            k.ask_neighbour(q, config, x)
        })?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_cooperative_grid_of_full_occupancy_synchronises() -> Result<()> {
    let gpu = Gpu::take()?;
    let k = Kernels::load(&gpu.device)?;
    let blocks = k.reverse_across_grid.blocks_per_multiprocessor(256, 0)?
        * gpu.device.properties().multiprocessors;
    assert_ne!(blocks, 0);
    let (config, expected) = (
        LaunchConfig::new(blocks, 256).cooperative(),
        Vec::from_iter((0..blocks * 256).rev()),
    );
    // SAFETY: there is an element for each thread.
    assert_leaves(&gpu, &expected, |q, x| unsafe {
        k.reverse_across_grid(q, config, x)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_block_can_have_all_the_shared_memory() -> Result<()> {
    let gpu = Gpu::take()?;
    let k = Kernels::load(&gpu.device)?;
    let bytes = gpu.device.properties().max_shared_memory as u32;
    k.reverse_in_shared.allow_shared_memory(bytes)?;
    assert_eq!(
        k.reverse_in_shared.blocks_per_multiprocessor(256, bytes)?,
        1
    );
    let (config, expected) = (
        LaunchConfig::new(1, 256).shared_memory(bytes),
        Vec::from_iter((0..bytes / 4).rev()),
    );
    // SAFETY: the shared memory is as large as the buffer.
    assert_leaves(&gpu, &expected, |q, x| unsafe {
        k.reverse_in_shared(q, config, x)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_raw_while_node_starts_true_at_every_launch() -> Result<()> {
    let gpu = Gpu::take()?;
    let (k, mut stream) = (Kernels::load(&gpu.device)?, gpu.stream()?);
    let (mut trips, mut target) = (stream.zeros::<u32>(1)?, stream.zeros::<u32>(1)?);
    let mut graph = RawGraph::new(&gpu.device)?;
    // SAFETY: the arguments are the kernel's, and the buffers outlive the launches.
    unsafe {
        graph.add_while(&[], |body, condition| {
            Launch::new(&k.count_raw_trip, 1, 1)
                .value(condition)
                .value(trips.address())
                .value(target.address())
                .on(body)
        })
    }?;
    let instance = graph.instantiate()?;
    for count in [1, 128, 1] {
        stream.write(&mut trips, &[0])?;
        stream.write(&mut target, &[count])?;
        // SAFETY: as above.
        unsafe { instance.launch(&mut stream) }?;
        assert_eq!(stream.read(&trips)?, [count]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_raw_while_node_refuses_an_empty_body_and_passes_on_an_error() -> Result<()> {
    let gpu = Gpu::take()?;
    // SAFETY: neither body launches anything.
    unsafe {
        assert_fails!(
            RawGraph::new(&gpu.device)?.add_while(&[], |_, _| Ok(())),
            Error::ControlFlow { .. }
        );
        assert_fails!(
            RawGraph::new(&gpu.device)?.add_while(&[], |_, _| Err(Error::other(std::fmt::Error))),
            Error::Other(_)
        );
    }
    // This fails while any capture is open.
    gpu.device.synchronize()
}
