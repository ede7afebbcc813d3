//! Random programs give the same bits on the CPU, launched eagerly, and replayed.

mod on_device;
mod on_host;
mod program;

use cuda_replay::{Graph, Queue, Replayer, Result, Stats};

use crate::support::{Gpu, on_threads, scaled};
use on_device::{Interpreter, State};
use program::{Blend, Program};

/// Enough for a step to be run eagerly, built, and then launched again or patched.
const STEPS: u32 = 4;
/// Small programs leave the GPU and the host waiting for each other, which threads overlap.
const THREADS: usize = 4;

/// Checks each program, and returns the counts of both streams' Replayers.
fn compare(gpu: &Gpu, programs: impl Iterator<Item = Program>) -> Result<[Stats; 2]> {
    // Programs share the caches, so that one program's graphs meet another's recordings.
    let mut lanes = [
        (gpu.stream()?, Replayer::new()),
        (gpu.stream()?, Replayer::new()),
    ];
    let mut state = State::new(&mut lanes[0].0)?;
    for program in programs {
        let expected = on_host::run(&program, 0..STEPS);
        for replayed in [false, true] {
            let case = || format!("replayed: {replayed}, {program:?}");
            state.reset(&mut lanes[0].0)?;
            for step in 0..STEPS {
                for (lane, operations) in &program.phases {
                    let (stream, replayer) = &mut lanes[*lane];
                    let mut run =
                        |q: &mut Queue| Interpreter { gpu, step }.run(q, &mut state, operations);
                    let result = if replayed {
                        replayer.run(stream, run)
                    } else {
                        run(&mut stream.queue())
                    };
                    result.unwrap_or_else(|error| panic!("{error}: {}", case()));
                }
            }
            assert!(state.read(&mut lanes[1].0)? == expected, "{}", case());
        }
    }
    Ok(lanes.map(|(_, replayer)| replayer.stats()))
}

fn assert_same_bits(blend: Blend, programs: usize) -> Result<()> {
    let (gpu, programs) = (&Gpu::take()?, scaled(programs) as u64);
    let stats = on_threads(THREADS, |first| {
        let seeds = (first as u64..programs).step_by(THREADS);
        compare(gpu, seeds.map(|seed| Program::generate(seed, blend)))
    })?
    .concat();

    println!("{stats:?}");
    let total = |count: fn(&Stats) -> u64| stats.iter().map(count).sum::<u64>();
    assert!(total(|s| s.builds) > 0 && total(|s| s.hits) > 0 && total(|s| s.patches) > 0);
    assert_eq!(
        total(|s| s.fallbacks.build_failed + s.fallbacks.launch_failed),
        0
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn random_programs_give_the_same_bits_eagerly_and_replayed() -> Result<()> {
    assert_same_bits(Blend::Everything, 10_000)
}

#[test]
#[ignore = "needs a GPU"]
fn random_programs_of_mostly_loops_and_branches_do_too() -> Result<()> {
    assert_same_bits(Blend::ControlFlow, 2000)
}

#[test]
#[ignore = "needs a GPU"]
fn an_empty_branch_beside_a_loop_does_not_hang() -> Result<()> {
    let programs = [Program::empty_branch_beside_a_loop()].into_iter();
    let [_, stats] = compare(&Gpu::take()?, programs)?;
    assert!(stats.builds > 0 && stats.hits > 0, "{stats:?}");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn random_programs_give_the_same_bits_frozen() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut streams = [gpu.stream()?, gpu.stream()?];
    let mut state = State::new(&mut streams[0])?;
    let interpreter = Interpreter { gpu: &gpu, step: 0 };
    for seed in 0..scaled(1000) as u64 {
        let program = Program::generate(seed, Blend::Freezable);
        state.reset(&mut streams[0])?;
        let whole = |q: &mut Queue, state: &mut State| {
            program
                .phases
                .iter()
                .try_for_each(|(_, operations)| interpreter.run(q, state, operations))
        };
        let launched = Graph::freeze(&mut streams[0], &mut state, whole).and_then(|mut graph| {
            [0, 1, 1]
                .into_iter()
                .try_for_each(|lane| graph.launch(&mut streams[lane], &mut state))
        });
        launched.unwrap_or_else(|error| panic!("{error}: seed {seed}, {program:?}"));
        assert!(
            state.read(&mut streams[0])? == on_host::run(&program, [0; 3]),
            "seed {seed}, {program:?}"
        );
    }
    Ok(())
}
