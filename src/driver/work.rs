//! The work that can be either submitted to a stream or made a graph node.

use std::ffi::c_void;

use smallvec::SmallVec;

use super::{Device, Kernel, LaunchConfig, Stream};
use crate::Result;
use crate::sys::{self, CUgraphNodeType, CUlaunchAttributeID};

#[derive(Clone, Copy)]
pub(crate) enum Work<'a> {
    Launch {
        kernel: &'a Kernel,
        config: LaunchConfig,
        /// What [`Kernel::pack`] wrote.
        arguments: &'a [u64],
    },
    Copy {
        to: u64,
        from: u64,
        bytes: usize,
    },
    /// `count` units of 1, 2 or 4 bytes.
    Fill {
        to: u64,
        value: u32,
        unit: u8,
        count: usize,
    },
}

impl Work<'_> {
    /// # Safety
    /// The stream may touch all the memory that the work names, until the work is done.
    pub(crate) unsafe fn run(self, stream: &Stream) -> Result<()> {
        let (device, raw) = (stream.device(), stream.raw());
        // SAFETY: the stream is live, and the caller vouches for the memory.
        unsafe {
            match self {
                Self::Launch {
                    kernel,
                    config,
                    arguments,
                } => {
                    kernel.launch_raw(raw, config, &mut pointers(kernel, arguments))?;
                }
                Self::Copy { to, from, bytes } => {
                    device.bind()?.cuMemcpyAsync(to, from, bytes, raw)?
                }
                Self::Fill {
                    to,
                    value,
                    unit,
                    count,
                } => match (device.bind()?, unit) {
                    (driver, 1) => driver.cuMemsetD8Async(to, value as u8, count, raw)?,
                    (driver, 2) => driver.cuMemsetD16Async(to, value as u16, count, raw)?,
                    (driver, _) => driver.cuMemsetD32Async(to, value, count, raw)?,
                },
            }
        }
        Ok(())
    }

    /// Calls `take` with the work as a node's parameters, which are valid for that call.
    pub(super) fn with_node_params<T>(
        self,
        device: &Device,
        take: impl FnOnce(&mut sys::CUgraphNodeParams) -> Result<T>,
    ) -> Result<T> {
        let mut node = sys::CUgraphNodeParams::default();
        let members = &mut node.__bindgen_anon_1;
        match self {
            Self::Launch {
                kernel,
                config,
                arguments,
            } => {
                let mut pointers = pointers(kernel, arguments);
                // SAFETY: the union is all zeros, which every member allows.
                let launch = unsafe { &mut members.kernel };
                launch.func = kernel.raw();
                [launch.gridDimX, launch.gridDimY, launch.gridDimZ] = config.grid;
                [launch.blockDimX, launch.blockDimY, launch.blockDimZ] = config.block;
                launch.sharedMemBytes = config.shared_memory;
                launch.kernelParams = pointers.as_mut_ptr();
                node.type_ = CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL;
                return take(&mut node).map_err(|error| kernel.blame(&config, error));
            }
            Self::Copy { to, from, bytes } => {
                // SAFETY: as above.
                let memcpy = unsafe { &mut members.memcpy };
                memcpy.copyCtx = device.raw_context();
                let (copy, unified) = (
                    &mut memcpy.copyParams,
                    sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
                );
                (copy.srcMemoryType, copy.srcDevice) = (unified, from);
                (copy.dstMemoryType, copy.dstDevice) = (unified, to);
                (copy.WidthInBytes, copy.Height, copy.Depth) = (bytes, 1, 1);
                node.type_ = CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY;
            }
            Self::Fill {
                to,
                value,
                unit,
                count,
            } => {
                // SAFETY: as above.
                let memset = unsafe { &mut members.memset };
                (memset.dst, memset.value, memset.elementSize) = (to, value, unit.into());
                (memset.width, memset.height, memset.ctx) = (count, 1, device.raw_context());
                node.type_ = CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET;
            }
        }
        take(&mut node)
    }
}

fn pointers(kernel: &Kernel, arguments: &[u64]) -> SmallVec<[*mut c_void; 32]> {
    let pointer = |words: &[u64]| words.as_ptr().cast_mut().cast();
    kernel.unpack(arguments).map(pointer).collect()
}

pub(super) fn launch_attributes(config: &LaunchConfig) -> SmallVec<[sys::CUlaunchAttribute; 2]> {
    let with_id = |id| sys::CUlaunchAttribute {
        id,
        ..Default::default()
    };
    let mut attributes = SmallVec::new();
    if config.attributes.cluster != [0; 3] {
        let mut attribute = with_id(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
        // SAFETY: the union is all zeros, which every member allows.
        let size = unsafe { &mut attribute.value.clusterDim };
        [size.x, size.y, size.z] = config.attributes.cluster.map(u32::from);
        attributes.push(attribute);
    }
    if config.attributes.cooperative {
        let mut attribute = with_id(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
        attribute.value.cooperative = 1;
        attributes.push(attribute);
    }
    attributes
}

/// Calls `take` with the driver's form of `config`, which is valid for that call.
pub(super) fn with_launch_config<T>(
    config: &LaunchConfig,
    stream: sys::CUstream,
    take: impl FnOnce(&sys::CUlaunchConfig) -> T,
) -> T {
    let mut attributes = launch_attributes(config);
    let mut raw = sys::CUlaunchConfig {
        sharedMemBytes: config.shared_memory,
        hStream: stream,
        numAttrs: attributes.len() as u32,
        attrs: attributes.as_mut_ptr(),
        ..Default::default()
    };
    [raw.gridDimX, raw.gridDimY, raw.gridDimZ] = config.grid;
    [raw.blockDimX, raw.blockDimY, raw.blockDimZ] = config.block;
    take(&raw)
}
