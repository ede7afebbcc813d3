//! Safe code that is careless gets the right result or an error.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::{mem, thread};

use cuda_replay::{
    Buffer, Error, Graph, LaunchConfig, Limits, Mapped, Pinned, Queue, Replayer, Result, View,
    ViewMut,
};

use crate::support::{Gpu, LEN, assert_fails, host, seeded};

#[test]
#[ignore = "needs a GPU"]
fn forgetting_things_leaks_them_and_no_more() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut other, mut replayer) = (gpu.stream()?, gpu.stream()?, Replayer::new());
    let mut x = seeded(&mut stream, 0)?;

    let mut queue = stream.queue();
    gpu.stall(&mut queue, &mut x)?;
    gpu.advance(&mut queue, &mut x, 1)?;
    let _forgotten = mem::ManuallyDrop::new(queue);
    for _ in 0..3 {
        replayer.run(&mut other, |q| {
            mem::forget(q.zeros::<u32>(LEN)?);
            gpu.advance(q, &mut x, 2)
        })?;
    }
    let mut graph = Graph::freeze(&mut stream, &mut x, |q, x| gpu.advance(q, x, 3))?;
    graph.launch(&mut stream, &mut x)?;
    mem::forget((graph, replayer, stream));
    assert_eq!(other.read(&x)?, host::advanced(0, [1, 2, 2, 2, 3]));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn state_smuggled_through_a_frozen_closure_is_an_error() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let mut x = seeded(&mut stream, 0)?;

    let position = Cell::new(0);
    let advancing = Graph::freeze(&mut stream, &mut x, |q, x| {
        gpu.advance(q, x, position.replace(position.get() + 1))
    });
    assert_fails!(advancing, Error::NotRecordable { .. });

    let kept = Cell::new(None);
    let keeping = Graph::freeze(&mut stream, &mut x, |q, _| {
        q.alloc::<u32>(LEN)
            .map(|temporary| kept.set(Some(temporary)))
    });
    assert_fails!(keeping, Error::NotRecordable { .. });

    let ignoring_the_error =
        Graph::freeze(&mut stream, &mut x, |q, x| q.read(&*x).map(drop).or(Ok(())));
    assert_fails!(ignoring_the_error, Error::NotRecordable { .. });
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn handles_work_and_drop_on_threads_that_have_no_context() -> Result<()> {
    fn elsewhere<R: Send>(work: impl FnOnce() -> R + Send) -> R {
        thread::scope(|scope| scope.spawn(work).join().unwrap())
    }
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (elsewhere(|| gpu.stream())?, Replayer::new());
    let mut x = elsewhere(|| seeded(&mut stream, 0))?;
    elsewhere(|| gpu.advance(&mut stream.queue(), &mut x, 0))?;
    for salt in 1..5 {
        elsewhere(|| replayer.run(&mut stream, |q| gpu.advance(q, &mut x, salt)))?;
    }
    let mut graph = elsewhere(|| Graph::freeze(&mut stream, &mut x, |q, x| gpu.advance(q, x, 5)))?;
    elsewhere(|| graph.launch(&mut stream, &mut x))?;
    assert_eq!(elsewhere(|| stream.read(&x))?, host::advanced(0, 0..6));
    assert_eq!(
        replayer.stats().fallbacks.launch_failed + replayer.stats().fallbacks.build_failed,
        0
    );
    elsewhere(move || drop(graph));
    elsewhere(move || drop(x));
    elsewhere(move || drop(replayer));
    elsewhere(move || drop(stream));
    gpu.device.synchronize()
}

#[test]
#[ignore = "needs a GPU"]
fn a_temporary_dropped_on_another_thread_in_mid_step_is_still_ordered() -> Result<()> {
    let gpu = Gpu::take()?;
    gpu.compare(
        6,
        |stream| seeded(stream, 0),
        |q, x, step| {
            let mut first = q.alloc(LEN)?;
            gpu.mix(q, &*x, &mut first, step)?;
            gpu.stir_after(200, q, &first, &mut *x, 0)?;
            thread::spawn(move || drop(first)).join().unwrap();
            q.zeros::<u32>(LEN).map(drop)
        },
        |stream, x| stream.read(x),
    )?;
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn zero_lengths_and_empty_steps_do_nothing() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let mut x = seeded(&mut stream, 0)?;
    let nothing = |q: &mut Queue, x: &mut Buffer<u32>| {
        let (mut none, zeros) = (q.alloc::<u32>(0)?, q.zeros::<u32>(0)?);
        q.write(&mut none, &[])?;
        q.copy(&mut none, &zeros)?;
        q.copy(x.slice_mut(LEN..), View::empty())?;
        q.fill(x.slice_mut(3..3), 1)?;
        q.fill(ViewMut::empty(), 1u32)?;
        gpu.mix(q, &*x, &mut none, 0)
    };
    nothing(&mut stream.queue(), &mut x)?;
    for _ in 0..3 {
        replayer.run(&mut stream, |q| nothing(q, &mut x))?;
        replayer.run(&mut stream, |_| Ok(()))?;
        assert_eq!(
            replayer.run(&mut stream, |q| q.read(x.slice(..0)))?.len(),
            0
        );
    }
    Graph::freeze(&mut stream, &mut x, nothing)?.launch(&mut stream, &mut x)?;
    assert_eq!(stream.read(&x)?, host::seeded(0));

    assert!(stream.upload::<u32>(&[])?.is_empty() && stream.zeros::<u32>(0)?.is_empty());
    assert!(Mapped::<u32>::zeroed(&gpu.device, 0)?.host().is_empty());
    assert!(
        Pinned::<u32>::zeroed(&gpu.device, 0)?
            .as_slice()?
            .is_empty()
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_batch_may_shrink_to_nothing_and_grow_again() -> Result<()> {
    let gpu = Gpu::take()?;
    gpu.compare(
        20,
        |stream| seeded(stream, 0),
        |q, x, step| {
            let len = [8, 8, 0, 8, 0][step as usize % 5];
            let mut scratch = q.zeros(len)?;
            gpu.advance(q, &mut scratch, step)?;
            q.copy(x.slice_mut(..len), &scratch)?;
            gpu.stir(q, &scratch, x, step)
        },
        |stream, x| stream.read(x),
    )?;
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn sizes_that_overflow_or_exceed_the_device_are_refused() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    // Each wraps to a small size, in the multiplication or in rounding up, or is merely huge.
    for len in [
        usize::MAX,
        (1 << 61) + 1,
        usize::MAX / 8,
        usize::MAX / 16,
        1 << 50,
    ] {
        assert!(stream.alloc::<u64>(len).is_err(), "{len}");
        assert!(stream.zeros::<u64>(len).is_err(), "{len}");
        assert!(stream.queue().alloc::<u64>(len).is_err(), "{len}");
        assert!(
            replayer.run(&mut stream, |q| q.zeros::<u64>(len)).is_err(),
            "{len}"
        );
        assert!(
            Graph::freeze(&mut stream, &mut (), |q, ()| q.zeros::<u64>(len).map(drop)).is_err(),
            "{len}"
        );
    }
    for len in [usize::MAX, (1 << 61) + 1] {
        assert!(Mapped::<u64>::zeroed(&gpu.device, len).is_err(), "{len}");
        assert!(Pinned::<u64>::zeroed(&gpu.device, len).is_err(), "{len}");
    }
    assert_eq!(
        replayer.run(&mut stream, |q| q.zeros::<u64>(2).and_then(|x| q.read(&x)))?,
        [0, 0]
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn lengths_that_differ_are_errors_and_ranges_outside_a_buffer_panic() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let (mut x, short) = (seeded(&mut stream, 0)?, stream.zeros::<u32>(LEN - 1)?);
    assert_fails!(stream.write(&mut x, &[0; LEN + 1]), Error::Invalid { .. });
    assert_fails!(stream.queue().copy(&mut x, &short), Error::Invalid { .. });
    assert_fails!(
        replayer.run(&mut stream, |q| q.write(&mut x, &[0])),
        Error::Invalid { .. }
    );
    assert_fails!(x.slice(1..3).cast::<u64>(), Error::Invalid { .. });
    assert_fails!(x.slice(..3).cast::<u64>(), Error::Invalid { .. });
    assert_fails!(
        stream
            .queue()
            .run_if(|x| x.slice(..0), &mut x, |_, _| Ok(())),
        Error::ControlFlow { .. }
    );

    let panics =
        |misuse: &mut dyn FnMut() -> usize| panic::catch_unwind(AssertUnwindSafe(misuse)).is_err();
    assert!(panics(&mut || x.slice(..LEN + 1).len()));
    assert!(panics(&mut || x.slice(..=usize::MAX).len()));
    assert!(panics(&mut || x.slice(LEN..).slice(1..).len()));
    assert!(panics(&mut || x.view_mut().split_at(LEN + 1).0.len()));
    assert_eq!(stream.read(&x)?, host::seeded(0));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_launch_that_the_driver_refuses_fails_the_step_and_spares_the_cache() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let (mut x, mut salts) = (seeded(&mut stream, 0)?, Vec::new());
    let good = LaunchConfig::new(2, 128);
    let bad = [
        LaunchConfig::new(1, 2048),
        LaunchConfig::new(1, 128).shared_memory(u32::MAX),
        LaunchConfig::new((1, 70_000), 128),
        LaunchConfig::linear((1 << 39) + 1, 128),
    ];
    for (config, is_good) in bad
        .into_iter()
        .flat_map(|bad| [(good, true), (good, true), (bad, false), (bad, false)])
    {
        let result = replayer.run(&mut stream, |q| {
            gpu.advance(q, &mut x, 1)?;
            // SAFETY: the kernel stays inside its views.
            unsafe { gpu.kernels.stir(q, config, View::empty(), &mut x, 2, 0) }
        });
        assert_eq!(result.is_ok(), is_good, "{config:?}: {result:?}");
        salts.extend(1..=1 + u32::from(is_good));
        assert_eq!(
            stream.read(&x)?,
            host::advanced(0, salts.clone()),
            "{config:?}"
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_cache_with_no_room_runs_every_step_eagerly() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let limits = Limits::default();
    for limits in [
        Limits {
            max_graphs: 0,
            ..limits
        },
        Limits {
            max_operations: 0,
            ..limits
        },
    ] {
        let (mut replayer, mut x) = (Replayer::with_limits(limits), seeded(&mut stream, 0)?);
        (0..5).try_for_each(|salt| replayer.run(&mut stream, |q| gpu.advance(q, &mut x, salt)))?;
        assert_eq!(stream.read(&x)?, host::advanced(0, 0..5));
        assert_eq!(replayer.stats().graphs, 0);
    }
    Ok(())
}
