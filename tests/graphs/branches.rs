//! IF, IF/ELSE and SWITCH, alone and nested in loops.

use std::mem;

use cuda_replay::{Buffer, Condition, Error, Graph, Queue, Replayer, Result, Stream, carried};

use crate::support::{Gpu, LEN, assert_fails, host, seeded, spy};

carried! {
    struct State {
        x: Buffer<u32>,
        spare: Buffer<u32>,
        selector: Buffer<u32>,
        outer: Condition,
        inner: Condition,
    }
}

impl State {
    fn new(stream: &mut Stream) -> Result<Self> {
        Ok(Self {
            x: seeded(stream, 0)?,
            spare: stream.zeros(LEN)?,
            selector: stream.zeros(1)?,
            outer: Condition::new(stream, 0)?,
            inner: Condition::new(stream, 0)?,
        })
    }
}

/// Asserts that, for each selector, `step` advances `x` with `salt(selector)` or leaves it alone.
fn assert_selects(
    gpu: &Gpu,
    step: impl Fn(&mut Queue, &mut State) -> Result<()>,
    salt: impl Fn(u32) -> Option<u32>,
) -> Result<()> {
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let mut state = State::new(&mut stream)?;
    let mut graph = Graph::freeze(&mut stream, &mut state, &step)?;
    for selector in [0, 1, 2, 3, 0, 256, u32::MAX, 1] {
        stream.write(&mut state.x, &host::seeded(0))?;
        stream.write(&mut state.selector, &[selector])?;
        step(&mut stream.queue(), &mut state)?;
        replayer.run(&mut stream, |q| step(q, &mut state))?;
        graph.launch(&mut stream, &mut state)?;
        let expected = host::advanced(0, [salt(selector); 3].into_iter().flatten());
        assert_eq!(stream.read(&state.x)?, expected, "selector {selector}");
    }
    assert_eq!(replayer.stats().builds, 1);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_branch_runs_when_its_flag_is_not_zero() -> Result<()> {
    let gpu = Gpu::take()?;
    assert_selects(
        &gpu,
        |q, c| q.run_if(|c| c.selector.view(), c, |q, c| gpu.advance(q, &mut c.x, 1)),
        |flag| (flag != 0).then_some(1),
    )
}

#[test]
#[ignore = "needs a GPU"]
fn exactly_one_of_two_branches_runs() -> Result<()> {
    let gpu = Gpu::take()?;
    assert_selects(
        &gpu,
        |q, c| {
            q.run_if_else(
                |c| c.selector.view(),
                c,
                |q, c| gpu.advance(q, &mut c.x, 1),
                |q, c| gpu.advance(q, &mut c.x, 2),
            )
        },
        |flag| Some(if flag != 0 { 1 } else { 2 }),
    )
}

#[test]
#[ignore = "needs a GPU"]
fn a_switch_runs_its_case_or_none() -> Result<()> {
    let gpu = Gpu::take()?;
    assert_selects(
        &gpu,
        |q, c| {
            q.switch(
                |c| c.selector.view(),
                c,
                3,
                |q, c, case| match case {
                    1 => Ok(()),
                    _ => gpu.advance(q, &mut c.x, case as u32),
                },
            )
        },
        |index| [0, 2].contains(&index).then_some(index),
    )
}

/// WHILE { SWITCH { IF/ELSE { WHILE { IF } } } }, every choice made from the data.
fn nested(gpu: &Gpu, q: &mut Queue, c: &mut State) -> Result<()> {
    let ping_pong = |q: &mut Queue, c: &mut State, salt| {
        gpu.mix(q, &c.x, &mut c.spare, salt)?;
        mem::swap(&mut c.x, &mut c.spare);
        Ok(())
    };
    let inner_loop = |q: &mut Queue, c: &mut State| {
        c.inner.set(q, 1)?;
        q.repeat_while(
            4,
            c,
            |c| &mut c.inner,
            |q, c| {
                gpu.pick(q, &c.x, c.selector.view_mut(), 2)?;
                q.run_if(|c| c.selector.view(), c, |q, c| ping_pong(q, c, 1))?;
                gpu.advance(q, &mut c.x, 2)?;
                gpu.pick(q, &c.x, c.inner.flag_mut(), 3)
            },
        )
    };
    c.outer.set(q, 1)?;
    q.repeat_while(
        12,
        c,
        |c| &mut c.outer,
        |q, c| {
            gpu.pick(q, &c.x, c.selector.view_mut(), 4)?;
            q.switch(
                |c| c.selector.view(),
                c,
                3,
                |q, c, case| {
                    let mut scratch = q.alloc(LEN)?;
                    gpu.mix(q, &c.x, &mut scratch, case as u32)?;
                    gpu.pick(q, &scratch, c.selector.view_mut(), 2)?;
                    q.run_if_else(
                        |c| c.selector.view(),
                        c,
                        inner_loop,
                        |q, c| ping_pong(q, c, 3),
                    )?;
                    gpu.stir(q, &scratch, &mut c.x, 4)
                },
            )?;
            gpu.advance(q, &mut c.x, 5)?;
            gpu.pick(q, &c.x, c.outer.flag_mut(), 10)
        },
    )
}

#[test]
#[ignore = "needs a GPU"]
fn nested_control_flow_is_replayed_with_its_eager_meaning() -> Result<()> {
    let gpu = Gpu::take()?;
    let replayer = gpu.compare(
        40,
        State::new,
        |q, c, _| nested(&gpu, q, c),
        |stream, c| {
            Ok((
                stream.read(&c.x)?,
                stream.read(&c.spare)?,
                c.outer.outcome(&mut stream.queue())?,
            ))
        },
    )?;
    let stats = replayer.stats();
    assert_eq!(
        (
            stats.builds,
            stats.fallbacks.host_loop,
            stats.fallbacks.build_failed
        ),
        (1, 0, 0)
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn nested_control_flow_is_frozen_with_its_eager_meaning() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let (mut eager, mut frozen) = (State::new(&mut stream)?, State::new(&mut stream)?);
    let mut graph = Graph::freeze(&mut stream, &mut frozen, |q, c| nested(&gpu, q, c))?;
    for launch in 0..40 {
        nested(&gpu, &mut stream.queue(), &mut eager)?;
        graph.launch(&mut stream, &mut frozen)?;
        assert_eq!(
            stream.read(&frozen.x)?,
            stream.read(&eager.x)?,
            "launch {launch}"
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_branch_and_a_loop_that_share_no_memory_keep_their_order() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let one = stream.upload(&[1])?;
    let mut state = State::new(&mut stream)?;
    let test_outer = |q: &mut Queue, c: &mut State| gpu.pick(q, &one, c.outer.flag_mut(), 4);
    let test_inner = |q: &mut Queue, c: &mut State| gpu.pick(q, &one, c.inner.flag_mut(), 4);
    let inner_trip = |q: &mut Queue, c: &mut State| {
        gpu.advance(q, &mut c.x, 1)?;
        gpu.advance(q, &mut c.spare, 1)?;
        test_inner(q, c)
    };
    let outer_trip = |q: &mut Queue, c: &mut State| {
        gpu.pick(q, &one, c.selector.view_mut(), 2)?;
        q.run_if_else(|c| c.selector.view(), c, |_, _| Ok(()), |_, _| Ok(()))?;
        test_inner(q, c)?;
        q.repeat_while(3, c, |c| &mut c.inner, inner_trip)?;
        mem::swap(&mut c.x, &mut c.spare);
        test_outer(q, c)
    };
    let mut graph = Graph::freeze(&mut stream, &mut state, |q, c| {
        test_outer(q, c)?;
        q.repeat_while(4, c, |c| &mut c.outer, outer_trip)
    })?;
    graph.launch(&mut stream, &mut state)?;
    assert_eq!(stream.read(&state.x)?, host::advanced(0, [1; 12]));
    let plan = graph.explain().to_string();
    assert!(
        plan.contains("loops and branches keep their order"),
        "{plan}"
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_scalar_inside_a_body_follows_the_step() -> Result<()> {
    let gpu = Gpu::take()?;
    gpu.compare(
        20,
        State::new,
        |q, c, step| {
            c.outer.set(q, 1)?;
            q.repeat_while(
                1 + step % 3,
                c,
                |c| &mut c.outer,
                |q, c| {
                    q.run_if(|c| c.outer.flag(), c, |q, c| gpu.advance(q, &mut c.x, step))?;
                    c.outer.set(q, 1)
                },
            )
        },
        |stream, c| stream.read(&c.x),
    )?;
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_driver_too_old_for_a_switch_is_told_the_version() -> Result<()> {
    let gpu = spy::gpu_with_old_driver()?;
    let mut stream = gpu.stream()?;
    let mut state = State::new(&mut stream)?;
    let frozen = Graph::freeze(&mut stream, &mut state, |q, c| {
        q.switch(
            |c| c.selector.view(),
            c,
            3,
            |q, c, case| gpu.advance(q, &mut c.x, case as u32),
        )
    });
    let message = assert_fails!(frozen, Error::DriverTooOld { .. });
    assert!(message.contains("12.8"), "{message}");
    Ok(())
}
