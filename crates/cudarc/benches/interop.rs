//! The adapter's host time, and keyed foreign work beside a capture by hand.

use std::error::Error;
use std::sync::Arc;

use cuda_replay::{Foreign, Replayer, Stream};
use cuda_replay_cudarc::{ReplayStream, address};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg, sys,
};
use cudarc::nvrtc::Ptx;
use test_support::bench::{Bench, elapsed_us, median_of};
use test_support::kernels::interop::Kernels;

type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

const LAUNCHES: usize = 2900;
const CHANGING: usize = 45;
const LEN: u32 = 32 * 128;
const CONFIG: LaunchConfig = LaunchConfig {
    grid_dim: (32, 1, 1),
    block_dim: (128, 1, 1),
    shared_mem_bytes: 0,
};
const SAMPLES: usize = 31;

struct Engine {
    stream: Arc<CudaStream>,
    blend: CudaFunction,
    x: CudaSlice<f32>,
    y: CudaSlice<f32>,
}

/// The same calls on either kind of stream. `CHANGING` of the launches take `$position`.
macro_rules! launch {
    ($engine:expr, $stream:expr, $count:expr, $position:expr) => {
        (0..$count).try_for_each(|index| -> Outcome {
            let changes = index % 64 == 0 && index / 64 < CHANGING;
            let factor = if changes { $position } else { 1f32 };
            let mut launch = $stream.launch_builder(&$engine.blend);
            launch
                .arg(&$engine.x)
                .arg(&mut $engine.y)
                .arg(&factor)
                .arg(&LEN);
            // SAFETY: both slices have `LEN` elements.
            unsafe { launch.launch(CONFIG) }?;
            Ok(())
        })
    };
}

fn main() -> Outcome {
    let bench = Bench::from_args()?;
    let context = CudaContext::new(0)?;
    // SAFETY: each case waits for its work before the next begins.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;
    let module = context.load_module(Ptx::from_binary(Kernels::image().into()))?;
    let mut engine = Engine {
        blend: module.load_function("blend")?,
        x: stream.alloc_zeros(LEN as usize)?,
        y: stream.alloc_zeros(LEN as usize)?,
        stream,
    };
    host_time(&bench, &mut engine)?;
    for (launches, calls) in [(LAUNCHES, 1), (LAUNCHES, 290), (LAUNCHES, 2900), (64, 1)] {
        keyed(&bench, &mut engine, launches, calls)?;
    }
    Ok(())
}

/// The host's time in `step`, which is given a new position each time and starts on an idle GPU.
fn median_host_us(stream: &CudaStream, mut step: impl FnMut(f32) -> Outcome) -> Outcome<f64> {
    let mut position = 0.0;
    median_of(SAMPLES, || {
        position += 1.0;
        let us = elapsed_us(|| step(position))?;
        stream.synchronize()?;
        Ok(us)
    })
}

fn host_time(bench: &Bench, engine: &mut Engine) -> Outcome {
    let plain = engine.stream.clone();
    for (variant, trusts) in [("", false), ("/trusted", true)] {
        let case = format!("step/host/replayer/cudarc{variant}");
        if !bench.wants(&case) {
            continue;
        }
        let eager = median_host_us(&plain, |position| {
            launch!(engine, plain, LAUNCHES, position)
        })?;
        // SAFETY: there is no other stream, and the kernel writes only through `&mut`.
        let stream = unsafe {
            let stream = ReplayStream::new(plain.clone())?;
            if trusts {
                stream.trust_borrows();
            }
            stream
        };
        let us = median_host_us(&plain, |position| {
            stream.step(|| launch!(engine, stream, LAUNCHES, position))
        })?;
        bench.report(&case, us, "cudarc eager", Some(eager));
    }
    Ok(())
}

/// Time to completion of `launches` kernels, which `calls` keyed closures share.
fn keyed(bench: &Bench, engine: &mut Engine, launches: usize, calls: usize) -> Outcome {
    let case = format!("interop/keyed/k{launches}/calls{calls}");
    if !bench.wants(&case) {
        return Ok(());
    }
    let plain = engine.stream.clone();
    plain.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    launch!(engine, plain, launches, 1f32)?;
    let by_hand = plain
        .end_capture(sys::CUgraphInstantiate_flags(0))?
        .ok_or("no graph")?;
    let baseline = median_host_us(&plain, |_| {
        by_hand.launch()?;
        Ok(plain.synchronize()?)
    })?;

    let (mut stream, mut replayer) = (Stream::new(bench.device())?, Replayer::new());
    let us = median_host_us(&plain, |_| {
        replayer.run(&mut stream, |q| {
            (0..calls).try_for_each(|call| {
                let key = (call, address(&engine.x), address(&engine.y));
                let foreign = Foreign::new("layer").key(key).on(plain.cu_stream().cast());
                let mut work = |_| launch!(engine, plain, launches / calls, 1f32);
                // SAFETY: the key holds all that the work depends on.
                unsafe { q.foreign(foreign, |s| work(s).map_err(cuda_replay::Error::Other)) }
            })
        })?;
        Ok(stream.synchronize()?)
    })?;
    bench.report(&case, us, "captured by hand", Some(baseline));
    Ok(())
}
