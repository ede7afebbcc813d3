//! A cudarc engine's calls, recorded.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cuda_replay::{Foreign, Result};
use cuda_replay_cudarc::{ReplayStream, address, view, view_mut};
use cudarc::driver::{CudaContext, CudaSlice};

use crate::rig::*;

pub fn blend(
    rig: &Rig,
    stream: &ReplayStream,
    x: &CudaSlice<f32>,
    y: &mut CudaSlice<f32>,
    a: f32,
) -> Result<()> {
    let mut launch = stream.launch_builder(&rig.blend);
    unsafe { launch.arg(x).arg(y).arg(&a).arg(COUNT).launch(GRID) }
}

/// Uses every recorded call, and returns what it read back.
fn whole_step(
    rig: &Rig,
    stream: &ReplayStream,
    [state, next]: &mut [CudaSlice<f32>; 2],
    cache: &mut CudaSlice<f32>,
    position: usize,
) -> Result<Vec<f32>> {
    let input = stream.temporary_from(&vec![position as f32; LEN])?;
    let mut sum = stream.temporary_zeros::<f32>(LEN)?;
    blend(rig, stream, &input, &mut sum, 0.25)?;
    drop(input);
    blend(rig, stream, state, &mut sum, position as f32 / 64.0)?;
    stream.memcpy_dtod(&sum, next)?;
    mem::swap(state, next);

    let mut read = stream.clone_dtoh(&state.slice(..1))?;
    let (from, mut row) = (state.slice(..), cache.slice_mut(position % 4 * LEN..));
    let mut launch = stream.launch_builder(&rig.blend);
    unsafe {
        launch
            .arg(&from)
            .arg(&mut row)
            .arg(&read[0])
            .arg(&LEN)
            .launch_cooperative(GRID)
    }?;
    let key = (address(&sum), address(next));
    unsafe {
        stream.foreign(Foreign::new("blend").key(key), || {
            blend(rig, stream, &sum, next, 2.0)
        })
    }?;
    stream.queue(|q| unsafe {
        q.copy(view_mut(&mut cache.slice_mut(..1)), view(&next.slice(..1)))
    })?;
    stream.synchronize()?;
    read.resize(1 + cache.len(), 0.0);
    stream.memcpy_dtoh(cache, &mut read[1..])?;
    Ok(read)
}

#[test]
#[ignore = "needs a GPU"]
fn steps_equal_plain_cudarc_on_every_kind_of_stream() -> Outcome {
    let rig = Rig::new()?;
    let run = |stream: &ReplayStream, in_steps: bool| -> Outcome<Vec<Vec<f32>>> {
        let mut states = [stream.alloc_zeros(LEN)?, stream.alloc_zeros(LEN)?];
        let mut cache = stream.alloc_zeros(4 * LEN)?;
        let reads = (0..32).map(|position| {
            let mut step = || whole_step(&rig, stream, &mut states, &mut cache, position);
            if in_steps { stream.step(step) } else { step() }
        });
        Ok(reads.collect::<Result<_>>()?)
    };
    let context = &rig.context;
    for inner in [
        context.new_stream()?,
        context.default_stream(),
        context.per_thread_stream(),
    ] {
        for trusts in [false, true] {
            let stream = unsafe { ReplayStream::new(inner.clone()) }?;
            if trusts {
                unsafe { stream.trust_borrows() };
            }
            let plain = run(&stream, false)?;
            assert_eq!(stream.stats().steps, 0);
            assert_eq!(run(&stream, true)?, plain, "{inner:?}");
            let stats = stream.stats();
            assert!(stats.hits + stats.patches > 32, "{stats:?}");
        }
    }
    Ok(())
}

/// A kernel writes `x` through a shared reference, which cudarc allows, and another reads it.
fn write_through_shared(
    rig: &Rig,
    stream: &ReplayStream,
    x: &CudaSlice<f32>,
    y: &mut CudaSlice<f32>,
    value: f32,
) -> Outcome {
    let fill = rig.module.load_function("late_fill")?;
    unsafe {
        stream
            .launch_builder(&fill)
            .arg(x)
            .arg(&value)
            .arg(COUNT)
            .launch(GRID)
    }?;
    Ok(blend(rig, stream, x, y, 1.0)?)
}

#[test]
#[ignore = "needs a GPU"]
fn program_order_holds_until_borrows_are_trusted() -> Outcome {
    let rig = Rig::new()?;
    for trusts in [false, true] {
        let stream = rig.replay_stream()?;
        if trusts {
            unsafe { stream.trust_borrows() };
        }
        let (x, mut y) = (stream.alloc_zeros(LEN)?, stream.alloc_zeros(LEN)?);
        let values = (1..=8).map(|value| value as f32);
        for value in values.clone() {
            stream.step(|| write_through_shared(&rig, &stream, &x, &mut y, value))?;
        }
        // The trusting run breaks its promise, and is the control that shows the race.
        assert_eq!(stream.clone_dtoh(&y)? == blended(values), !trusts);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn checking_finds_a_write_through_a_shared_reference() -> Outcome {
    let rig = Rig::new()?;
    let stream = rig.replay_stream()?;
    unsafe { stream.trust_borrows() };
    let (x, mut y) = (stream.alloc_zeros(LEN)?, stream.alloc_zeros(LEN)?);
    stream.check(|| blend(&rig, &stream, &x, &mut y, 1.0))?;
    let checked = stream.check(|| write_through_shared(&rig, &stream, &x, &mut y, 1.0));
    assert_fails(checked, &["late_fill"]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_vouched_function_gets_programmatic_edges() -> Outcome {
    let rig = Rig::new()?;
    let stream = rig.replay_stream()?;
    unsafe { stream.trust_borrows() };
    let (x, mut y) = (stream.clone_htod(&[1.0; LEN])?, stream.alloc_zeros(LEN)?);
    let mut programmatic_edges = || -> Result<usize> {
        for _ in 0..3 {
            stream.step(|| (0..4).try_for_each(|_| blend(&rig, &stream, &x, &mut y, 1.0)))?;
        }
        Ok(stream
            .explain()
            .edges()
            .iter()
            .filter(|edge| edge.programmatic)
            .count())
    };
    assert_eq!(programmatic_edges()?, 0);
    unsafe { stream.assume_waits(&rig.blend) }?;
    let has_them = rig.device.properties().compute_capability >= (9, 0);
    assert_eq!(programmatic_edges()?, if has_them { 3 } else { 0 });
    assert_eq!(stream.clone_dtoh(&y)?, blended([1.0; 24]));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn what_precedes_an_error_or_a_panic_still_runs() -> Outcome {
    let rig = Rig::new()?;
    let stream = rig.replay_stream()?;
    let (x, mut y) = (stream.clone_htod(&[1.0; LEN])?, stream.alloc_zeros(LEN)?);
    let failed = stream.step(|| -> Outcome {
        blend(&rig, &stream, &x, &mut y, 1.0)?;
        Err("the engine's own".into())
    });
    assert_fails(failed, &["the engine's own"]);
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        stream.step(|| -> Result<()> {
            blend(&rig, &stream, &x, &mut y, 2.0)?;
            panic!("in mid-step")
        })
    }));
    assert!(panicked.is_err());
    stream.step(|| stream.step(|| blend(&rig, &stream, &x, &mut y, 3.0)))?;
    assert_eq!(stream.clone_dtoh(&y)?, blended([1.0, 2.0, 3.0]));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_temporary_may_outlive_its_step_and_its_stream() -> Outcome {
    let rig = Rig::new()?;
    let stream = rig.replay_stream()?;
    let plain = (*stream).clone();
    let kept: Vec<_> = (0..4)
        .map(|value| stream.step(|| stream.temporary_from(&[value; LEN])))
        .collect::<Result<_>>()?;
    drop(stream);
    for (value, temporary) in (0..).zip(&kept) {
        assert_eq!(plain.clone_dtoh(temporary)?, [value; LEN]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn wrong_arguments_and_event_tracking_are_refused() -> Outcome {
    let rig = Rig::new()?;
    let stream = rig.replay_stream()?;
    let mut y = stream.alloc_zeros::<f32>(LEN)?;
    let too_few = || unsafe { stream.launch_builder(&rig.blend).arg(&mut y).launch(GRID) };
    assert_fails(stream.step(too_few), &["blend"]);
    let too_short = || {
        let mut launch = stream.launch_builder(&rig.blend);
        unsafe {
            launch
                .arg(&0u32)
                .arg(&mut y)
                .arg(&1f32)
                .arg(COUNT)
                .launch(GRID)
        }
    };
    assert_fails(stream.step(too_short), &["blend", "bytes"]);

    let tracking = CudaContext::new(0)?.new_stream()?;
    let refused = unsafe { ReplayStream::new(tracking) }.map(drop);
    assert_fails(refused, &["disable_event_tracking"]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn threads_step_their_own_streams_at_once() -> Outcome {
    let rig = Rig::new()?;
    let decode = || -> Outcome<Vec<f32>> {
        let stream = rig.replay_stream()?;
        let mut states = [stream.alloc_zeros(LEN)?, stream.alloc_zeros(LEN)?];
        let mut cache = stream.alloc_zeros(4 * LEN)?;
        let mut step = |at| stream.step(|| whole_step(&rig, &stream, &mut states, &mut cache, at));
        Ok((0..24).map(&mut step).collect::<Result<Vec<_>>>()?.concat())
    };
    let alone = decode()?;
    std::thread::scope(|scope| {
        for thread in [(); 4].map(|()| scope.spawn(decode)) {
            assert_eq!(thread.join().unwrap()?, alone);
        }
        Ok(())
    })
}
