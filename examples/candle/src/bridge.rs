//! A candle model as the forward pass of cuda-replay's decode loop.

use candle_core::cuda::CudaDType;
use candle_core::{CudaDevice, DType, Device, Result, Storage, Tensor, bail};
use cuda_replay::bytemuck::Pod;
use cuda_replay::decode::Step;
use cuda_replay::{Error, Foreign, Queue, ViewMut};

use crate::model::{Model, Position, VOCABULARY};

/// The model, and the tensors through which each step goes in and out.
pub struct Bridge<'a> {
    model: &'a Model,
    device: CudaDevice,
    token: Tensor,
    position: Tensor,
    logits: Tensor,
}

impl<'a> Bridge<'a> {
    /// This overwrites the cache at position 0.
    pub fn new(model: &'a Model, device: &Device) -> Result<Self> {
        let bridge = Self {
            model,
            device: device.as_cuda_device()?.clone(),
            token: Tensor::zeros(1, DType::U32, device)?,
            position: Tensor::zeros(1, DType::U32, device)?,
            logits: Tensor::zeros((1, VOCABULARY), DType::F32, device)?,
        };
        // One eager pass leaves every stride on the device, where a capture can use it.
        bridge.pass()?;
        device.synchronize()?;
        Ok(bridge)
    }

    pub fn forward(&self, q: &mut Queue, step: Step) -> cuda_replay::Result<()> {
        let stream = self.device.cuda_stream().cu_stream().cast();
        // SAFETY: the tensors and the model outlive the decoder, which borrows `self`. The pass
        // goes to candle's stream, and depends on nothing but what is on the device.
        unsafe {
            q.copy(view(&self.token)?, step.tokens)?;
            q.copy(view(&self.position)?, step.positions.cast::<u32>()?)?;
            let pass = Foreign::new("candle").key(()).on(stream);
            q.foreign(pass, |_| self.pass().map_err(Error::other))?;
            q.copy(step.logits, view(&self.logits)?.as_view())
        }
    }

    fn pass(&self) -> Result<()> {
        // Without this guard, candle uploads strides from pageable memory.
        let _cached_strides = self.device.enable_cuda_graph_htod_cache();
        let logits = (self.model).forward(&self.token, Position::Device(&self.position))?;
        self.logits.slice_set(&logits, 0, 0)
    }
}

/// # Safety
/// The tensor is all of its storage, and outlives the work that uses the view.
unsafe fn view<T: CudaDType + Pod>(tensor: &Tensor) -> cuda_replay::Result<ViewMut<'_, T>> {
    let address = || match &*tensor.storage_and_layout().0 {
        Storage::Cuda(storage) => Ok(cuda_replay_cudarc::address(storage.as_cuda_slice::<T>()?)),
        _ => bail!("the tensor is not on a GPU"),
    };
    // SAFETY: the caller's promise.
    Ok(unsafe { ViewMut::from_raw(address().map_err(Error::other)?, tensor.elem_count()) })
}
