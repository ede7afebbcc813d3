//! Frozen graphs fail closed.

use std::mem;

use cuda_replay::{Buffer, Error, Graph, Queue, Result, Stream, carried};

use crate::support::{Gpu, LEN, assert_fails, host, seeded};

carried! {
    struct Layer {
        state: Buffer<u32>,
        spare: Buffer<u32>,
    }
}

impl Layer {
    fn new(stream: &mut Stream) -> Result<Self> {
        Ok(Self {
            state: seeded(stream, 0)?.named("state"),
            spare: stream.zeros(LEN)?.named("spare"),
        })
    }

    fn step(&mut self, gpu: &Gpu, q: &mut Queue) -> Result<()> {
        gpu.mix(q, &self.state, &mut self.spare, 0)?;
        mem::swap(&mut self.state, &mut self.spare);
        Ok(())
    }
}

#[test]
#[ignore = "needs a GPU"]
fn freezing_runs_nothing_and_leaves_the_handles_as_they_were() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let mut layer = Layer::new(&mut stream)?;
    let _graph = Graph::freeze(&mut stream, &mut layer, |q, layer| layer.step(&gpu, q))?;
    assert_eq!(stream.read(&layer.state)?, host::seeded(0));
    assert_eq!(stream.read(&layer.spare)?, [0; LEN]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn swaps_are_followed_inside_the_graph_and_between_launches() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let (mut layer, mut expected) = (Layer::new(&mut stream)?, host::seeded(0));
    let mut graph = Graph::freeze(&mut stream, &mut layer, |q, layer| layer.step(&gpu, q))?;
    for frozen in [true, true, true, false, true, true, false, false, true] {
        match frozen {
            true => graph.launch(&mut stream, &mut layer)?,
            false => layer.step(&gpu, &mut stream.queue())?,
        }
        assert_eq!(stream.read(&layer.spare)?, expected);
        expected = host::mixed(&expected, LEN, 0);
        assert_eq!(stream.read(&layer.state)?, expected);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn replacing_a_carried_buffer_is_an_error_that_names_it() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let mut layer = Layer::new(&mut stream)?;
    let mut graph = Graph::freeze(&mut stream, &mut layer, |q, layer| {
        gpu.advance(q, &mut layer.state, 1)
    })?;
    graph.launch(&mut stream, &mut layer)?;

    let old = mem::replace(&mut layer.state, seeded(&mut stream, 1)?);
    let message = assert_fails!(graph.launch(&mut stream, &mut layer), Error::Stale { .. });
    assert!(message.contains("state"), "{message}");
    assert_eq!(stream.read(&old)?, host::advanced(0, [1]));

    // A successor may have the very address of the dropped buffer.
    drop(old);
    layer.state = seeded(&mut stream, 2)?;
    assert_fails!(graph.launch(&mut stream, &mut layer), Error::Stale { .. });
    assert_eq!(stream.read(&layer.state)?, host::seeded(2));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn dropping_a_buffer_that_is_only_read_is_an_error_that_names_it() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let (weights, mut y) = (
        seeded(&mut stream, 1)?.named("weights"),
        seeded(&mut stream, 0)?,
    );
    let mut graph = Graph::freeze(&mut stream, &mut y, |q, y| gpu.stir(q, &weights, y, 0))?;
    drop(seeded(&mut stream, 2)?);
    graph.launch(&mut stream, &mut y)?;

    drop(weights);
    for _ in 0..2 {
        let message = assert_fails!(graph.launch(&mut stream, &mut y), Error::Stale { .. });
        assert!(message.contains("weights"), "{message}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_launch_with_other_state_is_an_error() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let mut layers = vec![Layer::new(&mut stream)?, Layer::new(&mut stream)?];
    let mut graph = Graph::freeze(&mut stream, &mut layers, |q, layers| {
        layers.iter_mut().try_for_each(|layer| layer.step(&gpu, q))
    })?;

    assert_fails!(graph.launch(&mut stream, &mut ()), Error::Stale { .. });
    layers.push(Layer::new(&mut stream)?);
    assert_fails!(graph.launch(&mut stream, &mut layers), Error::Stale { .. });
    layers.remove(0);
    assert_fails!(graph.launch(&mut stream, &mut layers), Error::Stale { .. });
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn host_work_cannot_be_frozen() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let mut x = seeded(&mut stream, 0)?;
    assert_fails!(
        Graph::freeze(&mut stream, &mut x, |q, x| q.read(&*x).map(drop)),
        Error::NotRecordable { .. }
    );
    assert_fails!(
        Graph::freeze(&mut stream, &mut x, |q, x| q
            .eagerly(|q| gpu.advance(q, x, 1))),
        Error::NotRecordable { .. }
    );
    assert_eq!(stream.read(&x)?, host::seeded(0));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_update_changes_the_chosen_argument_from_the_next_launch_on() -> Result<()> {
    const SALT: usize = 2;
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let mut x = seeded(&mut stream, 0)?;
    let mut graph = Graph::freeze(&mut stream, &mut x, |q, x| {
        (1..=3).try_for_each(|salt| gpu.advance(q, &mut *x, salt))
    })?;
    let second_salt = graph.argument::<u32>(&gpu.kernels.stir, 1, SALT)?;

    // Every update is made while the launches before it are still queued.
    gpu.stall(&mut stream.queue(), &mut x)?;
    graph.launch(&mut stream, &mut x)?;
    for salt in [20, 200] {
        // SAFETY: any salt is valid.
        unsafe { graph.set(&second_salt, salt) }?;
        graph.launch(&mut stream, &mut x)?;
    }
    graph.launch(&mut stream, &mut x)?;
    assert_eq!(
        stream.read(&x)?,
        host::advanced(0, [1, 2, 3, 1, 20, 3, 1, 200, 3, 1, 200, 3])
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_update_holds_in_both_phases_of_a_swap() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let (mut layer, mut expected) = (Layer::new(&mut stream)?, host::seeded(0));
    let mut graph = Graph::freeze(&mut stream, &mut layer, |q, layer| layer.step(&gpu, q))?;
    let argument = graph.argument::<u32>(&gpu.kernels.mix, 0, 2)?;
    for salt in 1..4 {
        // SAFETY: any salt is valid.
        unsafe { graph.set(&argument, salt) }?;
        for _ in 0..3 {
            graph.launch(&mut stream, &mut layer)?;
            expected = host::mixed(&expected, LEN, salt);
        }
    }
    assert_eq!(stream.read(&layer.state)?, expected);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_argument_must_exist_be_a_value_and_have_the_type() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let mut x = seeded(&mut stream, 0)?;
    let graph = Graph::freeze(&mut stream, &mut x, |q, x| gpu.advance(q, x, 1))?;
    let stir = &gpu.kernels.stir;
    assert!(
        graph.argument::<u32>(&gpu.kernels.mix, 0, 2).is_err(),
        "no such kernel"
    );
    assert!(graph.argument::<u32>(stir, 1, 2).is_err(), "no such launch");
    assert!(
        graph.argument::<u32>(stir, 0, 4).is_err(),
        "no such parameter"
    );
    assert!(graph.argument::<u64>(stir, 0, 2).is_err(), "another size");
    assert!(graph.argument::<[u64; 2]>(stir, 0, 1).is_err(), "a view");

    let argument = graph.argument::<u32>(stir, 0, 2)?;
    let mut another = Graph::freeze(&mut stream, &mut x, |q, x| gpu.advance(q, x, 1))?;
    // SAFETY: any salt is valid.
    let updated = unsafe { another.set(&argument, 2) };
    assert!(updated.is_err(), "another graph's argument");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_moves_between_streams_and_outlives_the_one_that_froze_it() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut origin = gpu.stream()?;
    let mut x = seeded(&mut origin, 0)?;
    let mut graph = Graph::freeze(&mut origin, &mut x, |q, x| {
        let mut scratch = q.alloc(LEN)?;
        gpu.mix(q, &*x, &mut scratch, 0)?;
        gpu.mix_after(100, q, &scratch, x, 0)
    })?;
    drop(origin);

    let mut streams = [gpu.stream()?, gpu.stream()?];
    (0..6).try_for_each(|launch| graph.launch(&mut streams[launch % 2], &mut x))?;
    assert_eq!(
        streams[0].read(&x)?,
        (0..12).fold(host::seeded(0), |x, _| host::mixed(&x, LEN, 0))
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn moving_a_buffer_to_another_container_is_an_error() -> Result<()> {
    let gpu = Gpu::take()?;
    let mut stream = gpu.stream()?;
    let mut pair = (Some(seeded(&mut stream, 0)?), None);
    let mut graph = Graph::freeze(&mut stream, &mut pair, |q, (first, _)| {
        first.iter_mut().try_for_each(|x| gpu.advance(q, x, 1))
    })?;
    mem::swap(&mut pair.0, &mut pair.1);
    assert_fails!(graph.launch(&mut stream, &mut pair), Error::Stale { .. });

    let moving = Graph::freeze(&mut stream, &mut pair, |_, (first, second)| {
        mem::swap(first, second);
        Ok(())
    });
    assert_fails!(moving, Error::ControlFlow { .. });
    Ok(())
}
