//! Slots, penalties, loops, log-probabilities and refusals.

use cuda_replay::ops::{Draw, Logprob, MAX_WIDTH, Rows, SampleOptions, Sampler, Settings};
use cuda_replay::{Buffer, Condition, Graph, LaunchConfig, Queue, Replayer, Result, bytemuck};
use test_support::kernels::graphs;

use crate::data::Shape;
use crate::gpu::{OneRow, assert_refused, filters, stream, tokens};
use crate::reference::{Distribution, penalised, ranking};

fn with_penalties(logits: &[f32], filters: Settings) -> Settings {
    let likeliest = ranking(logits);
    Settings {
        logit_bias: vec![
            (likeliest[0], f32::NEG_INFINITY),
            (likeliest[2], 0.25),
            (likeliest[9], 0.5),
        ],
        repetition_penalty: 1.05,
        frequency_penalty: 0.03,
        presence_penalty: 0.2,
        ..filters
    }
}

#[test]
#[ignore = "needs a GPU"]
fn penalties_advance_on_the_device_and_a_resumed_sequence_goes_on_the_same() -> Result<()> {
    for filters in [
        Settings::greedy(),
        filters(0.5, 0, 0.9, 0.0),
        filters(0.5, 20, 1.0, 0.0),
    ] {
        let mut row = OneRow::new(&Shape::Peaked.row(9001, 3), 1)?;
        row.prompt = ranking(&row.logits)[1..40]
            .iter()
            .copied()
            .step_by(2)
            .collect();
        row.prompt.push(ranking(&row.logits)[2]);
        let settings = with_penalties(&row.logits, filters);
        row.reset(&settings)?;
        let mut output = Vec::new();
        for draw in 0..300 {
            let token = row.draw(1)?[0];
            let logits = penalised(&row.logits, &settings, &row.prompt, &output);
            assert!(
                Distribution::new(&logits, &settings).gives(0, draw, token),
                "draw {draw}"
            );
            output.extend(token);
        }
        // A count this high has outgrown its mark.
        let count = |token| output.iter().filter(|&other| other == token).count();
        let is_plain = |token| {
            settings
                .logit_bias
                .iter()
                .all(|(biased, _)| biased != token)
        };
        assert!(
            output
                .iter()
                .any(|token| is_plain(token) && count(token) > 14)
        );

        for done in [0, 150] {
            row.sampler.resume(
                &mut row.stream.queue(),
                0,
                &settings,
                &row.prompt,
                &output[..done],
            )?;
            for &token in &output[done..done + 50] {
                assert_eq!(row.draw(1)?, [Some(token)]);
            }
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn rows_find_their_slots_and_inactive_rows_change_nothing() -> Result<()> {
    let row = Shape::Diffuse.row(40_000, 1);
    let mut plain = OneRow::new(&row, 3)?;
    plain.reset(&Settings::default())?;
    let (first, second) = (plain.draw(3)?, plain.draw(3)?);
    plain.reset(&Settings::default())?;

    let OneRow {
        mut stream,
        mut sampler,
        ..
    } = plain;
    let logits = stream.upload(&row)?;
    let untouched: Draw = bytemuck::cast(123_456);
    let mut run = |slots: &[i32]| {
        let mut draws = stream.upload(&vec![untouched; slots.len()])?;
        let rows = Rows::strided(&logits, slots.len(), row.len(), 0)?;
        let slots = stream.upload(slots)?;
        let options = SampleOptions {
            slots: slots.view(),
            ..SampleOptions::default()
        };
        sampler.sample_with(&mut stream.queue(), rows, &mut draws, options)?;
        stream.read(&draws)
    };
    let draw = |token: Option<u32>| bytemuck::cast::<_, Draw>(token.expect("a token"));
    assert_eq!(
        run(&[2, -1, 0, 3, 2, i32::MIN])?,
        [
            draw(first[2]),
            untouched,
            draw(first[0]),
            Draw::BAD_SLOT,
            Draw::BAD_SLOT,
            untouched
        ]
    );
    assert_eq!(run(&[0, 1, 2])?, [second[0], first[1], second[2]].map(draw));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn eager_replayed_and_looped_draws_are_the_same() -> Result<()> {
    const STEPS: u32 = 40;
    let mut stream = stream()?;
    let kernels = graphs::Kernels::load(stream.device())?;
    let row = Shape::Peaked.row(50_257, 1);
    let logits = stream.upload(&row.repeat(3))?;
    let batch = [
        filters(1.0, 0, 0.9, 0.0),
        filters(1.0, 50, 0.9, 0.0),
        Settings::greedy(),
    ];

    type State = (Sampler, Buffer<Draw>, Buffer<u32>);
    let step = |q: &mut Queue, (sampler, draws, digest): &mut State| {
        sampler.sample(q, Rows::new(&logits, row.len())?, &mut *draws)?;
        // SAFETY: it stays inside its views with any grid.
        unsafe {
            kernels.stir(
                q,
                LaunchConfig::new(1, 32),
                draws.view().cast::<u32>()?,
                digest,
                0,
                0,
            )
        }
    };
    let mut digests = Vec::new();
    for mode in ["eager", "replayed", "looped"] {
        let mut sampler = Sampler::with_penalties(&mut stream, 3, row.len())?;
        for (slot, filters) in batch.iter().enumerate() {
            sampler.reset(
                &mut stream.queue(),
                slot,
                &with_penalties(&row, filters.clone()),
                &[5],
            )?;
        }
        let state = (sampler, stream.alloc(3)?, stream.zeros(3)?);
        let mut carried = (state, Condition::new(&mut stream, 1)?);
        let mut replayer = Replayer::new();
        match mode {
            "eager" => (0..STEPS).try_for_each(|_| step(&mut stream.queue(), &mut carried.0))?,
            "replayed" => (0..STEPS)
                .try_for_each(|_| replayer.run(&mut stream, |q| step(q, &mut carried.0)))?,
            _ => Graph::freeze(&mut stream, &mut carried, |q, carried| {
                q.repeat_while(
                    STEPS,
                    carried,
                    |c| &mut c.1,
                    |q, (state, go)| {
                        step(q, state)?;
                        go.set(q, 1)
                    },
                )
            })?
            .launch(&mut stream, &mut carried)?,
        }
        digests.push(stream.read(&carried.0.2)?);
    }
    assert!(
        digests.iter().all(|digest| *digest == digests[0]),
        "{digests:?}"
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn logprobs_are_those_of_the_raw_logits() -> Result<()> {
    let mut stream = stream()?;
    for (width, top, blocks) in [(49_152, 20, 16), (50_257, 5, 1), (3000, 0, 2), (12, 20, 1)] {
        let rows = [Shape::SmolLm2, Shape::Tied, Shape::Peaked].map(|shape| shape.row(width, 0));
        let logits = stream.upload(&rows.concat())?;
        let mut sampler = Sampler::with_penalties(&mut stream, 3, width)?;
        sampler.force_blocks_per_row(blocks)?;
        let (mut draws, mut entries) = (stream.alloc(3)?, stream.alloc::<Logprob>(3 * (top + 1))?);
        let q = &mut stream.queue();
        sampler.reset(
            q,
            0,
            &with_penalties(&rows[0], filters(2.0, 30, 0.9, 0.0)),
            &[],
        )?;
        let options = SampleOptions {
            logprobs: entries.view_mut(),
            top_logprobs: top,
            ..SampleOptions::default()
        };
        sampler.sample_with(q, Rows::new(&logits, width)?, &mut draws, options)?;

        let entries = stream.read(&entries)?;
        for ((row, entries), drawn) in rows
            .iter()
            .zip(entries.chunks(top + 1))
            .zip(tokens(&mut stream, &draws)?)
        {
            let log_mass = row.iter().map(|&x| f64::from(x).exp()).sum::<f64>().ln();
            let likeliest = ranking(row)
                .into_iter()
                .map(Some)
                .chain(std::iter::repeat(None));
            for (entry, token) in entries.iter().zip([drawn].into_iter().chain(likeliest)) {
                assert_eq!(entry.draw.token().ok(), token);
                let expected =
                    token.map_or(f64::NEG_INFINITY, |t| f64::from(row[t as usize]) - log_mass);
                let got = f64::from(entry.logprob);
                assert!(
                    got == expected || (got - expected).abs() < 1e-5,
                    "{got} for {expected}"
                );
            }
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn bad_arguments_are_refused_by_name() -> Result<()> {
    let mut stream = stream()?;
    assert_refused(Sampler::new(&mut stream, 0, 10), "slots");
    assert_refused(Sampler::new(&mut stream, 1, MAX_WIDTH + 1), "vocabulary");
    let mut sampler = Sampler::new(&mut stream, 2, 10)?;
    let (logits, words) = (stream.zeros::<f32>(30)?, stream.zeros::<u32>(3)?);
    let mut draws = stream.alloc::<Draw>(3)?;
    let (q, plain) = (&mut stream.queue(), Settings::default());

    assert_refused(sampler.reset(q, 2, &plain, &[]), "slot");
    assert_refused(sampler.reset(q, 0, &plain, &[10]), "prompt");
    assert_refused(sampler.resume(q, 0, &plain, &[], &[10]), "output");
    assert_refused(
        sampler.reset(q, 0, &filters(1.0, 0, 2.0, 0.0), &[]),
        "top_p",
    );
    let biased = |token| Settings {
        logit_bias: vec![(token, 1.0)],
        ..Settings::default()
    };
    assert_refused(sampler.reset(q, 0, &biased(10), &[]), "logit_bias");
    assert_refused(sampler.reset(q, 0, &biased(9), &[]), "settings");
    assert_refused(sampler.force_blocks_per_row(3), "blocks_per_row");

    assert_refused(Rows::new(&logits, 0), "rows");
    assert_refused(Rows::new(&logits, 7), "rows");
    assert_refused(Rows::strided(&logits, 2, 10, 21), "rows");
    assert_refused(Rows::strided(&logits, 3, 10, usize::MAX), "rows");
    let two = Rows::new(logits.slice(..20), 10)?;
    assert_refused(
        sampler.sample(q, Rows::new(&logits, 15)?, draws.slice_mut(..2)),
        "logits",
    );
    assert_refused(
        sampler.sample(q, Rows::new(&logits, 10)?, &mut draws),
        "logits",
    );
    assert_refused(sampler.sample(q, two, &mut draws), "draws");
    let none = SampleOptions::default;
    for (options, field) in [
        (
            SampleOptions {
                slots: words.view().cast()?,
                ..none()
            },
            "slots",
        ),
        (
            SampleOptions {
                allowed: words.view(),
                ..none()
            },
            "allowed",
        ),
        (
            SampleOptions {
                top_logprobs: 21,
                ..none()
            },
            "top_logprobs",
        ),
        (
            SampleOptions {
                top_logprobs: 1,
                ..none()
            },
            "logprobs",
        ),
    ] {
        assert_refused(
            sampler.sample_with(q, two, draws.slice_mut(..2), options),
            field,
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn history_of_one_slot_does_not_leak_into_the_next_sequence() -> Result<()> {
    let mut row = OneRow::new(&[3.0, 2.5, 0.0], 1)?;
    let once_each = Settings {
        presence_penalty: 10.0,
        ..Settings::greedy()
    };
    for (settings, expected) in [
        (&once_each, [0, 1, 2]),
        (&Settings::greedy(), [0; 3]),
        (&once_each, [0, 1, 2]),
    ] {
        row.reset(settings)?;
        for token in expected {
            assert_eq!(row.draw(1)?, [Some(token)]);
        }
    }
    Ok(())
}
