//! The same steps through cudarc, with event tracking off.

use std::sync::Arc;

use cuda_replay::{Device, Stream};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaModule, CudaSlice, CudaStream, LaunchConfig, PushKernelArg, sys,
};
use cudarc::nvrtc::Ptx;
use test_support::bench::median_gpu_us;
use test_support::kernels::step::Kernels;

use crate::Result;
use crate::workload::Workload;

pub struct Peer {
    pub stream: Arc<CudaStream>,
    pub module: Arc<CudaModule>,
}

impl Peer {
    pub fn new() -> Result<Self> {
        let context = CudaContext::new(0)?;
        // SAFETY: all of cudarc's work goes to one stream.
        unsafe { context.disable_event_tracking() };
        let module = context.load_module(Ptx::from_binary(Kernels::image().to_vec()))?;
        Ok(Self {
            stream: context.new_stream()?,
            module,
        })
    }

    pub fn load(&self, workload: &Workload) -> Result<Loaded> {
        Ok(Loaded {
            stream: self.stream.clone(),
            function: self.module.load_function(workload.work.plain.name())?,
            x: self.stream.alloc_zeros(workload.len)?,
        })
    }
}

pub fn config(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig {
        grid_dim: (blocks, 1, 1),
        block_dim: (threads, 1, 1),
        shared_mem_bytes: 0,
    }
}

/// A workload's kernel and memory.
pub struct Loaded {
    stream: Arc<CudaStream>,
    function: CudaFunction,
    x: CudaSlice<f32>,
}

impl Loaded {
    pub fn launch(&mut self, workload: &Workload, step: u32) -> Result {
        for operation in &workload.operations {
            let mut x = self.x.slice_mut(operation.range.clone());
            let (len, scalar) = (x.len() as u32, workload.scalar(operation, step));
            let mut launch = self.stream.launch_builder(&self.function);
            launch.arg(&mut x).arg(&len).arg(&scalar);
            // SAFETY: the length is the view's.
            unsafe { launch.launch(config(operation.blocks, workload.work.threads)) }?;
        }
        Ok(())
    }

    pub fn read_from(&self, start: usize) -> Result<Vec<f32>> {
        Ok(self.stream.clone_dtoh(&self.x.slice(start..))?)
    }

    /// The GPU's microseconds for one launch of the captured step.
    pub fn captured_us(
        &mut self,
        device: &Device,
        workload: &Workload,
        samples: usize,
    ) -> Result<f64> {
        self.stream
            .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        self.launch(workload, 0)?;
        let graph = self
            .stream
            .end_capture(sys::CUgraphInstantiate_flags(0))?
            .ok_or("nothing was captured")?;
        // SAFETY: the stream is of the primary context, and its capture is over.
        let mut stream = unsafe { Stream::from_raw(device, self.stream.cu_stream().cast()) }?;
        Ok(median_gpu_us(&mut stream, samples, |_| {
            graph.launch().map_err(cuda_replay::Error::other)
        })?)
    }
}
