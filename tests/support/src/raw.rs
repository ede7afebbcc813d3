//! Launches and graphs made by hand, with none of the library's ordering: the controls of the race
//! tests, and the baselines of the benchmarks.

use std::ffi::c_void;
use std::ptr;

use cuda_replay::driver::{RawExec, RawGraph};
use cuda_replay::{Device, Kernel, LaunchConfig, Result, sys};

/// A kernel with its grid and its arguments.
pub struct Launch<'a> {
    kernel: &'a Kernel,
    blocks: u32,
    threads: u32,
    /// Each argument in the low bytes of a slot that fits any.
    arguments: Vec<[u64; 2]>,
}

impl<'a> Launch<'a> {
    /// A launch with no arguments yet.
    pub fn new(kernel: &'a Kernel, blocks: u32, threads: u32) -> Self {
        Self {
            kernel,
            blocks,
            threads,
            arguments: Vec::new(),
        }
    }

    /// Appends an integer, an address, or the bits of a float.
    pub fn value(mut self, value: impl Into<u64>) -> Self {
        self.arguments.push([value.into(), 0]);
        self
    }

    /// Appends an `In`, `Out` or `Const` argument.
    pub fn view(mut self, address: u64, len: usize) -> Self {
        self.arguments.push([address, len as u64]);
        self
    }

    /// Launches on `stream`.
    ///
    /// # Safety
    /// The arguments must be the kernel's, and their memory must outlive the launch.
    pub unsafe fn on(&self, stream: sys::CUstream) -> Result<()> {
        let config = LaunchConfig::new(self.blocks, self.threads);
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.kernel.launch_raw(stream, config, &mut self.pointers()) }
    }

    fn pointers(&self) -> Vec<*mut c_void> {
        self.arguments
            .iter()
            .map(|slot| slot.as_ptr().cast_mut().cast())
            .collect()
    }
}

/// How a node follows the nodes before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edges {
    /// It starts when they have finished.
    Ordinary,
    /// It starts when they have triggered.
    Programmatic,
}

/// Builds a graph of stages. A stage's launches run side by side, after all of the stage before.
///
/// # Safety
/// The arguments must be the kernels', and their memory must outlive every launch of the graph.
pub unsafe fn graph<'a>(
    device: &Device,
    edges: Edges,
    stages: impl IntoIterator<Item = Vec<Launch<'a>>>,
) -> Result<RawExec> {
    let (driver, graph) = (device.bind()?, RawGraph::new(device)?);
    let mut edge = sys::CUgraphEdgeData::default();
    if edges == Edges::Programmatic {
        edge.from_port = sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8;
        edge.type_ = sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.0 as u8;
    }
    let mut before = Vec::new();
    for stage in stages {
        let mut nodes = Vec::new();
        for launch in stage {
            let mut pointers = launch.pointers();
            let parameters = sys::CUDA_KERNEL_NODE_PARAMS {
                func: launch.kernel.raw(),
                gridDimX: launch.blocks,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: launch.threads,
                blockDimY: 1,
                blockDimZ: 1,
                kernelParams: pointers.as_mut_ptr(),
                ..Default::default()
            };
            let mut node = ptr::null_mut();
            // SAFETY: the driver copies the arguments, which the caller vouches for, and every
            // node belongs to this graph.
            unsafe {
                driver.cuGraphAddKernelNode_v2(
                    &mut node,
                    graph.raw(),
                    ptr::null(),
                    0,
                    &parameters,
                )?;
                for from in &before {
                    driver.cuGraphAddDependencies_v2(graph.raw(), from, &node, &edge, 1)?;
                }
            }
            nodes.push(node);
        }
        before = nodes;
    }
    graph.instantiate()
}
