//! The weights, state and kernels, which the move to the Replayer leaves alone.

use std::mem;
use std::sync::Arc;

use anyhow::{Result, ensure};
use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, DevicePtr, LaunchConfig};
use cudarc::nvrtc::Ptx;

pub const WIDTH: usize = 256;
pub const EXPERTS: u32 = 2;
pub const BLOCK: LaunchConfig = LaunchConfig {
    grid_dim: (1, 1, 1),
    block_dim: (WIDTH as u32, 1, 1),
    shared_mem_bytes: 0,
};

pub enum Layer {
    Recurrent {
        weight: CudaSlice<f32>,
        state: CudaSlice<f32>,
        next: CudaSlice<f32>,
    },
    /// The host reads the router's choice, and launches that expert.
    Experts(Vec<CudaSlice<f32>>),
}

pub struct Kernels {
    pub embed: CudaFunction,
    pub gate: CudaFunction,
    pub scan: CudaFunction,
    pub choose: CudaFunction,
}

impl Kernels {
    pub fn load(stream: &CudaStream) -> Result<Self> {
        let ptx = Ptx::from_src(include_str!(concat!(env!("OUT_DIR"), "/layers.ptx")));
        let module = stream.context().load_module(ptx)?;
        Ok(Self {
            embed: module.load_function("embed")?,
            gate: module.load_function("gate")?,
            scan: module.load_function("scan")?,
            choose: module.load_function("choose")?,
        })
    }
}

impl Layer {
    pub fn new(stream: &Arc<CudaStream>, index: usize) -> Result<Self> {
        let weights = |salt: u32| {
            let value = |i| ((index * WIDTH + i) as f32 * (1.3 + salt as f32)).sin();
            stream.clone_htod(&(0..WIDTH).map(value).collect::<Vec<_>>())
        };
        Ok(match index % 4 {
            3 => Self::Experts((0..EXPERTS).map(weights).collect::<Result<_, _>>()?),
            _ => Self::Recurrent {
                weight: weights(0)?,
                state: stream.alloc_zeros(WIDTH)?,
                next: stream.alloc_zeros(WIDTH)?,
            },
        })
    }

    /// Takes the last step back.
    pub fn roll_back(&mut self) {
        if let Self::Recurrent { state, next, .. } = self {
            mem::swap(state, next);
        }
    }

    /// Moves the state to new memory, as when a sequence changes its slot in a batch.
    pub fn reseat(&mut self) -> Result<()> {
        if let Self::Recurrent { state, next, .. } = self {
            (*state, *next) = (state.try_clone()?, next.try_clone()?);
        }
        Ok(())
    }
}

pub fn expert(stream: &CudaStream, x: &mut CudaSlice<f32>, weight: &CudaSlice<f32>) -> Result<()> {
    unsafe extern "C" {
        fn launch_expert(x: u64, weight: u64, width: u32, stream: CUstream) -> i32;
    }
    let (x, weight) = (x.device_ptr(stream).0, weight.device_ptr(stream).0);
    // SAFETY: both slices have `WIDTH` elements.
    let status = unsafe { launch_expert(x, weight, WIDTH as u32, stream.cu_stream()) };
    ensure!(status == 0, "launch_expert failed with {status}");
    Ok(())
}
