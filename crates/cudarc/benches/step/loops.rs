//! The GPU's time for each trip of a loop.

use cuda_replay::driver::RawGraph;
use cuda_replay::{Buffer, Condition, Graph, LaunchConfig, Stream, carried};
use test_support::bench::median_gpu_us;
use test_support::raw::{self, Edges, Launch};

use crate::workload::{Work, Workload};
use crate::{Result, Rig};

const TRIPS: u32 = 128;
const SAMPLES: usize = 5;

carried! {
    struct State {
        x: Buffer<f32>,
        trips: Buffer<u32>,
        go: Condition,
    }
}

pub fn run(rig: &Rig) -> Result {
    let Rig { bench, kernels, .. } = rig;
    for count in [4, 64, 256] {
        let case = format!("loop/{count}");
        if !bench.wants(&case) {
            continue;
        }
        // The body's last kernel counts the trips.
        let body = Workload::chain(
            Work::tiny(kernels, bench.device().properties().multiprocessors),
            count - 1,
        );
        let stream = &mut Stream::new(bench.device())?;
        let state = &mut State {
            x: stream.zeros(body.len)?,
            trips: stream.zeros(1)?,
            go: Condition::new(stream, 1)?,
        };
        let [us, while_us, queued_us] = [ours_us, raw_while_us, queued_us]
            .map(|time| time(rig, stream, &body, state).map(|us| us / f64::from(TRIPS)));
        bench.report_with(
            &case,
            us?,
            "WHILE node with ordinary edges",
            Some(while_us?),
            &[("queued_best_raw_graph_us", queued_us?)],
        );
    }
    Ok(())
}

fn ours_us(rig: &Rig, stream: &mut Stream, body: &Workload, state: &mut State) -> Result<f64> {
    let mut graph = Graph::freeze(stream, state, |q, c| {
        c.go.set(q, 1)?;
        q.repeat_while(
            2 * TRIPS,
            c,
            |c| &mut c.go,
            |q, c| {
                body.queue(q, &mut c.x, 0)?;
                // SAFETY: one thread uses one element of each.
                unsafe {
                    rig.kernels.tick(
                        q,
                        LaunchConfig::new(1, 1),
                        &c.x,
                        &mut c.trips,
                        TRIPS,
                        c.go.flag_mut(),
                    )
                }
            },
        )
    })?;
    let us = median_gpu_us(stream, SAMPLES, |stream| graph.launch(stream, state))?;
    match state.go.outcome(&mut stream.queue())?.trips {
        TRIPS => Ok(us),
        trips => Err(format!("the loop made {trips} trips").into()),
    }
}

fn raw_while_us(rig: &Rig, stream: &mut Stream, body: &Workload, state: &mut State) -> Result<f64> {
    let mut graph = RawGraph::new(rig.bench.device())?;
    // SAFETY: the arguments are the kernels', the last ends the loop, and `state` outlives it.
    unsafe {
        graph.add_while(&[], |capturing, condition| {
            let tick = Launch::new(&rig.kernels.tick_plain, 1, 1)
                .value(condition)
                .value(state.trips.address())
                .value(TRIPS);
            let launches = body.stages(&state.x, Edges::Ordinary).into_iter().flatten();
            launches
                .chain([tick])
                .try_for_each(|launch| launch.on(capturing))
        })?;
        let instance = graph.instantiate()?;
        Ok(median_gpu_us(stream, SAMPLES, |stream| {
            instance.launch(stream)
        })?)
    }
}

/// The body as a raw graph with programmatic edges, which the host launches for each trip.
fn queued_us(rig: &Rig, stream: &mut Stream, body: &Workload, state: &mut State) -> Result<f64> {
    let tick = Launch::new(&rig.kernels.tick, 1, 1)
        .view(0, 0)
        .view(state.trips.address(), 1)
        .value(TRIPS)
        .view(state.go.flag().address(), 1);
    let stages = body
        .stages(&state.x, Edges::Programmatic)
        .into_iter()
        .chain([vec![tick]]);
    // SAFETY: the arguments are the kernels', and `state` outlives the launches.
    unsafe {
        let graph = raw::graph(rig.bench.device(), Edges::Programmatic, stages)?;
        Ok(median_gpu_us(stream, SAMPLES, |stream| {
            (0..TRIPS).try_for_each(|_| graph.launch(stream))
        })?)
    }
}
