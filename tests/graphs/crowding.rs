//! The shortest loops on a busy GPU. With no padding they fault driver 580 within seconds.

use std::env;
use std::process::Command;

use cuda_replay::{Condition, Graph, Result};

use crate::support::{Gpu, on_threads, scaled};

const TRIPS: u32 = 40;

/// Launches a loop whose trip is one small kernel, and checks that every trip ran.
fn run_short_loops(gpu: &Gpu, launches: usize) -> Result<()> {
    let mut stream = gpu.stream()?;
    let never = stream.upload(&[u32::MAX])?;
    let mut state = (stream.zeros::<u32>(1)?, Condition::new(&mut stream, 1)?);
    let mut graph = Graph::freeze(&mut stream, &mut state, |q, state| {
        q.repeat_while(
            TRIPS,
            state,
            |(_, go)| go,
            |q, (trips, go)| gpu.count_trip(q, trips, &never, go.flag_mut()),
        )
    })?;
    (0..launches).try_for_each(|_| graph.launch(&mut stream, &mut state))?;
    assert_eq!(stream.read(&state.0)?, [TRIPS * launches as u32]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn short_loops_on_many_streams_neither_hang_nor_fault() -> Result<()> {
    let gpu = Gpu::take()?;
    on_threads(8, |_| run_short_loops(&gpu, scaled(1000))).map(drop)
}

#[test]
#[ignore = "needs a GPU"]
fn processes_that_share_the_gpu_neither_hang_nor_fault() -> Result<()> {
    let test = "crowding::short_loops_on_many_streams_neither_hang_nor_fault";
    let _turn = Gpu::take()?;
    on_threads(4, |_| {
        let mut command = Command::new(env::current_exe().unwrap());
        let output = command
            .args(["--ignored", "--exact", test])
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("ok. 1 passed"), "{output:?}");
        Ok(())
    })
    .map(drop)
}
