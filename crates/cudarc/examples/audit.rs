//! Audits a step that was captured by hand with cudarc, and finds a baked offset and a stale pointer.

use std::error::Error;

use cuda_replay::audit::Kind;
use cudarc::driver::{CudaContext, CudaSlice, LaunchConfig, PushKernelArg, sys};
use cudarc::nvrtc::Ptx;

const WIDTH: u32 = 1024;

fn main() -> Result<(), Box<dyn Error>> {
    // cudarc would panic where there is no driver.
    cuda_replay::Device::new(0)?;
    let context = CudaContext::new(0)?;
    // SAFETY: there is one stream.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;
    let image = test_support::kernels::interop::Kernels::image();
    let blend = context
        .load_module(Ptx::from_binary(image.into()))?
        .load_function("blend")?;
    let mut state = stream.alloc_zeros::<f32>(WIDTH as usize)?;
    let mut cache = stream.alloc_zeros::<f32>(16 * WIDTH as usize)?;

    let mut capture = |state: &CudaSlice<f32>, position: usize| -> Result<_, Box<dyn Error>> {
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let mut row = cache.slice_mut(position * WIDTH as usize..);
        let mut launch = stream.launch_builder(&blend);
        launch.arg(state).arg(&mut row).arg(&1f32).arg(&WIDTH);
        // SAFETY: the state and the row have `WIDTH` elements.
        unsafe { launch.launch(LaunchConfig::for_num_elems(WIDTH)) }?;
        let graph = stream
            .end_capture(sys::CUgraphInstantiate_flags(0))?
            .ok_or("no graph")?;
        // SAFETY: `blend` keeps its module loaded.
        Ok(unsafe { cuda_replay_cudarc::audit(&context, &graph) }?)
    };

    let first = capture(&state, 0)?;
    let baked = first.compare(&capture(&state, 1)?);
    println!("Step 0 against step 1:\n{baked}\n");
    assert_eq!(baked.of_kind(Kind::BakedOffset).count(), 1);

    // A new sequence gets new state, and the graph keeps the old address.
    drop(std::mem::replace(
        &mut state,
        stream.alloc_zeros(WIDTH as usize)?,
    ));
    let stale = first.report()?;
    println!("After a reset:\n{stale}");
    assert_eq!(stale.of_kind(Kind::FreedMemory).count(), 1);
    Ok(())
}
