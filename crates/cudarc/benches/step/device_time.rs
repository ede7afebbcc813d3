//! The GPU's time for a replayed step.

use cuda_replay::{Replayer, Stream};
use test_support::bench::median_gpu_us;
use test_support::raw::{self, Edges};

use crate::workload::{Work, Workload};
use crate::{Result, Rig, STEP_KERNELS};

const SAMPLES: usize = 15;
const CAPTURED: &str = "cudarc captured graph";

pub fn run(rig: &Rig) -> Result {
    let Rig { bench, kernels, .. } = rig;
    let multiprocessors = bench.device().properties().multiprocessors;
    let tiny = [
        (
            "step/gpu/chain",
            Workload::chain(Work::tiny(kernels, multiprocessors), STEP_KERNELS),
        ),
        (
            "step/gpu/branches",
            Workload::branches(Work::tiny(kernels, 32), 4, STEP_KERNELS),
        ),
    ];
    for (case, workload) in tiny.iter().filter(|(case, _)| bench.wants(case)) {
        let (us, captured_us) = replayed_and_captured_us(rig, workload)?;
        let best_us = best_raw_us(rig, workload)?;
        bench.report_with(
            case,
            us,
            "best raw graph",
            Some(best_us),
            &[("cudarc_graph_us", captured_us)],
        );
    }

    // Arithmetic on a grid that fills the GPU, and a pass over memory.
    let (threads, blocks) = (256, 8 * multiprocessors);
    let compute = |rounds: usize| Work {
        waiting: &kernels.compute,
        plain: &kernels.compute_plain,
        blocks,
        threads,
        len: (blocks * threads) as usize,
        scalar: rounds as u32,
    };
    let sweep = |size: usize| Work {
        waiting: &kernels.sweep,
        plain: &kernels.sweep_plain,
        blocks: size as u32,
        threads,
        len: size * 16 * threads as usize,
        scalar: 0,
    };
    for kernel_us in [5, 20, 200] {
        longer_kernels(
            rig,
            &format!("step/gpu/{kernel_us}us/compute"),
            kernel_us,
            compute,
        )?;
        longer_kernels(
            rig,
            &format!("step/gpu/{kernel_us}us/memory"),
            kernel_us,
            sweep,
        )?;
    }
    for per_multiprocessor in [1, 2, 3, 5, 8, 9, 12, 20] {
        let blocks = per_multiprocessor * multiprocessors;
        let len = (blocks * threads) as usize;
        let kinds = [
            (
                "compute",
                Work {
                    blocks,
                    len,
                    ..compute(600)
                },
            ),
            (
                "long",
                Work {
                    blocks,
                    len,
                    ..compute(12_000)
                },
            ),
            ("memory", sweep(blocks as usize)),
        ];
        for (kind, work) in kinds {
            partial_wave(
                rig,
                &format!("step/gpu/waves/{kind}/{per_multiprocessor}"),
                work,
            )?;
        }
    }
    Ok(())
}

/// A chain whose grids fill part of the GPU, where an early launch can spread the blocks unevenly.
fn partial_wave(rig: &Rig, case: &str, work: Work) -> Result {
    if !rig.bench.wants(case) {
        return Ok(());
    }
    let workload = Workload::chain(work, 50);
    let (us, captured_us) = replayed_and_captured_us(rig, &workload)?;
    let mut stream = Stream::new(rig.bench.device())?;
    let x = stream.zeros(workload.len)?;
    // SAFETY: `x` is dropped after the launches end.
    let always_early_us = unsafe {
        let graph = workload.raw_graph(rig.bench.device(), &x, Edges::Programmatic)?;
        median_gpu_us(&mut stream, SAMPLES, |stream| graph.launch(stream))
    }?;
    let more = [("all_programmatic_us", always_early_us)];
    rig.bench
        .report_with(case, us, CAPTURED, Some(captured_us), &more);
    Ok(())
}

/// Times kernels of about `kernel_us`, whose time grows with the size given to `work`.
fn longer_kernels<'a>(
    rig: &Rig,
    group: &str,
    kernel_us: usize,
    work: impl Fn(usize) -> Work<'a>,
) -> Result {
    if !rig.bench.wants_group(group) {
        return Ok(());
    }
    let mut size = 1000.0;
    for _ in 0..4 {
        let probe = Workload::chain(work(size as usize), 10);
        let us = rig
            .peer
            .load(&probe)?
            .captured_us(rig.bench.device(), &probe, 1)?
            / 10.0;
        size *= kernel_us as f64 / us;
    }
    let (work, count) = (work(size as usize), (1000 / kernel_us).max(10));
    for (shape, width) in [("chain", 1), ("branches", 4)] {
        let case = format!("{group}/{shape}");
        if rig.bench.wants(&case) {
            let (us, captured_us) =
                replayed_and_captured_us(rig, &Workload::branches(work, width, count))?;
            rig.bench.report_with(
                &case,
                us,
                CAPTURED,
                Some(captured_us),
                &[("kernels", count as f64)],
            );
        }
    }
    Ok(())
}

/// Both times, after a check that both compute the same.
fn replayed_and_captured_us(rig: &Rig, workload: &Workload) -> Result<(f64, f64)> {
    const COMPARED: usize = 1 << 16;
    let (mut stream, mut replayer) = (Stream::new(rig.bench.device())?, Replayer::new());
    let (mut x, mut peer) = (stream.zeros(workload.len)?, rig.peer.load(workload)?);
    for _ in 0..3 {
        replayer.run(&mut stream, |q| workload.queue(q, &mut x, 0))?;
        peer.launch(workload, 0)?;
    }
    let tail = workload.len.saturating_sub(COMPARED);
    if stream.read(x.slice(tail..))? != peer.read_from(tail)? || replayer.stats().hits == 0 {
        return Err("the replayed step is not cudarc's".into());
    }
    let us = median_gpu_us(&mut stream, SAMPLES, |stream| {
        replayer.run(stream, |q| workload.queue(q, &mut x, 0))
    })?;
    Ok((us, peer.captured_us(rig.bench.device(), workload, SAMPLES)?))
}

/// The quickest of either kind of edge, with the branches side by side or in one line.
fn best_raw_us(rig: &Rig, workload: &Workload) -> Result<f64> {
    let mut stream = Stream::new(rig.bench.device())?;
    let (x, mut best_us) = (stream.zeros(workload.len)?, f64::INFINITY);
    for edges in [Edges::Ordinary, Edges::Programmatic] {
        let in_line = workload
            .stages(&x, edges)
            .into_iter()
            .flatten()
            .map(|launch| vec![launch]);
        for stages in [workload.stages(&x, edges), in_line.collect()] {
            // SAFETY: the arguments are the kernel's, and `x` is dropped after the launches end.
            let us = unsafe {
                let graph = raw::graph(rig.bench.device(), edges, stages)?;
                median_gpu_us(&mut stream, SAMPLES, |stream| graph.launch(stream))
            }?;
            best_us = best_us.min(us);
        }
    }
    Ok(best_us)
}
