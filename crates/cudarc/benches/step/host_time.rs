//! The host's time for a step.

use cuda_replay::{Graph, LaunchConfig, Replayer, Stream};
use cudarc::driver::PushKernelArg;
use test_support::bench::{elapsed_us, median_of};
use test_support::raw::Edges;

use crate::workload::{LAYERS, Work, Workload};
use crate::{Result, Rig, STEP_KERNELS, peer};

const SAMPLES: usize = 31;
const EAGER: &str = "cudarc eager";

type Case = fn(&Rig, &str, &mut Stream) -> Result;

pub fn run(rig: &Rig) -> Result {
    let cases: [(&str, Case); 8] = [
        ("step/host/replayer", replayer),
        ("step/host/temporaries", temporaries),
        ("step/host/frozen", frozen),
        ("step/eager", eager),
        ("step/never-repeats", never_repeats),
        ("step/growth/1000", growth::<1000>),
        ("step/growth/10000", growth::<10_000>),
        ("step/growth/100000", growth::<100_000>),
    ];
    let mut wanted = cases.into_iter().filter(|(case, _)| rig.bench.wants(case));
    wanted.try_for_each(|(case, time)| time(rig, case, &mut Stream::new(rig.bench.device())?))
}

/// The median microseconds of two calls, each made on an idle GPU and given the step's number.
/// They take turns, so that a drifting clock favours neither.
fn race(
    rig: &Rig,
    stream: &mut Stream,
    samples: usize,
    mut ours: impl FnMut(&mut Stream, u32) -> cuda_replay::Result<()>,
    mut theirs: impl FnMut(&mut Stream, u32) -> Result,
) -> Result<(f64, f64)> {
    let (device, mut their_times) = (rig.bench.device(), Vec::new());
    let our_us = median_of(samples, || -> Result<f64> {
        let step = their_times.len() as u32;
        device.synchronize()?;
        their_times.push(elapsed_us(|| theirs(stream, step))?);
        device.synchronize()?;
        Ok(elapsed_us(|| ours(stream, step))?)
    })?;
    device.synchronize()?;
    let mut their_times = their_times.into_iter();
    Ok((
        our_us,
        median_of(samples, || their_times.next().ok_or("too few samples"))?,
    ))
}

fn chain(rig: &Rig, count: usize) -> Workload<'_> {
    Workload::chain(
        Work::tiny(
            &rig.kernels,
            rig.bench.device().properties().multiprocessors,
        ),
        count,
    )
}

/// Fails unless the last step was all graph launches.
fn expect_replays(replayer: &Replayer) -> Result {
    let explanation = replayer.explain();
    match (explanation.segments().iter()).all(|segment| segment.outcome.starts_with("replayed")) {
        true => Ok(()),
        false => Err(format!("the step was not replayed: {:?}", replayer.stats()).into()),
    }
}

fn replayer(rig: &Rig, case: &str, stream: &mut Stream) -> Result {
    let (workload, mut replayer) = (chain(rig, STEP_KERNELS), Replayer::new());
    let (mut x, mut peer) = (stream.zeros(workload.len)?, rig.peer.load(&workload)?);
    let (us, eager_us) = race(
        rig,
        stream,
        SAMPLES,
        |stream, step| replayer.run(stream, |q| workload.queue(q, &mut x, step)),
        |_, step| peer.launch(&workload, step),
    )?;
    // The same step with nothing changed shows what the patches cost.
    let unchanged = |stream: &mut Stream, _| replayer.run(stream, |q| workload.queue(q, &mut x, 0));
    let (unchanged_us, _) = race(rig, stream, SAMPLES, unchanged, |_, _| Ok(()))?;
    expect_replays(&replayer)?;
    rig.bench.report_with(
        case,
        us,
        EAGER,
        Some(eager_us),
        &[("unchanged_us", unchanged_us)],
    );
    Ok(())
}

/// As engines on a tensor library do: each kernel has weights of its own and allocates its output.
fn temporaries(rig: &Rig, case: &str, stream: &mut Stream) -> Result {
    const BLOCKS: u32 = 32;
    const LEN: usize = 128 * BLOCKS as usize;
    let bias = |index: usize, step: u32| {
        if index.is_multiple_of(STEP_KERNELS.div_ceil(LAYERS)) {
            step as f32
        } else {
            0.0
        }
    };

    let (kernels, mut replayer) = (&rig.kernels, Replayer::new());
    let weights: Vec<_> = (0..STEP_KERNELS)
        .map(|_| stream.zeros::<f32>(LEN))
        .collect::<Result<_, _>>()?;
    let ours = |stream: &mut Stream, step| {
        replayer.run(stream, |q| {
            let mut x = q.zeros(LEN)?;
            for (index, weight) in weights.iter().enumerate() {
                let mut y = q.alloc(LEN)?;
                // SAFETY: every buffer has `LEN` elements.
                unsafe {
                    kernels.scale(
                        q,
                        LaunchConfig::new(BLOCKS, 128),
                        &x,
                        weight,
                        &mut y,
                        bias(index, step),
                    )
                }?;
                x = y;
            }
            Ok(())
        })
    };

    let (cudarc, scale) = (
        &rig.peer.stream,
        rig.peer.module.load_function("scale_plain")?,
    );
    let weights: Vec<_> = (0..STEP_KERNELS)
        .map(|_| cudarc.alloc_zeros::<f32>(LEN))
        .collect::<Result<_, _>>()?;
    let theirs = |_: &mut Stream, step| {
        let mut x = cudarc.alloc_zeros::<f32>(LEN)?;
        for (index, weight) in weights.iter().enumerate() {
            // SAFETY: every buffer has `LEN` elements, and the kernel writes all of `y`.
            x = unsafe {
                let (mut y, len, bias) = (cudarc.alloc::<f32>(LEN)?, LEN as u32, bias(index, step));
                let mut launch = cudarc.launch_builder(&scale);
                launch.arg(&x).arg(weight).arg(&mut y).arg(&len).arg(&bias);
                launch.launch(peer::config(BLOCKS, 128))?;
                y
            };
        }
        Ok(())
    };
    let (us, eager_us) = race(rig, stream, SAMPLES, ours, theirs)?;
    expect_replays(&replayer)?;
    rig.bench.report(case, us, EAGER, Some(eager_us));
    Ok(())
}

fn frozen(rig: &Rig, case: &str, stream: &mut Stream) -> Result {
    let workload = chain(rig, STEP_KERNELS);
    let mut x = stream.zeros(workload.len)?;
    let mut graph = Graph::freeze(stream, &mut x, |q, x| workload.queue(q, x, 0))?;
    // SAFETY: `x` is dropped after the launches end.
    let raw = unsafe { workload.raw_graph(rig.bench.device(), &x, Edges::Programmatic) }?;
    let (us, raw_us) = race(
        rig,
        stream,
        3 * SAMPLES,
        |stream, _| graph.launch(stream, &mut x),
        // SAFETY: as above.
        |stream, _| Ok(unsafe { raw.launch(stream) }?),
    )?;
    rig.bench
        .report(case, us, "raw cuGraphLaunch", Some(raw_us));
    Ok(())
}

fn eager(rig: &Rig, case: &str, stream: &mut Stream) -> Result {
    let workload = chain(rig, STEP_KERNELS);
    let (mut x, mut peer) = (stream.zeros(workload.len)?, rig.peer.load(&workload)?);
    let (us, eager_us) = race(
        rig,
        stream,
        SAMPLES,
        |stream, step| workload.queue(&mut stream.queue(), &mut x, step),
        |_, step| peer.launch(&workload, step),
    )?;
    rig.bench.report(case, us, EAGER, Some(eager_us));
    Ok(())
}

/// Each step is one kernel longer than the last, so that it differs only at its very end.
fn never_repeats(rig: &Rig, case: &str, stream: &mut Stream) -> Result {
    let workloads: Vec<_> = (0..2 * SAMPLES)
        .map(|step| chain(rig, STEP_KERNELS - SAMPLES / 2 + step))
        .collect();
    let (mut x, mut peer) = (
        stream.zeros(workloads[0].len)?,
        rig.peer.load(&workloads[0])?,
    );
    let mut replayer = Replayer::new();
    let (us, eager_us) = race(
        rig,
        stream,
        SAMPLES,
        |stream, step| replayer.run(stream, |q| workloads[step as usize].queue(q, &mut x, step)),
        |_, step| peer.launch(&workloads[step as usize], step),
    )?;
    rig.bench.report(case, us, EAGER, Some(eager_us));
    Ok(())
}

/// A warm step of `COUNT` kernels, and the step that plans and builds it.
fn growth<const COUNT: usize>(rig: &Rig, case: &str, stream: &mut Stream) -> Result {
    let workload = Workload::branches(Work::tiny(&rig.kernels, 1), 4, COUNT);
    let (mut x, mut peer) = (stream.zeros(workload.len)?, rig.peer.load(&workload)?);
    let mut replayer = Replayer::new();
    let mut step =
        |stream: &mut Stream, step| replayer.run(stream, |q| workload.queue(q, &mut x, step));
    let warm_up_us = elapsed_us(|| (0..2).try_for_each(|_| step(stream, 0)))?;
    let (us, eager_us) = race(rig, stream, 1, step, |_, step| peer.launch(&workload, step))?;
    expect_replays(&replayer)?;
    let more = [("first_two_steps_us", warm_up_us)];
    rig.bench
        .report_with(case, us, EAGER, Some(eager_us), &more);
    Ok(())
}
