//! What the tests share.

use std::fmt::Debug;
use std::sync::Arc;

use cuda_replay::sys::CUstream;
use cuda_replay::{
    Buffer, Condition, Device, Error, Graph, Queue, Replayer, Result, Stream, carried,
};
use cuda_replay_cudarc::ReplayStream;
use cudarc::driver::{
    CudaContext, CudaFunction, CudaModule, CudaStream, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;
use test_support::kernels::interop::Kernels;

pub type Outcome<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub const LEN: usize = 256;
pub const COUNT: &u32 = &(LEN as u32);
pub const GRID: LaunchConfig = LaunchConfig {
    grid_dim: (1, 1, 1),
    block_dim: (LEN as u32, 1, 1),
    shared_mem_bytes: 0,
};

pub struct Rig {
    pub context: Arc<CudaContext>,
    pub device: Device,
    pub module: Arc<CudaModule>,
    pub blend: CudaFunction,
}

carried! {
    pub struct State {
        pub y: Buffer<f32>,
        pub go: Condition,
    }
}

impl Rig {
    pub fn new() -> Outcome<Self> {
        let device = Device::new(0)?;
        let context = CudaContext::new(0)?;
        unsafe { context.disable_event_tracking() };
        let module = context.load_module(Ptx::from_binary(Kernels::image().into()))?;
        let blend = module.load_function("blend")?;
        Ok(Self {
            context,
            device,
            module,
            blend,
        })
    }

    pub fn replay_stream(&self) -> Outcome<ReplayStream> {
        Ok(unsafe { ReplayStream::new(self.context.new_stream()?) }?)
    }

    pub fn wrap(&self, stream: CUstream) -> Arc<CudaStream> {
        unsafe { self.context.wrap_borrowed_stream(stream.cast()) }
    }

    /// Launches `blend` as a C launcher would, from addresses.
    pub fn launch_blend(&self, stream: CUstream, x: u64, y: u64, a: f32) -> Result<()> {
        let stream = self.wrap(stream);
        let mut launch = stream.launch_builder(&self.blend);
        unsafe { launch.arg(&x).arg(&y).arg(&a).arg(COUNT).launch(GRID) }.map_err(Error::other)?;
        Ok(())
    }

    /// A stream, a buffer of ones, and a state of zeros.
    pub fn native(&self) -> Outcome<(Stream, Buffer<f32>, State)> {
        let mut stream = Stream::new(&self.device)?;
        let ones = stream.upload(&[1.0; LEN])?;
        let state = State::new(&mut stream)?;
        Ok((stream, ones, state))
    }
}

impl State {
    pub fn new(stream: &mut Stream) -> Result<Self> {
        let (y, go) = (stream.zeros(LEN)?, Condition::new(stream, 1)?);
        Ok(Self { y, go })
    }

    /// Queues a device loop of `trips` trips.
    pub fn repeat(
        &mut self,
        q: &mut Queue,
        trips: u32,
        body: impl Fn(&mut Queue, &mut Buffer<f32>) -> Result<()>,
    ) -> Result<()> {
        q.repeat_while(
            trips,
            self,
            |state| &mut state.go,
            |q, state| {
                body(q, &mut state.y)?;
                state.go.set(q, 1)
            },
        )
    }
}

/// Checks that `body` gives the bits of twelve eager calls as Replayer steps, as device loops in
/// Replayer steps, and as a frozen device loop.
pub fn assert_same_every_way(
    stream: &mut Stream,
    body: impl Fn(&mut Queue, &mut Buffer<f32>) -> Result<()>,
) -> Outcome<Vec<f32>> {
    let mut results = Vec::new();
    // Eager comes last, so that a library's first call is made inside a recording.
    for way in ["frozen loop", "steps", "loops in steps", "eager"] {
        let (mut state, mut replayer) = (State::new(stream)?, Replayer::new());
        match way {
            "frozen loop" => {
                let mut graph = Graph::freeze(stream, &mut state, |q, s| s.repeat(q, 6, &body))?;
                (0..2).try_for_each(|_| graph.launch(stream, &mut state))?;
            }
            "steps" => (0..12).try_for_each(|_| replayer.run(stream, |q| body(q, &mut state.y)))?,
            "loops in steps" => {
                (0..4).try_for_each(|_| replayer.run(stream, |q| state.repeat(q, 3, &body)))?;
            }
            _ => (0..12).try_for_each(|_| body(&mut stream.queue(), &mut state.y))?,
        }
        let stats = replayer.stats();
        assert!(stats.steps == 0 || stats.hits > 0, "{way}: {stats:?}");
        assert_eq!(stats.fallbacks.host_loop, 0, "{way}");
        results.push((way, stream.read(&state.y)?));
    }
    let (_, eager) = results.pop().expect("there are four ways");
    for (way, result) in results {
        assert_eq!(result, eager, "{way}");
    }
    Ok(eager)
}

/// What `blend` leaves after a launch with each factor, from zeros and ones.
pub fn blended(factors: impl IntoIterator<Item = f32>) -> Vec<f32> {
    vec![factors.into_iter().fold(0.0, |y, a| 0.5 * y + a); LEN]
}

#[track_caller]
pub fn assert_fails<T: Debug, E: ToString>(result: std::result::Result<T, E>, parts: &[&str]) {
    let message = result.map_err(|error| error.to_string()).unwrap_err();
    for part in parts {
        assert!(message.contains(part), "no `{part}` in: {message}");
    }
}
