//! Drops with work in flight, and steps that end early.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::Acquire;

use cuda_replay::{Buffer, Error, Graph, Mapped, Queue, Replayer, Result, View};
use test_support::kernels::graphs::Kernels;

use crate::support::footprint::{Footprint, MIB};
use crate::support::{Gpu, LEN, assert_fails, covering, host, seeded};

const IN_FLIGHT_US: u32 = 2000;

/// The `index`th order of `items`.
fn permuted<T>(mut items: Vec<T>, mut index: usize) -> Vec<T> {
    let mut order = Vec::new();
    while let len @ 1.. = items.len() {
        order.push(items.remove(index % len));
        index /= len;
    }
    order
}

#[test]
#[ignore = "needs a GPU"]
fn a_launch_in_flight_survives_every_order_of_drops() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let mut y = stream.zeros(LEN)?;
    for (order, frozen) in (0..24).flat_map(|order| [(order, true), (order, false)]) {
        let (module, x) = (Kernels::load(&gpu.device)?, seeded(&mut stream, 0)?);
        let mut mapped = Mapped::<u32>::zeroed(&gpu.device, LEN)?;
        let step = |q: &mut Queue, (mapped, y): &mut (&mut Mapped<u32>, &mut Buffer<u32>)| {
            // SAFETY: `mix` stays inside its views.
            unsafe {
                module.mix(q, covering(LEN), &x, mapped.view_mut(), order, IN_FLIGHT_US)?;
                module.mix(q, covering(LEN), mapped.view(), y.view_mut(), 0, 0)
            }
        };
        let carried = &mut (&mut mapped, &mut y);
        let graph: Box<dyn Any> = if frozen {
            let mut graph = Graph::freeze(&mut stream, carried, step)?;
            graph.launch(&mut stream, carried)?;
            Box::new(graph)
        } else {
            let mut replayer = Replayer::new();
            (0..3).try_for_each(|_| replayer.run(&mut stream, |q| step(q, carried)))?;
            Box::new(replayer)
        };
        drop(permuted(
            vec![graph, Box::new(x), Box::new(module), Box::new(mapped)],
            order as usize,
        ));

        let _successor = stream.zeros::<u32>(LEN)?;
        let expected = host::mixed(&host::mixed(&host::seeded(0), LEN, order), LEN, 0);
        assert_eq!(
            stream.read(&y)?,
            expected,
            "order {order}, frozen: {frozen}"
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_recording_keeps_the_buffers_and_modules_that_its_step_drops() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut other, mut replayer) = (gpu.stream()?, gpu.stream()?, Replayer::new());
    let mut y = stream.zeros(LEN)?;
    for seed in 0..6 {
        let (module, x) = (Kernels::load(&gpu.device)?, seeded(&mut other, seed)?);
        replayer.run(&mut stream, |q| {
            // SAFETY: `mix` stays inside its views.
            unsafe { module.mix(q, covering(LEN), &x, &mut y, 0, 0) }?;
            drop((module, x));
            other.zeros::<u32>(LEN)?;
            other.synchronize()
        })?;
        assert_eq!(stream.read(&y)?, host::mixed(&host::seeded(seed), LEN, 0));
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn no_graph_keeps_a_dropped_buffers_memory() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let (mut y, mut graphs) = (stream.zeros(LEN)?, Vec::new());
    let mut round = || -> Result<()> {
        let large = stream.zeros::<u32>(64 * MIB)?;
        (0..3).try_for_each(|_| replayer.run(&mut stream, |q| gpu.mix(q, &large, &mut y, 0)))?;
        let mut graph = Graph::freeze(&mut stream, &mut y, |q, y| {
            gpu.mix_after(IN_FLIGHT_US, q, &large, y, 0)
        })?;
        graph.launch(&mut stream, &mut y)?;
        graphs.push(graph);
        drop(large);
        stream.synchronize()
    };
    round()?;
    let before = Footprint::now(&gpu.device)?;
    (0..4).try_for_each(|_| round())?;
    before.assert_flat(&gpu.device)
}

#[test]
#[ignore = "needs a GPU"]
fn host_words_outlive_their_mapping_and_its_stream() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let mut mapped = Mapped::<u32>::zeroed(&gpu.device, LEN)?;
    let words = mapped.host();
    gpu.mix_after(
        IN_FLIGHT_US,
        &mut stream.queue(),
        View::empty(),
        &mut mapped,
        1,
    )?;
    drop((mapped, stream));
    gpu.device.synchronize()?;
    assert_eq!(
        Vec::from_iter(words.iter().map(|word| word.load(Acquire))),
        host::mixed(&[], LEN, 1)
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn work_queued_before_an_error_or_a_panic_runs_and_the_cache_lives_on() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut other, mut replayer) = (gpu.stream()?, gpu.stream()?, Replayer::new());
    let (mut x, mut salts) = (seeded(&mut stream, 0)?, Vec::new());
    for ending in ["success", "success", "error", "success", "panic"].repeat(3) {
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            replayer.run(&mut stream, |q| {
                let _scratch = q.zeros::<u32>(LEN)?;
                salts.push(1);
                gpu.advance(q, &mut x, 1)?;
                match ending {
                    "error" => return Err(Error::other(std::fmt::Error)),
                    "panic" => panic::resume_unwind(Box::new("the step's own panic")),
                    _ => salts.push(2),
                }
                gpu.advance(q, &mut x, 2)
            })
        }));
        match outcome {
            Ok(Ok(())) => assert_eq!(ending, "success"),
            Ok(Err(error)) => assert!(
                ending == "error" && matches!(error, Error::Other(_)),
                "{error}"
            ),
            Err(_) => assert_eq!(ending, "panic"),
        }
        assert_eq!(
            other.read(&x)?,
            host::advanced(0, salts.clone()),
            "after {ending}"
        );
    }
    assert!(replayer.stats().hits >= 7, "{:?}", replayer.stats());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_freeze_that_fails_or_panics_runs_nothing_and_holds_nothing() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut other) = (gpu.stream()?, gpu.stream()?);
    let mut x = seeded(&mut stream, 0)?;
    let failed = Graph::freeze(&mut stream, &mut x, |q, x| {
        gpu.advance(q, x, 1)?;
        Err(Error::other(std::fmt::Error))
    });
    assert_fails!(failed, Error::Other(_));
    let panicked = panic::catch_unwind(AssertUnwindSafe(|| {
        Graph::freeze(&mut stream, &mut x, |q, x| {
            gpu.advance(q, x, 2)?;
            panic::resume_unwind(Box::new("the closure's own panic"))
        })
    }));
    assert!(panicked.is_err());

    gpu.advance(&mut other.queue(), &mut x, 3)?;
    gpu.advance(&mut stream.queue(), &mut x, 4)?;
    assert_eq!(stream.read(&x)?, host::advanced(0, [3, 4]));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_step_goes_on_after_catching_a_panic_from_a_body() -> Result<()> {
    let gpu = Gpu::take()?;
    let replayer = gpu.compare(
        4,
        |stream| Ok((seeded(stream, 0)?, stream.upload(&[1u32])?)),
        |q, state, _| {
            gpu.advance(q, &mut state.0, 1)?;
            let caught = panic::catch_unwind(AssertUnwindSafe(|| {
                q.run_if(
                    |c| c.1.view(),
                    state,
                    |_, _| panic::resume_unwind(Box::new("the body's own panic")),
                )
            }));
            assert!(caught.is_err());
            gpu.advance(q, &mut state.0, 2)
        },
        |stream, state| stream.read(&state.0),
    )?;
    assert_eq!(replayer.stats().steps, 4);
    Ok(())
}
