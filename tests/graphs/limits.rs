//! A bounded cache, a full device, and a driver that fails.

use cuda_replay::{Buffer, Device, Graph, Limits, Queue, Replayer, Result, View, sys};

use crate::support::footprint::{Footprint, MIB};
use crate::support::{Gpu, host, scaled, seeded, spy::Spy};

const SHAPE_BITS: u32 = 14;

/// A step whose kernels spell `shape` in binary.
fn shaped(gpu: &Gpu, q: &mut Queue, x: &mut Buffer<u32>, shape: usize) -> Result<()> {
    (0..SHAPE_BITS).try_for_each(|bit| match shape >> bit & 1 {
        0 => gpu.advance(q, &mut *x, bit),
        _ => gpu.stir_plain(q, View::empty(), &mut *x, bit),
    })
}

#[test]
#[ignore = "needs a GPU"]
fn ten_thousand_shapes_take_bounded_memory_and_count_evictions() -> Result<()> {
    let (gpu, shapes) = (Gpu::take()?, scaled(10_000).max(100));
    let mut stream = gpu.stream()?;
    let mut replayer = Replayer::with_limits(Limits {
        max_graphs: 16,
        ..Limits::default()
    });
    let mut x = stream.upload(&host::seeded(0)[..1])?;
    let mut present = |shapes: std::ops::Range<usize>| {
        let mut twice = shapes.flat_map(|shape| [shape; 2]);
        twice.try_for_each(|shape| replayer.run(&mut stream, |q| shaped(&gpu, q, &mut x, shape)))
    };
    present(0..shapes / 5)?;
    let warm = Footprint::now(&gpu.device)?;
    present(shapes / 5..shapes)?;
    warm.assert_flat(&gpu.device)?;

    let stats = replayer.stats();
    assert!(stats.graphs <= 16 && stats.evictions > 0, "{stats:?}");
    assert_eq!(stats.builds - stats.evictions, stats.graphs);
    let mut expected = [host::seeded(0)[0]];
    (0..2 * shapes)
        .flat_map(|_| 0..SHAPE_BITS)
        .for_each(|salt| host::stir(&[], &mut expected, salt));
    assert_eq!(stream.read(&x)?, expected);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_bound_on_operations_evicts_the_graph_that_is_not_in_use() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let max_operations = 2 * SHAPE_BITS as usize + 1;
    let mut replayer = Replayer::with_limits(Limits {
        max_operations,
        ..Limits::default()
    });
    let mut x = seeded(&mut stream, 0)?;
    for shape in [0, 0, 1, 1, 0, 2, 0, 2, 0] {
        replayer.run(&mut stream, |q| shaped(&gpu, q, &mut x, shape))?;
    }
    let stats = replayer.stats();
    assert_eq!(
        (stats.builds, stats.evictions, stats.graphs, stats.hits),
        (3, 1, 2, 3)
    );
    Ok(())
}

/// Runs five steps, and asserts that they have the eager result.
fn five_steps(gpu: &Gpu, replayer: &mut Replayer) -> Result<()> {
    let mut stream = gpu.stream()?;
    let mut x = seeded(&mut stream, 0)?;
    (0..5).try_for_each(|salt| replayer.run(&mut stream, |q| gpu.advance(q, &mut x, salt)))?;
    assert_eq!(stream.read(&x)?, host::advanced(0, 0..5));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn under_the_floor_of_free_memory_steps_run_eagerly_and_are_counted() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut replayer = Replayer::with_limits(Limits {
        min_free_memory: usize::MAX,
        ..Limits::default()
    });
    five_steps(&gpu, &mut replayer)?;
    let stats = replayer.stats();
    assert_eq!(
        (
            stats.builds,
            stats.fallbacks.new,
            stats.fallbacks.low_memory
        ),
        (0, 1, 4)
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_failed_build_runs_eagerly_is_counted_and_is_tried_again_later() -> Result<()> {
    let ((spy, gpu), mut replayer) = (Spy::on_gpu()?, Replayer::new());
    spy.fail(Some("cuGraphInstantiate"));
    five_steps(&gpu, &mut replayer)?;
    assert_eq!(
        (
            replayer.stats().builds,
            replayer.stats().fallbacks.build_failed
        ),
        (0, 4)
    );

    spy.fail(None);
    (0..40).try_for_each(|_| five_steps(&gpu, &mut replayer))?;
    assert_ne!(replayer.stats().builds, 0);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_failed_launch_runs_eagerly_and_is_counted() -> Result<()> {
    let ((spy, gpu), mut replayer) = (Spy::on_gpu()?, Replayer::new());
    five_steps(&gpu, &mut replayer)?;
    spy.fail(Some("cuGraphLaunch"));
    five_steps(&gpu, &mut replayer)?;
    assert_ne!(replayer.stats().fallbacks.launch_failed, 0);
    Ok(())
}

/// All the device memory that can be had.
struct Hoard<'a>(&'a Device, Vec<sys::CUdeviceptr>);

impl<'a> Hoard<'a> {
    fn take(device: &'a Device) -> Result<Self> {
        let (driver, mut hoard) = (device.bind()?, Self(device, Vec::new()));
        let mut size = device.free_memory()?;
        while size >= MIB {
            let mut address = 0;
            // SAFETY: the call writes one address.
            match unsafe { driver.cuMemAlloc_v2(&mut address, size) } {
                Ok(()) => hoard.1.push(address),
                Err(_) => size /= 2,
            }
        }
        Ok(hoard)
    }
}

impl Drop for Hoard<'_> {
    fn drop(&mut self) {
        for &address in &self.1 {
            // SAFETY: each address is ours, and nothing uses it.
            unsafe { self.0.bind().unwrap().cuMemFree_v2(address) }.unwrap();
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_full_device_gives_the_eager_result_or_an_out_of_memory_error() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let mut x = seeded(&mut stream, 0)?;
    let long =
        |q: &mut Queue, x: &mut Buffer<u32>| (0..500).try_for_each(|_| gpu.advance(q, &mut *x, 1));
    let (mut warm, mut cold) = (Replayer::new(), Replayer::new());
    let mut fearless = Replayer::with_limits(Limits {
        min_free_memory: 0,
        ..Limits::default()
    });
    (0..3).try_for_each(|_| warm.run(&mut stream, |q| long(q, &mut x)))?;
    let mut steps = 3;

    let hoard = Hoard::take(&gpu.device)?;
    for replayer in [&mut warm, &mut cold, &mut fearless] {
        (0..3).try_for_each(|_| replayer.run(&mut stream, |q| long(q, &mut x)))?;
        steps += 3;
    }
    assert_eq!(cold.stats().fallbacks.low_memory, 2);
    match Graph::freeze(&mut stream, &mut x, long)
        .and_then(|mut graph| graph.launch(&mut stream, &mut x))
    {
        Ok(()) => steps += 1,
        Err(error) => assert!(error.is_out_of_memory(), "{error}"),
    }
    let large = |q: &mut Queue| q.zeros::<u8>(8192 * MIB).map(drop);
    assert!(
        cold.run(&mut stream, large)
            .is_err_and(|error| error.is_out_of_memory())
    );
    stream.synchronize()?;
    drop(hoard);

    cold.run(&mut stream, |q| q.zeros::<u8>(64 * MIB))?;
    assert_eq!(stream.read(&x)?, host::advanced(0, [1].repeat(500 * steps)));
    Ok(())
}
