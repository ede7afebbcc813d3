//! The idle kernels that keep the driver from faulting. The faults need luck, and a count does not.

use cuda_replay::{Buffer, Condition, Graph, Queue, Result};

use crate::support::spy::Spy;
use crate::support::{Gpu, seeded};

type State = (Buffer<u32>, Condition);

/// The nodes that the driver is given for `step`.
fn nodes(step: impl Fn(&Gpu, &mut Queue, &mut State) -> Result<()>) -> Result<usize> {
    let (spy, gpu) = Spy::on_gpu()?;
    let mut stream = gpu.stream()?;
    let mut state = (seeded(&mut stream, 0)?, Condition::new(&mut stream, 0)?);
    Graph::freeze(&mut stream, &mut state, |q, state| step(&gpu, q, state))?;
    Ok(spy.nodes_added())
}

fn chain(gpu: &Gpu, q: &mut Queue, x: &mut Buffer<u32>, kernels: usize) -> Result<()> {
    (0..kernels).try_for_each(|_| gpu.advance(q, &mut *x, 1))
}

#[test]
#[ignore = "needs a GPU"]
fn a_short_trip_gets_four_idle_kernels_and_a_long_one_none() -> Result<()> {
    let other_nodes = |kernels| {
        let all = nodes(|gpu, q, state| {
            let trip = |q: &mut Queue, (x, go): &mut State| {
                chain(gpu, q, x, kernels)?;
                gpu.pick(q, &*x, go.flag_mut(), 2)
            };
            q.repeat_while(2, state, |(_, go)| go, trip)
        });
        all.map(|all| all - kernels)
    };
    assert_eq!(other_nodes(2)?, other_nodes(20)? + 4);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_empty_branch_gets_an_idle_kernel() -> Result<()> {
    let with_else_of = |kernels| {
        nodes(|gpu, q, state| {
            q.run_if_else(
                |(_, go)| go.flag(),
                state,
                |q, (x, _)| chain(gpu, q, x, 1),
                |q, (x, _)| chain(gpu, q, x, kernels),
            )
        })
    };
    assert_eq!(with_else_of(0)?, with_else_of(2)? - 1);
    Ok(())
}
