//! Foreign work in the body of a device loop.

use std::cell::RefCell;
use std::collections::VecDeque;

use cuda_replay::sys::CUstream;
use cuda_replay::{Arg, Buffer, Error, Foreign, Graph, Queue, Replayer, Result};
use cuda_replay_cudarc::address;
use cudarc::driver::{CudaSlice, PushKernelArg, sys};

use crate::rig::*;

/// Runs `work` on a stream and the address of `y`, which is its key.
pub fn on_state(
    q: &mut Queue,
    y: &mut Buffer<f32>,
    work: impl Fn(CUstream, u64) -> Outcome,
) -> Result<()> {
    let y = y.address();
    let foreign = Foreign::new("library").key(y);
    unsafe { q.foreign(foreign, |stream| work(stream, y).map_err(Error::Other)) }
}

/// Passes `y` through a chain of new allocations of many sizes, a few of them alive at once.
fn allocating_pass(rig: &Rig, stream: CUstream, x: u64, y: u64, allocations: usize) -> Outcome {
    let plain = rig.wrap(stream);
    let mut alive = VecDeque::<CudaSlice<f32>>::new();
    for index in 0..allocations {
        let next = plain.alloc_zeros::<f32>(LEN * (1 + index * index % 97))?;
        let from = alive.back().map_or(y, address);
        rig.launch_blend(stream, from, address(&next), 1.0)?;
        alive.push_back(next);
        alive.drain(..alive.len().saturating_sub(1 + index % 5));
    }
    rig.launch_blend(stream, alive.back().map_or(y, address), y, 0.25)?;
    Ok(rig.launch_blend(stream, x, y, 1.0)?)
}

#[test]
#[ignore = "needs a GPU"]
fn an_allocating_pass_runs_in_a_device_loop() -> Outcome {
    let rig = Rig::new()?;
    let (mut stream, x, _) = rig.native()?;
    let pass = |stream, y| allocating_pass(&rig, stream, x.address(), y, 50);
    let result = assert_same_every_way(&mut stream, |q, y| on_state(q, y, pass))?;
    assert!((result[0] - 1.6).abs() < 1e-3, "{}", result[0]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn threads_get_and_free_fixed_memory_at_once() -> Outcome {
    let rig = Rig::new()?;
    let decode = || -> Outcome {
        let (mut stream, x, _) = rig.native()?;
        let pass = |stream, y| allocating_pass(&rig, stream, x.address(), y, 20);
        (0..3).try_for_each(|_| {
            assert_same_every_way(&mut stream, |q, y| on_state(q, y, pass)).map(drop)
        })
    };
    std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(decode));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })
}

fn graph_memory(rig: &Rig) -> Outcome<u64> {
    let mut bytes = 0u64;
    let reserved = sys::CUgraphMem_attribute::CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT;
    let device = rig.context.cu_device();
    unsafe { sys::cuDeviceGetGraphMemAttribute(device, reserved, (&raw mut bytes).cast()) }
        .result()?;
    Ok(bytes)
}

#[test]
#[ignore = "needs a GPU"]
fn a_real_models_count_of_allocations_gets_little_memory_and_gives_it_back() -> Outcome {
    let rig = Rig::new()?;
    let (mut stream, x, mut state) = rig.native()?;
    let before = graph_memory(&rig)?;
    let pass = |stream, y| allocating_pass(&rig, stream, x.address(), y, 11_436);
    let mut graph = Graph::freeze(&mut stream, &mut state, |q, state| {
        state.repeat(q, 3, |q, y| on_state(q, y, pass))
    })?;
    assert!(
        graph_memory(&rig)? <= before + (64 << 20),
        "the allocations add up to 500 MiB"
    );
    graph.launch(&mut stream, &mut state)?;
    drop(graph);
    assert_eq!(
        stream.read(&state.y)?,
        [1.515625; LEN],
        "thrice y = 3y/8 + 1"
    );
    drop((stream, x, state));
    rig.device.synchronize()?;
    assert!(graph_memory(&rig)? <= before);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn captured_memory_may_be_reached_through_a_table() -> Outcome {
    let rig = Rig::new()?;
    let (mut stream, x, _) = rig.native()?;
    let store = rig.module.load_function("store_pointer")?;
    let add = rig.module.load_function("add_indirect")?;
    let pass = |stream, y: u64| {
        let plain = rig.wrap(stream);
        let (mut table, values) = (plain.alloc_zeros::<u64>(1)?, plain.alloc_zeros::<f32>(LEN)?);
        rig.launch_blend(stream, x.address(), address(&values), 3.0)?;
        let mut copy = plain.clone_dtod(&values)?;
        unsafe {
            plain
                .launch_builder(&store)
                .arg(&mut table)
                .arg(&mut copy)
                .launch(GRID)?;
            plain
                .launch_builder(&add)
                .arg(&table)
                .arg(&y)
                .arg(COUNT)
                .launch(GRID)?;
        }
        Ok(())
    };
    assert_eq!(
        assert_same_every_way(&mut stream, |q, y| on_state(q, y, pass))?,
        [36.0; LEN]
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_unkeyed_body_is_replayed_until_it_changes() -> Outcome {
    let rig = Rig::new()?;
    let (mut stream, x, mut state) = rig.native()?;
    let mut replayer = Replayer::new();
    let factors = [1.0, 1.0, 1.0, 1.0, 5.0];
    for factor in factors {
        let body = |q: &mut Queue, y: &mut Buffer<f32>| {
            let (from, to) = (x.address(), y.address());
            let work = |stream| {
                let _scratch = rig.wrap(stream).alloc_zeros::<f32>(LEN);
                rig.launch_blend(stream, from, to, factor)
            };
            let accesses = [Arg::reads(&x), Arg::writes(y)];
            unsafe { q.foreign(Foreign::new("blend").touching(&accesses), work) }
        };
        replayer.run(&mut stream, |q| state.repeat(q, 2, body))?;
    }
    assert_eq!(
        stream.read(&state.y)?,
        blended(factors.into_iter().flat_map(|a| [a, a]))
    );
    assert!(replayer.stats().hits >= 2, "{:?}", replayer.stats());
    Ok(())
}

/// Checks that a frozen loop refuses `extra` with the reason, and that a Replayer drives it from
/// the host.
fn assert_host_driven(rig: &Rig, extra: impl Fn(CUstream) -> Outcome, reason: &str) -> Outcome {
    let (mut stream, x, mut state) = rig.native()?;
    let pass = |stream, y| {
        rig.launch_blend(stream, x.address(), y, 1.0)?;
        extra(stream)
    };
    let step = |q: &mut Queue, state: &mut State| {
        state.go.set(q, 1)?;
        state.repeat(q, 3, |q, y| on_state(q, y, pass))
    };
    let frozen = Graph::freeze(&mut stream, &mut state, step).map(drop);
    assert!(
        matches!(frozen, Err(Error::NotRecordable { .. })),
        "{frozen:?}"
    );
    assert_fails(frozen, &["library", reason]);

    let mut replayer = Replayer::new();
    for _ in 0..4 {
        replayer.run(&mut stream, |q| step(q, &mut state))?;
    }
    assert_eq!(stream.read(&state.y)?, blended([1.0; 12]));
    assert_eq!(replayer.stats().fallbacks.host_loop, 4);
    let explanation = replayer.explain().to_string();
    assert!(explanation.contains(reason), "{explanation}");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_body_that_records_an_event_is_driven_by_the_host() -> Outcome {
    let rig = Rig::new()?;
    let event = rig.context.new_event(None)?;
    let record = |stream: CUstream| {
        let status = rig.wrap(stream).capture_status()?;
        let external = status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
        let (event, stream) = (event.cu_event(), stream.cast());
        Ok(unsafe { sys::cuEventRecordWithFlags(event, stream, external.into()) }.result()?)
    };
    assert_host_driven(&rig, record, "an event record")
}

#[test]
#[ignore = "needs a GPU"]
fn a_body_whose_allocation_outlives_it_is_driven_by_the_host() -> Outcome {
    let rig = Rig::new()?;
    let kept = RefCell::new(Vec::new());
    let keep = |stream| {
        kept.borrow_mut()
            .push(rig.wrap(stream).alloc_zeros::<f32>(LEN)?.leak());
        Ok(())
    };
    assert_host_driven(&rig, keep, "outlives")
}
