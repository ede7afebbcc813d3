//! A step as data, which this crate, cudarc and the raw driver each launch in their own way.

use std::ops::Range;

use cuda_replay::driver::RawExec;
use cuda_replay::{Arg, Buffer, Device, Kernel, LaunchConfig, Queue, Result};
use test_support::kernels::step::Kernels;
use test_support::raw::{self, Edges, Launch};

/// The layers of the model. Each has one scalar that changes with the step.
pub const LAYERS: usize = 45;

/// A kernel that updates floats in place, and its twin that does not wait.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub waiting: &'a Kernel,
    pub plain: &'a Kernel,
    pub blocks: u32,
    pub threads: u32,
    pub len: usize,
    /// The bits of the last argument.
    pub scalar: u32,
}

impl<'a> Work<'a> {
    /// Next to nothing, on `blocks` blocks.
    pub fn tiny(kernels: &'a Kernels, blocks: u32) -> Self {
        Self {
            waiting: &kernels.bump,
            plain: &kernels.bump_plain,
            blocks,
            threads: 128,
            len: 128 * blocks as usize,
            scalar: 1f32.to_bits(),
        }
    }
}

pub struct Operation {
    pub range: Range<usize>,
    pub blocks: u32,
    /// Operations of one stage are independent.
    stage: usize,
    changes: bool,
}

pub struct Workload<'a> {
    pub work: Work<'a>,
    pub operations: Vec<Operation>,
    /// The floats that the operations range over.
    pub len: usize,
}

impl<'a> Workload<'a> {
    /// Each kernel needs the last.
    pub fn chain(work: Work<'a>, count: usize) -> Self {
        Self::branches(work, 1, count)
    }

    /// Groups of `width` independent kernels, each followed by one kernel over all their data.
    pub fn branches(work: Work<'a>, width: usize, count: usize) -> Self {
        let layer = count.div_ceil(LAYERS);
        let operation = |index: usize| {
            let (group, lane) = (index / (width + 1), index % (width + 1));
            let lanes = if lane == width {
                0..width
            } else {
                lane..lane + 1
            };
            Operation {
                range: lanes.start * work.len..lanes.end * work.len,
                blocks: work.blocks * lanes.len() as u32,
                stage: 2 * group + lane / width,
                changes: index.is_multiple_of(layer),
            }
        };
        Self {
            work,
            operations: (0..count).map(operation).collect(),
            len: width * work.len,
        }
    }

    pub fn scalar(&self, operation: &Operation, step: u32) -> u32 {
        self.work.scalar + if operation.changes { step } else { 0 }
    }

    pub fn queue(&self, q: &mut Queue, x: &mut Buffer<f32>, step: u32) -> Result<()> {
        self.operations.iter().try_for_each(|operation| {
            let config = LaunchConfig::new(operation.blocks, self.work.threads);
            let scalar = self.scalar(operation, step);
            let arguments = [
                Arg::writes(x.slice_mut(operation.range.clone())),
                Arg::value(&scalar),
            ];
            // SAFETY: the kernel stays inside its view.
            unsafe { q.launch(self.work.waiting, config, &arguments) }
        })
    }

    /// The launches of step 0 over `x`, by stage, with the kernel that suits `edges`.
    pub fn stages(&self, x: &Buffer<f32>, edges: Edges) -> Vec<Vec<Launch<'a>>> {
        let Work {
            waiting,
            plain,
            threads,
            scalar,
            ..
        } = self.work;
        let launch = |operation: &Operation| {
            let (view, blocks) = (x.slice(operation.range.clone()), operation.blocks);
            let launch = match edges {
                Edges::Ordinary => Launch::new(plain, blocks, threads)
                    .value(view.address())
                    .value(view.len() as u32),
                Edges::Programmatic => {
                    Launch::new(waiting, blocks, threads).view(view.address(), view.len())
                }
            };
            launch.value(scalar)
        };
        let stages = self.operations.chunk_by(|a, b| a.stage == b.stage);
        stages
            .map(|stage| stage.iter().map(launch).collect())
            .collect()
    }

    /// Step 0 as a graph built by hand.
    ///
    /// # Safety
    /// `x` must outlive the graph's launches.
    pub unsafe fn raw_graph(
        &self,
        device: &Device,
        x: &Buffer<f32>,
        edges: Edges,
    ) -> Result<RawExec> {
        // SAFETY: the arguments are the kernel's, and the caller keeps the memory.
        unsafe { raw::graph(device, edges, self.stages(x, edges)) }
    }
}
