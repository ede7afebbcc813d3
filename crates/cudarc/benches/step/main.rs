//! Times a decode step of many small kernels, and a loop of such steps, beside cudarc with event
//! tracking off and beside graphs built by hand.

mod device_time;
mod host_time;
mod loops;
mod peer;
mod workload;

use std::error::Error;

use test_support::bench::Bench;
use test_support::kernels::step::Kernels;

use peer::Peer;

type Result<T = (), E = Box<dyn Error>> = std::result::Result<T, E>;

/// The kernels in a step of a large model.
const STEP_KERNELS: usize = 2900;

/// What every case needs.
struct Rig {
    bench: Bench,
    kernels: Kernels,
    peer: Peer,
}

fn main() -> Result {
    let bench = Bench::from_args()?;
    let rig = Rig {
        kernels: Kernels::load(bench.device())?,
        peer: Peer::new()?,
        bench,
    };
    host_time::run(&rig)?;
    device_time::run(&rig)?;
    loops::run(&rig)
}
