//! WHILE loops: their trips, their bound, and the state that they carry.

use std::cell::Cell;
use std::mem;

use cuda_replay::{Buffer, Condition, Error, Graph, Queue, Replayer, Result, Stream, carried};

use crate::support::{Gpu, LEN, assert_fails, host, seeded};

carried! {
    /// A loop's counter and condition, and ping-pong state.
    struct Loop {
        trips: Buffer<u32>,
        go: Condition,
        state: Buffer<u32>,
        spare: Buffer<u32>,
    }
}

impl Loop {
    fn new(stream: &mut Stream) -> Result<Self> {
        Ok(Self {
            trips: stream.zeros(1)?,
            go: Condition::new(stream, 1)?,
            state: seeded(stream, 0)?,
            spare: stream.zeros(LEN)?,
        })
    }

    /// Runs `body` until the count reaches `target`, at least once and at most `bound` times.
    fn run(
        &mut self,
        gpu: &Gpu,
        q: &mut Queue,
        bound: u32,
        target: &Buffer<u32>,
        body: impl Fn(&mut Queue, &mut Self) -> Result<()>,
    ) -> Result<()> {
        q.fill(&mut self.trips, 0)?;
        self.go.set(q, 1)?;
        q.repeat_while(
            bound,
            self,
            |c| &mut c.go,
            |q, c| {
                body(q, c)?;
                gpu.count_trip(q, &mut c.trips, target, c.go.flag_mut())
            },
        )
    }

    fn ping_pong(&mut self, gpu: &Gpu, q: &mut Queue) -> Result<()> {
        gpu.mix(q, &self.state, &mut self.spare, 0)?;
        mem::swap(&mut self.state, &mut self.spare);
        Ok(())
    }

    /// The trips that the last loop made, and whether the bound ended it.
    fn outcome(&self, stream: &mut Stream) -> Result<(u32, bool)> {
        let outcome = self.go.outcome(&mut stream.queue())?;
        Ok((outcome.trips, outcome.reached_bound))
    }
}

fn after_ping_pongs(count: u32) -> Vec<u32> {
    (0..count).fold(host::seeded(0), |state, _| host::mixed(&state, LEN, 0))
}

/// Runs `step` eagerly, replayed and frozen, with each of `targets` in turn in its buffer. After
/// each step `check` gets the targets so far.
fn in_every_mode(
    gpu: &Gpu,
    step: impl Fn(&mut Queue, &mut Loop, &Buffer<u32>) -> Result<()>,
    targets: &[u32],
    check: impl Fn(&mut Stream, &Loop, &[u32]) -> Result<()>,
) -> Result<()> {
    for mode in ["eager", "replayed", "frozen"] {
        println!("{mode}");
        let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
        let (mut carried, mut target) = (Loop::new(&mut stream)?, stream.zeros(1)?);
        let mut graph = Graph::freeze(&mut stream, &mut carried, |q, c| step(q, c, &target))?;
        for (index, &value) in targets.iter().enumerate() {
            stream.write(&mut target, &[value])?;
            match mode {
                "eager" => step(&mut stream.queue(), &mut carried, &target)?,
                "replayed" => replayer.run(&mut stream, |q| step(q, &mut carried, &target))?,
                _ => graph.launch(&mut stream, &mut carried)?,
            }
            check(&mut stream, &carried, &targets[..=index])?;
        }
        assert_eq!(replayer.stats().fallbacks.host_loop, 0);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn one_instance_makes_as_many_trips_as_the_device_asks() -> Result<()> {
    let gpu = Gpu::take()?;
    in_every_mode(
        &gpu,
        |q, c, target| {
            c.run(&gpu, q, 1000, target, |q, c| {
                gpu.advance(q, &mut c.state, 0)
            })
        },
        &[1, 128, 1, 2],
        |stream, c, targets| {
            assert_eq!(c.outcome(stream)?, (targets[targets.len() - 1], false));
            let total = targets.iter().sum();
            assert_eq!(
                stream.read(&c.state)?,
                host::advanced(0, (0..total).map(|_| 0))
            );
            Ok(())
        },
    )
}

#[test]
#[ignore = "needs a GPU"]
fn a_false_condition_makes_no_trip() -> Result<()> {
    let gpu = Gpu::take()?;
    in_every_mode(
        &gpu,
        |q, c, go| {
            q.copy(c.go.flag_mut(), go)?;
            q.repeat_while(
                10,
                c,
                |c| &mut c.go,
                |q, c| {
                    c.ping_pong(&gpu, q)?;
                    c.go.set(q, 0)
                },
            )
        },
        &[0, 1, 0, 0, 1],
        |stream, c, flags| {
            assert_eq!(c.outcome(stream)?, (flags[flags.len() - 1], false));
            assert_eq!(stream.read(&c.state)?, after_ping_pongs(flags.iter().sum()));
            Ok(())
        },
    )
}

#[test]
#[ignore = "needs a GPU"]
fn a_condition_that_stays_true_ends_at_the_bound_and_says_so() -> Result<()> {
    let gpu = Gpu::take()?;
    for bound in [0, 1, 5] {
        in_every_mode(
            &gpu,
            |q, c, target| c.run(&gpu, q, bound, target, |_, _| Ok(())),
            &[u32::MAX, 5, 4, 6, 1],
            |stream, c, targets| {
                let target = targets[targets.len() - 1];
                assert_eq!(stream.read(&c.trips)?, [target.min(bound)]);
                assert_eq!(c.outcome(stream)?, (target.min(bound), target > bound));
                Ok(())
            },
        )?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn ping_pong_state_is_right_after_odd_and_even_trips() -> Result<()> {
    let gpu = Gpu::take()?;
    for swaps in 1..=3 {
        in_every_mode(
            &gpu,
            |q, c, target| {
                c.run(&gpu, q, 100, target, |q, c| {
                    (0..swaps).try_for_each(|_| c.ping_pong(&gpu, q))
                })?;
                c.ping_pong(&gpu, q)
            },
            &[1, 2, 3, 4, 7, 7, 8],
            |stream, c, targets| {
                let count = targets.iter().map(|trips| trips * swaps + 1).sum();
                assert_eq!(
                    stream.read(&c.state)?,
                    after_ping_pongs(count),
                    "{swaps} swaps"
                );
                assert_eq!(
                    stream.read(&c.spare)?,
                    after_ping_pongs(count - 1),
                    "{swaps} swaps"
                );
                Ok(())
            },
        )?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_body_may_replace_its_state_with_a_new_buffer() -> Result<()> {
    let gpu = Gpu::take()?;
    in_every_mode(
        &gpu,
        |q, c, target| {
            c.run(&gpu, q, 100, target, |q, c| {
                let mut next = q.alloc(LEN)?;
                gpu.mix(q, &c.state, &mut next, 0)?;
                c.state = next;
                Ok(())
            })
        },
        &[1, 2, 3, 8],
        |stream, c, targets| {
            assert_eq!(
                stream.read(&c.state)?,
                after_ping_pongs(targets.iter().sum())
            );
            Ok(())
        },
    )
}

#[test]
#[ignore = "needs a GPU"]
fn a_body_that_cannot_end_its_loop_is_an_error() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let mut carried = Loop::new(&mut stream)?;
    for kernels in [0, 1] {
        let step = |q: &mut Queue, c: &mut Loop| {
            q.repeat_while(
                10,
                c,
                |c| &mut c.go,
                |q, c| (0..kernels).try_for_each(|_| gpu.advance(q, &mut c.state, 0)),
            )
        };
        assert_fails!(
            Graph::freeze(&mut stream, &mut carried, step),
            Error::ControlFlow { .. }
        );
        assert_fails!(
            replayer.run(&mut stream, |q| step(q, &mut carried)),
            Error::ControlFlow { .. }
        );
        assert_fails!(
            step(&mut stream.queue(), &mut carried),
            Error::ControlFlow { .. }
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_body_that_reads_back_is_driven_by_the_host_and_counted() -> Result<()> {
    let gpu = Gpu::take()?;
    let target = gpu.stream()?.upload(&[3])?;
    let step = |q: &mut Queue, c: &mut Loop| {
        c.run(&gpu, q, 10, &target, |q, c| {
            c.ping_pong(&gpu, q)?;
            let salt = q.read(c.state.slice(..1))?[0];
            gpu.advance(q, &mut c.state, salt)
        })
    };
    let replayer = gpu.compare(
        4,
        Loop::new,
        |q, c, _| step(q, c),
        |stream, c| Ok((stream.read(&c.state)?, c.outcome(stream)?)),
    )?;
    assert_eq!(replayer.stats().fallbacks.host_loop, 4);

    let mut stream = gpu.stream()?;
    let mut carried = Loop::new(&mut stream)?;
    assert_fails!(
        Graph::freeze(&mut stream, &mut carried, step),
        Error::NotRecordable { .. }
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_body_holds_eleven_thousand_temporaries() -> Result<()> {
    const TEMPORARIES: u32 = 11_436;
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let (mut carried, target) = (Loop::new(&mut stream)?, stream.upload(&[2])?);
    let len = |index: u32| 1 + index as usize % LEN;

    // The driver allows no allocation node in a body, and freezing has no fallback.
    let mut graph = Graph::freeze(&mut stream, &mut carried, |q, c| {
        c.run(&gpu, q, 10, &target, |q, c| {
            let mut last = q.alloc(LEN)?;
            q.copy(&mut last, &c.state)?;
            for index in 1..TEMPORARIES {
                let mut next = q.alloc(len(index))?;
                gpu.mix(q, &last, &mut next, index)?;
                last = next;
            }
            gpu.stir(q, &last, &mut c.state, 0)
        })
    })?;
    graph.launch(&mut stream, &mut carried)?;

    let mut expected = host::seeded(0);
    for _ in 0..2 {
        let last = (1..TEMPORARIES).fold(expected.clone(), |last, index| {
            host::mixed(&last, len(index), index)
        });
        host::stir(&last, &mut expected, 0);
    }
    assert_eq!(stream.read(&carried.state)?, expected);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_body_that_counts_in_a_cell_is_an_error() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let (mut carried, target) = (Loop::new(&mut stream)?, stream.upload(&[3])?);
    let position = Cell::new(0);
    let step = |q: &mut Queue, c: &mut Loop| {
        c.run(&gpu, q, 10, &target, |q, c| {
            gpu.advance(q, &mut c.state, position.replace(position.get() + 1))
        })
    };
    let replayed = Replayer::new().run(&mut stream, |q| step(q, &mut carried));
    assert!(assert_fails!(replayed, Error::ControlFlow { .. }).contains("host state"));
    let frozen = Graph::freeze(&mut stream, &mut carried, step);
    assert!(assert_fails!(frozen, Error::NotRecordable { .. }).contains("host state"));
    assert_eq!(stream.read(&carried.state)?, host::seeded(0));
    Ok(())
}
