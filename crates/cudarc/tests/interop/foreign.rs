//! Work that other code queues, in Replayer steps.

use std::cell::Cell;
use std::sync::mpsc;
use std::{ptr, thread};

use cuda_replay::sys::CUstream;
use cuda_replay::{Arg, Error, Foreign, Graph, Mapped, Pinned, Queue, Replayer, Result};
use cudarc::driver::{PushKernelArg, sys};

use crate::loops::on_state;
use crate::rig::*;

#[test]
#[ignore = "needs a GPU"]
fn unkeyed_work_runs_every_step_in_order() -> Outcome {
    let rig = Rig::new()?;
    let own = rig.context.new_stream()?;
    for on in [None, Some(own.cu_stream().cast()), Some(ptr::null_mut())] {
        let (mut stream, mut x, state) = rig.native()?;
        let mut copy = stream.alloc::<f32>(LEN)?;
        let mut replayer = Replayer::new();
        for step in 0..8 {
            replayer.run(&mut stream, |q| {
                q.fill(&mut x, step as f32)?;
                let foreign = on.into_iter().fold(Foreign::new("blend"), Foreign::on);
                let (x, y) = (x.address(), state.y.address());
                unsafe { q.foreign(foreign, |s| rig.launch_blend(s, x, y, step as f32)) }?;
                q.copy(&mut copy, &state.y)
            })?;
        }
        let squares = (0..8).map(|step| (step * step) as f32);
        assert_eq!(stream.read(&copy)?, blended(squares));
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn keyed_work_is_captured_once_for_each_key_and_each_buffer() -> Outcome {
    let rig = Rig::new()?;
    let (mut stream, x, _) = rig.native()?;
    let mut outputs = [stream.zeros::<f32>(LEN)?, stream.zeros(LEN)?];
    let (mut replayer, calls) = (Replayer::new(), Cell::new(0));
    let factors = (0..24).map(|step| step % 3);
    for factor in factors.clone() {
        for y in &mut outputs {
            let (from, to) = (x.address(), y.address());
            let accesses = [Arg::reads(&x), Arg::writes(y)];
            let foreign = Foreign::new("blend").key(factor).touching(&accesses);
            let work = |stream| {
                calls.set(calls.get() + 1);
                rig.launch_blend(stream, from, to, factor as f32)
            };
            replayer.run(&mut stream, |q| unsafe { q.foreign(foreign, work) })?;
        }
    }
    assert_eq!(calls.get(), 3 * 2 * 2, "once to warm up, once to capture");
    for y in &outputs {
        assert_eq!(stream.read(y)?, blended(factors.clone().map(|a| a as f32)));
    }
    assert!(replayer.stats().hits >= 24, "{:?}", replayer.stats());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn checking_finds_a_key_that_misses_an_argument() -> Outcome {
    let rig = Rig::new()?;
    let (mut stream, x, state) = rig.native()?;
    let mut replayer = Replayer::new();
    let mut check = |factor: f32| {
        let work = |stream| rig.launch_blend(stream, x.address(), state.y.address(), factor);
        replayer.check(&mut stream, |q| unsafe {
            q.foreign(Foreign::new("mix").key(()), work)
        })
    };
    (0..4).try_for_each(|_| check(1.0))?;
    let missed = check(2.0);
    assert!(matches!(missed, Err(Error::Mismatch { .. })), "{missed:?}");
    assert_fails(
        missed,
        &["mix", "kernel `blend`", "parameter 2", "(1)", "(2)"],
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn checking_finds_it_in_a_loop_body_too() -> Outcome {
    let rig = Rig::new()?;
    let (mut stream, x, mut state) = rig.native()?;
    let mut replayer = Replayer::new();
    let mut check = |factor: f32| {
        let pass = |stream, y| Ok(rig.launch_blend(stream, x.address(), y, factor)?);
        replayer.check(&mut stream, |q| {
            state.repeat(q, 2, |q, y| on_state(q, y, pass))
        })
    };
    check(1.0)?;
    assert_fails(check(2.0), &["misses an argument", "parameter 2"]);
    Ok(())
}

/// The first error of a few keyed steps, which a frozen graph must give too.
fn assert_refused(rig: &Rig, step: impl Fn(&mut Queue) -> Result<()>, parts: &[&str]) -> Outcome {
    let (mut stream, ..) = rig.native()?;
    let mut replayer = Replayer::new();
    assert_fails(
        (0..2).try_for_each(|_| replayer.run(&mut stream, &step)),
        parts,
    );
    assert_fails(
        Graph::freeze(&mut stream, &mut (), |q, ()| step(q)).map(drop),
        parts,
    );
    Ok(stream.synchronize()?)
}

fn keyed() -> Foreign<'static> {
    Foreign::new("library").key(())
}

#[test]
#[ignore = "needs a GPU"]
fn work_that_goes_to_another_stream_is_an_error() -> Outcome {
    let rig = Rig::new()?;
    let (mut stream, x, state) = rig.native()?;
    stream.synchronize()?;
    let other = rig.context.new_stream()?;
    let (x, y) = (x.address(), state.y.address());
    let work = |_| rig.launch_blend(other.cu_stream().cast(), x, y, 1.0);
    assert_refused(
        &rig,
        |q| unsafe { q.foreign(keyed(), work) },
        &["library", "nothing"],
    )?;
    Ok(other.synchronize()?)
}

#[test]
#[ignore = "needs a GPU"]
fn a_pageable_copy_is_an_error_that_names_its_node() -> Outcome {
    let rig = Rig::new()?;
    let plain = rig.context.default_stream();
    let y = plain.alloc_zeros::<f32>(LEN)?;
    plain.synchronize()?;
    let y = cuda_replay_cudarc::address(&y);
    let work = |stream: CUstream| {
        rig.launch_blend(stream, y, y, 1.0)?;
        let host = vec![1f32; LEN];
        let copied = unsafe { cudarc::driver::result::memcpy_htod_async(y, &host, stream.cast()) };
        copied.map_err(Error::other)
    };
    let parts = ["library", "node 1 (a copy)", "pageable"];
    assert_refused(&rig, |q| unsafe { q.foreign(keyed(), work) }, &parts)
}

#[test]
#[ignore = "needs a GPU"]
fn an_undeclared_buffer_is_an_error_that_names_its_node() -> Outcome {
    let rig = Rig::new()?;
    let (mut stream, x, state) = rig.native()?;
    let temporary = stream.queue().zeros::<f32>(LEN)?;
    stream.synchronize()?;
    for omitted in [&state.y, &temporary] {
        let step = |q: &mut Queue| {
            let work = |stream| rig.launch_blend(stream, x.address(), omitted.address(), 1.0);
            unsafe { q.foreign(keyed().touching(&[Arg::reads(&x)]), work) }
        };
        assert_refused(
            &rig,
            step,
            &["library", "node 0 (kernel `blend`)", "parameter 1"],
        )?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_undeclared_pointer_in_a_struct_makes_the_work_a_barrier() -> Outcome {
    let rig = Rig::new()?;
    let (mut stream, mut x, mut state) = rig.native()?;
    let kernels = test_support::kernels::interop::Kernels::load(&rig.device)?;
    let add = rig.module.load_function("add_packed")?;
    let operands = [x.address(), state.y.address(), LEN as u64];
    let mut replayer = Replayer::new();
    for value in 1..=8 {
        replayer.run(&mut stream, |q| unsafe {
            let config = cuda_replay::LaunchConfig::new(1, *COUNT);
            kernels.late_fill(q, config, &mut x, value as f32, *COUNT)?;
            q.foreign(keyed().touching(&[Arg::writes(&mut state.y)]), |stream| {
                let launched = rig
                    .wrap(stream)
                    .launch_builder(&add)
                    .arg(&operands)
                    .launch(GRID);
                launched.map(drop).map_err(Error::other)
            })
        })?;
    }
    assert_eq!(stream.read(&state.y)?, [36.0; LEN]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn keyed_work_that_cannot_be_captured_runs_eagerly() -> Outcome {
    let rig = Rig::new()?;
    let (mut stream, x, state) = rig.native()?;
    let work = |stream| {
        rig.launch_blend(stream, x.address(), state.y.address(), 1.0)?;
        rig.wrap(stream).synchronize().map_err(Error::other)
    };
    let mut replayer = Replayer::new();
    for _ in 0..5 {
        replayer.run(&mut stream, |q| unsafe { q.foreign(keyed(), work) })?;
    }
    assert_eq!(stream.read(&state.y)?, blended([1.0; 5]));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_capture_survives_drops_on_another_thread() -> Outcome {
    let rig = Rig::new()?;
    let (mut stream, x, mut state) = rig.native()?;
    let (mut other, _, mut doomed) = rig.native()?;
    let mut graph = Graph::freeze(&mut other, &mut doomed, |q, s| q.fill(&mut s.y, 1.0))?;
    graph.launch(&mut other, &mut doomed)?;
    let owners = (
        (graph, doomed, other.zeros::<u8>(64 << 20)?, other),
        Mapped::<u32>::zeroed(&rig.device, LEN)?,
        Pinned::<u32>::zeroed(&rig.device, LEN)?,
        test_support::kernels::interop::Kernels::load(&rig.device)?,
    );
    let ((start, started), (finish, finished)) = (mpsc::channel(), mpsc::channel::<()>());
    let dropper = thread::spawn(move || started.recv().map(|()| drop((owners, finish))));
    let mut graph = Graph::freeze(&mut stream, &mut state, |q, state| unsafe {
        q.foreign(Foreign::new("library"), |stream| {
            rig.launch_blend(stream, x.address(), state.y.address(), 1.0)?;
            let _ = (start.send(()), finished.recv());
            rig.launch_blend(stream, x.address(), state.y.address(), 2.0)
        })
    })?;
    dropper.join().unwrap()?;
    graph.launch(&mut stream, &mut state)?;
    assert_eq!(stream.read(&state.y)?, blended([1.0, 2.0]));
    Ok(())
}

/// The programmatic edges of a graph and of its children.
unsafe fn programmatic_edges(graph: sys::CUgraph) -> Outcome<usize> {
    const MOST: usize = 16;
    let [mut from, mut to, mut nodes] = [[ptr::null_mut(); MOST]; 3];
    let (mut edges, mut count) = (MOST, MOST);
    unsafe {
        let mut data: [sys::CUgraphEdgeData; MOST] = std::mem::zeroed();
        let (from, to) = (from.as_mut_ptr(), to.as_mut_ptr());
        sys::cuGraphGetEdges_v2(graph, from, to, data.as_mut_ptr(), &mut edges).result()?;
        let mut found = data[..edges].iter().filter(|edge| edge.type_ != 0).count();
        sys::cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count).result()?;
        for &node in &nodes[..count] {
            let mut child = ptr::null_mut();
            if sys::cuGraphChildGraphNodeGetGraph(node, &mut child)
                .result()
                .is_ok()
            {
                found += programmatic_edges(child)?;
            }
        }
        Ok(found)
    }
}

#[test]
#[ignore = "needs a GPU of sm_90 or later"]
fn captured_programmatic_edges_are_kept() -> Outcome {
    let rig = Rig::new()?;
    for allocates in [false, true] {
        let (mut stream, x, mut state) = rig.native()?;
        let (x, y, a) = (x.address(), state.y.address(), 1f32);
        let work = |stream: CUstream| unsafe {
            let _scratch = allocates.then(|| rig.wrap(stream).alloc::<f32>(LEN));
            let mut early: sys::CUlaunchAttribute = std::mem::zeroed();
            early.id =
                sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            early.value.programmaticStreamSerializationAllowed = 1;
            let mut config: sys::CUlaunchConfig = std::mem::zeroed();
            (config.gridDimX, config.gridDimY, config.gridDimZ) = GRID.grid_dim;
            (config.blockDimX, config.blockDimY, config.blockDimZ) = GRID.block_dim;
            (config.hStream, config.attrs, config.numAttrs) = (stream.cast(), &mut early, 1);
            let mut arguments = [
                &raw const x as _,
                &raw const y as _,
                &raw const a as _,
                ptr::from_ref(COUNT) as _,
            ];
            let (function, arguments) = (rig.blend.cu_function(), arguments.as_mut_ptr());
            let launch =
                |_| sys::cuLaunchKernelEx(&config, function, arguments, ptr::null_mut()).result();
            (0..4).try_for_each(launch).map_err(Error::other)
        };
        let mut graph = Graph::freeze(&mut stream, &mut state, |q, _| unsafe {
            q.foreign(keyed(), work)
        })?;
        assert_eq!(unsafe { programmatic_edges(graph.raw_graph().cast()) }?, 3);
        graph.launch(&mut stream, &mut state)?;
        assert_eq!(stream.read(&state.y)?, blended([1.0; 4]));
    }
    Ok(())
}
