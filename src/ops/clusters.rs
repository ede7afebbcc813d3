//! How many blocks share a row.

use super::kernels::select::{BLOCKS_PER_MULTIPROCESSOR, MAX_CLUSTER, THREADS, TILE, WARPS};
use super::{Logit, MAX_ROWS, Rows, require};
use crate::{Device, Kernel, LaunchConfig, Result};

/// The largest cluster that every GPU with clusters must run.
const PORTABLE_CLUSTER: u32 = 8;

/// Chooses the launch of kernels that give each row a cluster. No result depends on the choice.
#[derive(Clone, Copy, Debug)]
pub(super) struct Clusters {
    largest: u32,
    forced: Option<u32>,
    multiprocessors: usize,
}

impl Clusters {
    /// Prepares `kernels` for launches with up to `shared_memory` bytes.
    pub fn new(device: &Device, kernels: &[&Kernel], shared_memory: u32) -> Result<Self> {
        let properties = device.properties();
        let mut largest = if properties.clusters { MAX_CLUSTER } else { 1 };
        for kernel in kernels {
            kernel.allow_shared_memory(shared_memory)?;
            if largest > PORTABLE_CLUSTER {
                let config = launch(largest, 1, shared_memory);
                let fitting =
                    (kernel.allow_large_clusters()).and_then(|()| kernel.active_clusters(config));
                // A GPU that lacks such clusters says so with an error.
                if !matches!(fitting, Ok(1..)) {
                    largest = PORTABLE_CLUSTER;
                }
            }
        }
        Ok(Self {
            largest,
            forced: None,
            multiprocessors: properties.multiprocessors as usize,
        })
    }

    pub fn force(&mut self, blocks: u32) -> Result<()> {
        require!(
            blocks.is_power_of_two() && blocks <= MAX_CLUSTER,
            "blocks_per_row",
            "it is {blocks}, and must be a power of two up to {MAX_CLUSTER}"
        );
        self.forced = Some(blocks);
        Ok(())
    }

    pub fn config<T: Logit>(&self, rows: Rows<T>, shared_memory: u32) -> Result<LaunchConfig> {
        let count = rows.count();
        require!(
            count <= MAX_ROWS,
            "rows",
            "there are {count}, and one call takes at most {MAX_ROWS}"
        );
        let blocks = self
            .forced
            .unwrap_or_else(|| self.best(count, rows.width()));
        Ok(launch(
            blocks.min(self.largest),
            count as u32,
            shared_memory,
        ))
    }

    /// As many blocks as are resident at once, while each of their warps has a tile to read.
    fn best(&self, rows: usize, width: usize) -> u32 {
        let resident = self.multiprocessors * BLOCKS_PER_MULTIPROCESSOR as usize;
        let useful = width.div_ceil((WARPS * TILE) as usize);
        1 << (resident / rows.max(1)).min(useful).max(1).ilog2()
    }
}

fn launch(blocks: u32, rows: u32, shared_memory: u32) -> LaunchConfig {
    let config = LaunchConfig::new((blocks, rows), THREADS).shared_memory(shared_memory);
    match blocks {
        1 => config,
        _ => config.cluster(blocks),
    }
}
