//! What the Replayer caches, counts and says.

use std::fmt::{Debug, Write};
use std::mem;
use std::sync::{Arc, Mutex};

use cuda_replay::{Buffer, Queue, Replayer, Result, Stream, View};
use tracing::{Event, Metadata, Subscriber, field::Field, span};

use crate::support::{Gpu, LEN, host, seeded};

const LAYERS: usize = 3;

/// A sequence's recurrent state on the device, and what it should be.
struct Sequence {
    layers: Vec<[Buffer<u32>; 2]>,
    expected: Vec<Vec<u32>>,
    position: u32,
}

impl Sequence {
    fn new(stream: &mut Stream, id: u32) -> Result<Self> {
        let seeds = (0..LAYERS as u32).map(|layer| 100 * id + layer);
        let layers = seeds
            .clone()
            .map(|seed| Ok([seeded(stream, seed)?, stream.zeros(LEN)?]));
        Ok(Self {
            layers: layers.collect::<Result<_>>()?,
            expected: seeds.map(host::seeded).collect(),
            position: id,
        })
    }

    fn step(&mut self, gpu: &Gpu, q: &mut Queue) -> Result<()> {
        for ([state, spare], expected) in self.layers.iter_mut().zip(&mut self.expected) {
            let mut scratch = q.alloc(LEN)?;
            gpu.mix(q, &*state, &mut scratch, self.position)?;
            gpu.mix(q, &scratch, &mut *spare, 0)?;
            mem::swap(state, spare);
            *expected = host::mixed(&host::mixed(expected, LEN, self.position), LEN, 0);
        }
        self.position += 1;
        Ok(())
    }
}

#[test]
#[ignore = "needs a GPU"]
fn eighty_sequences_in_both_phases_and_several_batch_sizes_need_no_rebuild() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let mut sequences: Vec<_> = (0..80)
        .map(|id| Sequence::new(&mut stream, id))
        .collect::<Result<_>>()?;
    for sequence in sequences.iter_mut().step_by(2) {
        sequence.step(&gpu, &mut stream.queue())?;
    }

    let mut serve = |replayer: &mut Replayer, rounds| -> Result<()> {
        for size in [1, 2, 4, 8].repeat(rounds) {
            // The members of each batch change from one round to the next.
            sequences.rotate_left(7);
            for batch in sequences.chunks_mut(size) {
                replayer.run(&mut stream, |q| {
                    batch.iter_mut().try_for_each(|s| s.step(&gpu, q))
                })?;
            }
        }
        Ok(())
    };
    serve(&mut replayer, 6)?;
    let warm = replayer.stats();
    serve(&mut replayer, 6)?;

    let stats = replayer.stats();
    assert_eq!(
        (stats.builds, stats.evictions, stats.fallbacks),
        (warm.builds, 0, warm.fallbacks)
    );
    for sequence in &sequences {
        for ([state, _], expected) in sequence.layers.iter().zip(&sequence.expected) {
            assert_eq!(&stream.read(state)?, expected);
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_step_runs_eagerly_then_builds_then_hits_or_patches() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let mut x = seeded(&mut stream, 0)?;
    let mut counts_after = |salt| -> Result<_> {
        replayer.run(&mut stream, |q| gpu.advance(q, &mut x, salt))?;
        let stats = replayer.stats();
        Ok([
            stats.steps,
            stats.fallbacks.new,
            stats.builds,
            stats.hits,
            stats.patches,
        ])
    };
    assert_eq!(counts_after(1)?, [1, 1, 0, 0, 0]);
    assert_eq!(counts_after(1)?, [2, 1, 1, 0, 0]);
    assert_eq!(counts_after(1)?, [3, 1, 1, 1, 0]);
    assert_eq!(counts_after(2)?, [4, 1, 1, 1, 1]);
    assert_eq!(counts_after(2)?, [5, 1, 1, 2, 1]);
    assert_eq!(stream.read(&x)?, host::advanced(0, [1, 1, 1, 2, 2]));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn two_recordings_that_alternate_each_keep_a_graph() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let (mut state, mut spare) = (seeded(&mut stream, 0)?, stream.zeros(LEN)?);
    let mut run = |steps| -> Result<_> {
        for _ in 0..steps {
            replayer.run(&mut stream, |q| {
                (0..101).try_for_each(|salt| {
                    gpu.mix(q, &state, &mut spare, salt)?;
                    mem::swap(&mut state, &mut spare);
                    Ok(())
                })
            })?;
        }
        Ok(replayer.stats())
    };
    let (warm, later) = (run(30)?, run(20)?);
    assert_eq!((later.hits - warm.hits, later.graphs), (20, 2), "{later:?}");
    let salts = (0..50).flat_map(|_| 0..101);
    assert_eq!(
        stream.read(&state)?,
        salts.fold(host::seeded(0), |x, salt| host::mixed(&x, LEN, salt))
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn work_marked_eager_ends_a_segment_and_keeps_its_place() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let mut x = seeded(&mut stream, 0)?;
    for _ in 0..5 {
        let was_recording = replayer.run(&mut stream, |q| {
            gpu.advance(q, &mut x, 1)?;
            let inside = q.eagerly(|q| gpu.advance(q, &mut x, 2).map(|()| q.is_recording()))?;
            gpu.stir_plain(q, View::empty(), &mut x, 3)?;
            Ok((inside, q.is_recording()))
        })?;
        assert_eq!(was_recording, (false, true));
    }
    assert_eq!(stream.read(&x)?, host::advanced(0, [1, 2, 3].repeat(5)));
    assert_eq!((replayer.stats().builds, replayer.stats().hits), (2, 6));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_very_long_step_is_several_graphs() -> Result<()> {
    let gpu = Gpu::take()?;
    let replayer = gpu.compare(
        4,
        |stream| seeded(stream, 0),
        |q, x, step| (0..9000).try_for_each(|salt| gpu.advance(q, &mut *x, salt + step)),
        |stream, x| stream.read(x),
    )?;
    let explanation = replayer.explain();
    let lengths = explanation.segments().iter().map(|s| s.operations.len());
    assert_eq!(Vec::from_iter(lengths), [4096, 4096, 808]);
    Ok(())
}

/// Keeps each event's fields as a line of text.
#[derive(Default)]
struct Lines(Mutex<Vec<String>>);

impl Subscriber for Lines {
    fn event(&self, event: &Event) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            write!(line, "{field}={value:?} ").unwrap()
        });
        self.0.lock().unwrap().push(line);
    }

    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
#[ignore = "needs a GPU"]
fn tracing_says_once_which_argument_differed() -> Result<()> {
    let gpu = Gpu::take()?;
    let (mut stream, mut replayer) = (gpu.stream()?, Replayer::new());
    let mut x = seeded(&mut stream, 0)?;
    let lines = Arc::new(Lines::default());
    tracing::subscriber::with_default(lines.clone(), || {
        let mut salts = [123_456; 3].into_iter().chain(654_321..654_421);
        salts.try_for_each(|salt| replayer.run(&mut stream, |q| gpu.advance(q, &mut x, salt)))
    })?;

    let lines = lines.0.lock().unwrap();
    let differences: Vec<_> = lines.iter().filter(|line| line.contains("654")).collect();
    assert_eq!(differences.len(), 1, "{lines:#?}");
    for expected in ["stir", "argument", "123456", "654321"] {
        assert!(
            differences[0].contains(expected),
            "no {expected} in {differences:?}"
        );
    }
    assert!(lines.len() < 10, "{lines:#?}");
    Ok(())
}
