//! What each sequence gets, whatever the mode and whatever the other rows do.

use crate::toy::{BLOCK_SIZE, MODES, Rig, TOY, VOCABULARY, expected, forward, greedy};
use cuda_replay::decode::{Config, Decoder, Finish, Mode, Request, Step};
use cuda_replay::ops::Settings;
use cuda_replay::{Device, Error, Result, Stream, bf16};
use test_support::kernels::toy_model::Toy;

fn sampled(prompt: &[u32], seed: u64, max_tokens: usize) -> Request<'_> {
    let sampling = Settings {
        top_k: 20,
        top_p: 0.9,
        repetition_penalty: 1.3,
        frequency_penalty: 0.2,
        seed,
        ..Settings::default()
    };
    Request {
        sampling,
        ..greedy(prompt, max_tokens)
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_row_has_its_own_prompt_stop_tokens_and_limit() -> Result<()> {
    for mode in MODES {
        let mut rig = Rig::new(TOY, 5, 64, mode)?;
        assert_eq!(rig.decoder.fallback(), None);
        let until_stop = expected(&[7], 9);
        let stopped = Request {
            stop_tokens: &[0, until_stop[8]],
            ..greedy(&[7], 50)
        };
        let cases = [
            (0, greedy(&[1, 2, 3, 4, 5], 1), 1, Finish::Length),
            (1, stopped, 9, Finish::Stop),
            (3, greedy(&[9, 8], 30), 30, Finish::Length),
            (4, greedy(&[3; 10], usize::MAX), 54, Finish::Length),
        ];
        let readers: Result<Vec<_>> = cases
            .iter()
            .map(|(row, request, ..)| rig.admit(*row, request))
            .collect();
        let mut steps = 0;
        for ((row, request, count, finish), tokens) in cases.iter().zip(readers?) {
            let pause = rig.run()?;
            steps += pause.steps;
            assert_eq!((steps, pause.ended), (*count, vec![(*row, *finish)]));
            assert_eq!(tokens.finish(), Some(*finish));
            assert_eq!(
                tokens.collect::<Result<Vec<_>>>()?,
                expected(request.prompt, *count)
            );
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn sampled_tokens_depend_on_neither_the_mode_nor_the_neighbours() -> Result<()> {
    let request = sampled(&[5, 6, 7], 42, 100);
    let alone = Rig::new(TOY, 3, 128, Mode::Eager)?.generate(0, &request)?;
    for mode in MODES {
        let mut rig = Rig::new(TOY, 3, 128, mode)?;
        let tokens = rig.admit(2, &request)?;
        for seed in 0..12 {
            let short = rig.admit(0, &sampled(&[1], seed, 1 + seed as usize % 5))?;
            let dropped = rig.admit(1, &sampled(&[2, 2], seed, 99))?;
            rig.run()?;
            assert_eq!(short.finish(), Some(Finish::Length));
            drop(dropped);
            assert_eq!(rig.run()?.ended, [(1, Finish::Cancelled)]);
            assert_eq!(rig.decoder.run_for(&mut rig.stream, 3)?.steps, 3);
        }
        rig.run_to_end()?;
        assert_eq!(tokens.collect::<Result<Vec<_>>>()?, alone);
        assert_ne!(rig.generate(2, &sampled(&[5, 6, 7], 43, 100))?, alone);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn penalty_counts_advance_on_the_device() -> Result<()> {
    let mut request = greedy(&[1], VOCABULARY);
    request.sampling.presence_penalty = 5.0; // more than the logits' range
    let mut tokens = Rig::new(TOY, 1, VOCABULARY + 1, Mode::Loop)?.generate(0, &request)?;
    tokens.sort_unstable();
    assert!(tokens.into_iter().eq(0..VOCABULARY as u32));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_row_sits_out_until_it_gets_a_block() -> Result<()> {
    for mode in MODES {
        let mut rig = Rig::new(TOY, 2, 64, mode)?;
        let request = sampled(&[1, 2], 3, 40);
        let reserved = rig.generate(0, &request)?;
        let blocks = rig.blocks(0);
        let tokens = rig.admit(
            0,
            &Request {
                blocks: &blocks[..1],
                ..request
            },
        )?;
        let other = rig.admit(1, &greedy(&[4], 20))?;
        let pause = rig.run()?;
        assert_eq!((pause.steps, pause.need_blocks), (BLOCK_SIZE - 1, vec![0]));
        assert_eq!(rig.run()?.ended, [(1, Finish::Length)]);
        assert_eq!(other.collect::<Result<Vec<_>>>()?, expected(&[4], 20));

        let mut spare = blocks[1..].chunks(1);
        while rig.run()?.need_blocks == [0] {
            rig.decoder
                .add_blocks(&mut rig.stream, 0, spare.next().unwrap())?;
        }
        assert_eq!(tokens.collect::<Result<Vec<_>>>()?, reserved);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn finished_and_empty_rows_write_to_no_slot() -> Result<()> {
    let mut rig = Rig::new(TOY, 4, 32, Mode::Loop)?;
    let readers = [
        rig.admit(1, &greedy(&[1], 3))?,
        rig.admit(2, &greedy(&[2], 30))?,
    ];
    rig.run_to_end()?;
    let cache = rig.stream.read(rig.decoder.carried())?;
    let written = cache
        .chunks(32)
        .map(|row| row.iter().filter(|&&slot| slot != 0).count());
    assert_eq!(written.collect::<Vec<_>>(), [0, 3, 30, 0]);
    assert_eq!(readers.map(Iterator::count), [3, 30]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_largest_batch_runs_on_a_contiguous_cache() -> Result<()> {
    let (rows, context) = (1024, 8);
    let mut stream = Stream::new(&Device::new(0)?)?;
    let forward = forward(
        stream.device(),
        Toy {
            block_size: context as i32,
            ..TOY
        },
    )?;
    let cache = stream.zeros(rows * context)?;
    let mut decoder = Decoder::new(
        &mut stream,
        Config::new(rows, VOCABULARY, context),
        cache,
        forward,
    )?;
    let admit = |row| decoder.admit(&mut stream, row, &greedy(&[row as u32 % 999], 7));
    let readers = (0..rows).map(admit).collect::<Result<Vec<_>>>()?;
    assert_eq!(decoder.run(&mut stream)?.ended.len(), rows);
    for (row, tokens) in (0..).zip(readers) {
        assert_eq!(
            tokens.collect::<Result<Vec<_>>>()?,
            expected(&[row % 999], 7)
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn logits_may_be_16_bit() -> Result<()> {
    let mut stream = Stream::new(&Device::new(0)?)?;
    let mut decoder = Decoder::new(
        &mut stream,
        Config::new(1, 10, 8),
        (),
        |q, (), step: Step<bf16>| q.fill(step.logits.slice(6..7), bf16::ONE),
    )?;
    let tokens = decoder.admit(&mut stream, 0, &greedy(&[1], 3))?;
    decoder.run(&mut stream)?;
    assert_eq!(tokens.collect::<Result<Vec<_>>>()?, [6; 3]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_refused_request_leaves_the_rows_as_they_were() -> Result<()> {
    let mut rig = Rig::new(TOY, 2, 16, Mode::Loop)?;
    let tokens = rig.admit(0, &greedy(&[1], 10))?;
    let valid = Request {
        blocks: &[4],
        ..greedy(&[1], 3)
    };
    let mut cold = valid.clone();
    cold.sampling.temperature = -1.0;
    let long = Request {
        prompt: &[1; 5],
        ..valid.clone()
    };
    for (row, request) in [(0, &valid), (2, &valid), (1, &cold), (1, &long)] {
        let refused = rig.decoder.admit(&mut rig.stream, row, request);
        assert!(matches!(refused, Err(Error::Invalid { .. })));
    }
    assert!(rig.decoder.add_blocks(&mut rig.stream, 1, &[4]).is_err());
    assert_eq!(rig.run()?.ended, [(0, Finish::Length)]);
    assert_eq!(tokens.collect::<Result<Vec<_>>>()?, expected(&[1], 10));
    Ok(())
}
