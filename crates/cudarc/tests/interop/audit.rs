//! Audits of graphs that cudarc captured.

use std::sync::Arc;

use cuda_replay::Graph;
use cuda_replay::audit::{Audit, Kind, Report};
use cuda_replay_cudarc::address;
use cudarc::driver::{CudaStream, PushKernelArg, sys};

use crate::loops::on_state;
use crate::rig::*;

fn audit(stream: &Arc<CudaStream>, work: impl FnOnce() -> Outcome) -> Outcome<Audit> {
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    work()?;
    let graph = stream
        .end_capture(sys::CUgraphInstantiate_flags(0))?
        .ok_or("no graph")?;
    Ok(unsafe { cuda_replay_cudarc::audit(stream.context(), &graph) }?)
}

#[track_caller]
fn assert_finds(report: &Report, expected: &[(Kind, bool, &str)]) {
    assert_eq!(report.findings.len(), expected.len(), "{report}");
    for (found, &(kind, certain, part)) in report.findings.iter().zip(expected) {
        assert_eq!((found.kind, found.certain), (kind, certain), "{report}");
        assert!(found.message.contains(part), "no `{part}` in {report}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn freed_and_reallocated_memory_is_found() -> Outcome {
    let rig = Rig::new()?;
    let stream = rig.context.new_stream()?;
    let (x, y) = (
        stream.alloc_zeros::<f32>(LEN)?,
        stream.alloc_zeros::<f32>(LEN)?,
    );
    let (from, to) = (address(&x), address(&y));
    let add = rig.module.load_function("add_packed")?;
    let blend = || Ok(rig.launch_blend(stream.cu_stream().cast(), from, to, 1.0)?);
    let early = audit(&stream, || {
        blend()?;
        unsafe {
            stream
                .launch_builder(&add)
                .arg(&[from, to, LEN as u64])
                .launch(GRID)
        }?;
        Ok(())
    })?;
    assert_finds(&early.report()?, &[]);

    drop(y);
    let whole = "node 0 (kernel `blend`): parameter 1";
    let packed = "node 1 (kernel `add_packed`): byte 8 of parameter 0";
    let both = |kind| [(kind, true, whole), (kind, false, packed)];
    assert_finds(&early.report()?, &both(Kind::FreedMemory));
    assert_finds(
        &audit(&stream, blend)?.report()?,
        &[(Kind::FreedMemory, false, whole)],
    );

    let again = stream.alloc_zeros::<f32>(LEN)?;
    assert_eq!(address(&again), to, "the pool reuses the address");
    assert_finds(&early.report()?, &both(Kind::ReallocatedMemory));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn pageable_copies_and_nodes_that_a_loop_forbids_are_found() -> Outcome {
    let rig = Rig::new()?;
    let stream = rig.context.new_stream()?;
    let pinned = cuda_replay::Pinned::<f32>::zeroed(&rig.device, LEN)?;
    let pinned = pinned.as_slice()?;
    let found = audit(&stream, || {
        let mut uploaded = stream.clone_htod(&vec![1f32; LEN])?;
        Ok(stream.memcpy_htod(pinned, &mut uploaded)?)
    })?;
    let expected = [
        (Kind::PageableCopy, true, "node 1 (a copy): the source"),
        (Kind::ForbiddenInLoop, true, "node 3 (a free)"),
        (Kind::ForbiddenInLoop, true, "node 0 (an allocation)"),
    ];
    assert_finds(&found.report()?, &expected);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn unordered_nodes_that_share_a_buffer_are_found() -> Outcome {
    let rig = Rig::new()?;
    let (main, side) = (rig.context.new_stream()?, rig.context.new_stream()?);
    let (x, mut y) = (main.alloc_zeros::<f32>(LEN)?, main.alloc_zeros::<f32>(LEN)?);
    let (from, to) = (address(&x), address(&y));
    let mut forked = |side_start: usize, joins_first: bool, then_kernel: bool| {
        let captured = audit(&main, || {
            side.join(&main)?;
            side.memset_zeros(&mut y.slice_mut(side_start..))?;
            if joins_first {
                main.join(&side)?;
            }
            match then_kernel {
                true => rig.launch_blend(main.cu_stream().cast(), from, to, 1.0)?,
                false => main.memcpy_dtod(&x.slice(..8), &mut y)?,
            }
            Ok(main.join(&side)?)
        });
        Outcome::Ok(captured?.report()?)
    };
    assert_finds(
        &forked(7, false, false)?,
        &[(Kind::Unordered, true, "(a fill) and node 1")],
    );
    assert_finds(&forked(8, false, false)?, &[]);
    assert_finds(
        &forked(8, false, true)?,
        &[(Kind::Unordered, false, "kernel `blend`")],
    );
    assert_finds(&forked(0, true, true)?, &[]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn two_captures_show_what_was_baked() -> Outcome {
    let rig = Rig::new()?;
    let stream = rig.context.new_stream()?;
    let states = [stream.alloc_zeros::<f32>(LEN)?, stream.alloc_zeros(LEN)?];
    let cache = stream.alloc_zeros::<f32>(4 * LEN)?;
    let step = |position: usize, launches: usize| {
        audit(&stream, || {
            let _own = stream.alloc_zeros::<f32>(LEN)?;
            let (state, row) = (
                address(&states[position % 2]),
                address(&cache.slice(position * LEN..)),
            );
            let launch =
                |_| rig.launch_blend(stream.cu_stream().cast(), state, row, position as f32);
            Ok((0..launches).try_for_each(launch)?)
        })
    };
    let first = step(1, 1)?;
    assert_finds(&first.compare(&step(1, 1)?), &[]);
    let expected = [
        (Kind::BakedPointer, true, "parameter 0"),
        (
            Kind::BakedOffset,
            true,
            "parameter 1 was 1024 bytes into its buffer, then 2048",
        ),
        (Kind::BakedScalar, true, "parameter 2"),
    ];
    assert_finds(&first.compare(&step(2, 1)?), &expected);
    assert_finds(
        &first.compare(&step(1, 2)?),
        &[(Kind::DifferentWork, true, "became kernel `blend`")],
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn child_graphs_are_read_with_their_order() -> Outcome {
    let rig = Rig::new()?;
    let (mut stream, x, mut state) = rig.native()?;
    let from = x.address();
    let graph = Graph::freeze(&mut stream, &mut state, |q, state| {
        let pass = |stream, y| Ok(rig.launch_blend(stream, from, y, 1.0)?);
        (0..2).try_for_each(|_| on_state(q, &mut state.y, pass))
    })?;
    let audit = unsafe { Audit::new(&rig.device, graph.raw_graph()) }?;
    assert_finds(&audit.report()?, &[]);
    drop(x);
    let freed = (Kind::FreedMemory, true, "(kernel `blend`): parameter 0");
    assert_finds(&audit.report()?, &[freed, freed]);
    Ok(())
}
