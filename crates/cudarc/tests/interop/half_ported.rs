//! Calls that were left on cudarc's own stream inside a step fail it, and are never reordered.

use std::sync::Arc;

use cuda_replay_cudarc::{ReplayStream, address};
use cudarc::driver::{CudaSlice, CudaStream};

use crate::adapter::blend;
use crate::rig::*;

/// Runs `stray` between two recorded launches, and ignores its own result, as a destructor does.
fn assert_caught(
    mut stray: impl FnMut(&Rig, &Arc<CudaStream>, &CudaSlice<f32>, CudaSlice<f32>) -> Outcome,
    parts: &[&str],
) -> Outcome {
    let rig = Rig::new()?;
    let context = &rig.context;
    for plain in [
        context.new_stream()?,
        context.per_thread_stream(),
        context.default_stream(),
    ] {
        let stream = unsafe { ReplayStream::new(plain.clone()) }?;
        let (x, mut y) = (plain.clone_htod(&[1.0; LEN])?, plain.alloc_zeros(LEN)?);
        let spare = plain.alloc_zeros(LEN)?;
        let step = stream.step(|| {
            blend(&rig, &stream, &x, &mut y, 1.0)?;
            let _ = stray(&rig, &plain, &y, spare);
            blend(&rig, &stream, &x, &mut y, 2.0)
        });
        // The default stream refuses the call outright, so there is no node to name.
        let parts = if plain.cu_stream().is_null() {
            &[]
        } else {
            parts
        };
        assert_fails(step, &[&["half-ported step"], parts].concat());

        stream.step(|| blend(&rig, &stream, &x, &mut y, 3.0))?;
        assert_eq!(plain.clone_dtoh(&y)?, blended([1.0, 2.0, 3.0]));
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_stray_launch_is_an_error_that_names_its_kernel() -> Outcome {
    assert_caught(
        |rig, plain, y, spare| {
            let spare = spare.leak();
            Ok(rig.launch_blend(plain.cu_stream().cast(), address(y), spare, 1.0)?)
        },
        &["kernel `blend`"],
    )
}

#[test]
#[ignore = "needs a GPU"]
fn a_stray_read_back_or_synchronization_is_an_error() -> Outcome {
    assert_caught(
        |_, plain, y, spare| {
            spare.leak();
            Ok(plain.memcpy_dtoh(y, &mut [0.0; LEN])?)
        },
        &["a copy"],
    )?;
    assert_caught(
        |_, plain, _, spare| {
            spare.leak();
            Ok(plain.synchronize()?)
        },
        &["synchronized"],
    )
}

#[test]
#[ignore = "needs a GPU"]
fn a_stray_allocation_or_drop_is_an_error() -> Outcome {
    assert_caught(|_, _, _, _dropped| Ok(()), &["dropped", "temporary"])?;
    assert_caught(
        |_, plain, _, spare| {
            spare.leak();
            Ok(plain.alloc_zeros::<f32>(LEN).map(drop)?)
        },
        &["an allocation", "temporary"],
    )
}

#[test]
#[ignore = "needs a GPU"]
fn nothing_is_read_back_after_a_stray_call() -> Outcome {
    let rig = Rig::new()?;
    let stream = rig.replay_stream()?;
    let mut y = stream.clone_htod(&[1f32; LEN])?;
    let step = stream.step(|| -> Outcome {
        (*stream).memset_zeros(&mut y)?;
        assert_fails(stream.clone_dtoh(&y), &["a fill"]);
        Ok(())
    });
    assert_fails(step, &["a fill"]);
    Ok(())
}
