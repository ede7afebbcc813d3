//! One stage of the pipeline.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, PushKernelArg};

use crate::model::{BLOCK, EXPERTS, Kernels, Layer, WIDTH, expert};

pub struct Stage {
    pub stream: Arc<CudaStream>,
    pub layers: Vec<Layer>,
    pub x: CudaSlice<f32>,
    kernels: Kernels,
}

impl Stage {
    pub fn new(context: &Arc<CudaContext>, layers: Range<usize>) -> Result<Self> {
        let stream = context.new_stream()?;
        let layers = layers.map(|index| Layer::new(&stream, index));
        Ok(Self {
            layers: layers.collect::<Result<_>>()?,
            x: stream.alloc_zeros(WIDTH)?,
            kernels: Kernels::load(&stream)?,
            stream,
        })
    }

    pub fn embed(&mut self, token: u32) -> Result<()> {
        let mut launch = self.stream.launch_builder(&self.kernels.embed);
        // SAFETY: here and below, every slice of floats has `WIDTH` elements.
        unsafe { launch.arg(&mut self.x).arg(&token).launch(BLOCK) }?;
        Ok(())
    }

    /// Runs the layers on `x`, and returns its largest element's index.
    pub fn forward(&mut self, position: u32) -> Result<u32> {
        let (stream, kernels, x) = (&self.stream, &self.kernels, &mut self.x);
        let choose = |x: &CudaSlice<f32>, choices: u32| -> Result<u32> {
            let mut choice = stream.alloc_zeros::<u32>(1)?;
            let mut launch = stream.launch_builder(&kernels.choose);
            // SAFETY: as above.
            unsafe { launch.arg(x).arg(&choices).arg(&mut choice).launch(BLOCK) }?;
            Ok(stream.clone_dtoh(&choice)?[0])
        };
        for layer in &mut self.layers {
            match layer {
                Layer::Recurrent {
                    weight,
                    state,
                    next,
                } => {
                    let mut gated = stream.alloc_zeros::<f32>(WIDTH)?;
                    // SAFETY: as above.
                    unsafe {
                        (stream.launch_builder(&kernels.gate))
                            .arg(&*x)
                            .arg(&*weight)
                            .arg(&mut gated)
                            .launch(BLOCK)?;
                        (stream.launch_builder(&kernels.scan))
                            .arg(&gated)
                            .arg(&*state)
                            .arg(&mut *next)
                            .arg(&mut *x)
                            .arg(&position)
                            .launch(BLOCK)?;
                    }
                    mem::swap(state, next);
                }
                Layer::Experts(weights) => {
                    let weight = &weights[choose(x, EXPERTS)? as usize];
                    expert(stream, x, weight)?;
                }
            }
        }
        choose(x, WIDTH as u32)
    }
}
