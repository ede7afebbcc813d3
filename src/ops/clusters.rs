//! How many blocks share a row.

use super::kernels::select::{
    LANES, MAX_CLUSTER, MAX_SPANS, SELECT_SHARED_BYTES, SHORT_SLICE, STRIPES, THREADS, TILE,
    TILE_SHARED_BYTES,
};
use super::{Logit, MAX_ROWS, MAX_WIDTH, Rows, require};
use crate::{Device, Kernel, LaunchConfig, Result};

/// The largest cluster that every GPU with clusters must run.
const PORTABLE_CLUSTER: u32 = 8;

/// A block with fewer elements than this costs more in messages than it saves in reading.
const LEAST_SLICE: usize = 3000;

/// Chooses the launch of kernels that give each row a cluster. No result depends on the choice.
#[derive(Clone, Copy, Debug)]
pub(super) struct Clusters {
    largest: u32,
    forced: Option<u32>,
    multiprocessors: usize,
}

impl Clusters {
    /// Prepares `kernels` for any launch that `config` gives.
    pub fn new(device: &Device, kernels: &[&Kernel]) -> Result<Self> {
        let properties = device.properties();
        // Code built for less than sm_90 has neither waits nor clusters, whatever GPU runs it.
        let has_clusters = properties.clusters && kernels.iter().all(|kernel| kernel.waits());
        let mut largest = if has_clusters { MAX_CLUSTER } else { 1 };
        for kernel in kernels {
            kernel.allow_shared_memory(shared_bytes(1, MAX_WIDTH))?;
            if largest > PORTABLE_CLUSTER {
                let config = launch(largest, 1, MAX_WIDTH);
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

    pub fn config<T: Logit>(&self, rows: Rows<T>) -> Result<LaunchConfig> {
        let count = rows.count();
        require!(
            count <= MAX_ROWS,
            "rows",
            "there are {count}, and one call takes at most {MAX_ROWS}"
        );
        let blocks = self
            .forced
            .unwrap_or_else(|| self.best(count, rows.width()));
        Ok(launch(blocks.min(self.largest), count as u32, rows.width()))
    }

    /// About a block to each multiprocessor, as long as each has enough to read.
    fn best(&self, rows: usize, width: usize) -> u32 {
        let share = self.multiprocessors / rows.max(1);
        // The multiprocessors come in groups, and not every group can hold the largest cluster.
        let share = if share >= MAX_CLUSTER as usize {
            share * 4 / 5
        } else {
            share
        };
        let blocks = share.min(width / LEAST_SLICE).max(1);
        1 << blocks.ilog2()
    }
}

fn shared_bytes(blocks: u32, width: usize) -> u32 {
    let tiles = (width as u32).div_ceil(TILE * STRIPES) * (STRIPES / blocks);
    SELECT_SHARED_BYTES + tiles.clamp(SHORT_SLICE / LANES, MAX_SPANS / LANES) * TILE_SHARED_BYTES
}

fn launch(blocks: u32, rows: u32, width: usize) -> LaunchConfig {
    let config =
        LaunchConfig::new((blocks, rows), THREADS).shared_memory(shared_bytes(blocks, width));
    match blocks {
        1 => config,
        _ => config.cluster(blocks),
    }
}
