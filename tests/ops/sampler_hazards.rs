//! Inputs on which other engines' samplers have gone wrong.

use std::collections::HashSet;

use cuda_replay::ops::{Draw, DrawError, Rows, Sampler, Settings};
use cuda_replay::{Graph, Result};

use crate::data::Shape;
use crate::gpu::{OneRow, filters, stream, tokens};
use crate::random::{POINTS, point};
use crate::reference::Distribution;
use crate::sampler_kept::{assert_keeps, probed_row};

/// Settings that take each internal path.
fn every_path() -> [Settings; 6] {
    [
        Settings::greedy(),
        filters(1.0, 0, 1.0, 0.0),
        filters(1.0, 0, 0.9, 0.01),
        filters(1.0, 50, 1.0, 0.0),
        filters(1.0, 1000, 0.9, 0.0),
        filters(1.0, 5000, 0.9, 0.0),
    ]
}

#[test]
#[ignore = "needs a GPU"]
fn a_replayed_graph_draws_afresh_and_follows_a_new_seed() -> Result<()> {
    const WIDTH: u64 = 1 << 15;
    let mut stream = stream()?;
    let logits = stream.zeros::<f32>(WIDTH as usize)?;
    let mut state = (
        Sampler::new(&mut stream, 1, logits.len())?,
        stream.alloc::<Draw>(1)?,
    );
    let mut graph = Graph::freeze(&mut stream, &mut state, |q, (sampler, draws)| {
        sampler.sample(q, Rows::new(&logits, logits.len())?, draws)
    })?;
    for seed in [1, 2, 1] {
        state.0.reset(
            &mut stream.queue(),
            0,
            &Settings {
                seed,
                ..Settings::default()
            },
            &[],
        )?;
        let mut distinct = HashSet::new();
        for draw in 0..64 {
            graph.launch(&mut stream, &mut state)?;
            let token = stream.read(&state.1)?[0].token()?;
            assert_eq!(u64::from(token), point(seed, draw, 0) / (POINTS / WIDTH));
            distinct.insert(token);
        }
        assert!(distinct.len() > 60);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_nucleus_that_ends_among_equal_logits_keeps_the_lowest_ids() -> Result<()> {
    let mut logits = vec![f32::NEG_INFINITY; 70_000];
    let equal: Vec<u32> = (0..2000).map(|i| 35 * i + 11).collect();
    equal
        .iter()
        .for_each(|&token| logits[token as usize] = -2.5);
    let mut row = probed_row(&logits)?;
    for blocks in [1, 16] {
        row.sampler.force_blocks_per_row(blocks)?;
        // Each p is reached exactly.
        for (top_k, top_p, kept) in [(0, 0.125, 250), (1000, 0.25, 250), (1600, 0.5, 800)] {
            assert_eq!(
                assert_keeps(&mut row, &filters(0.7, top_k, top_p, 0.0))?,
                equal[..kept]
            );
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_nucleus_goes_by_probability_when_likely_tokens_have_high_ids() -> Result<()> {
    let mut logits = Shape::Diffuse.row(129_280, 5);
    (0..40).for_each(|i| logits[129_279 - 701 * i] = 13.0 + 0.05 * i as f32);
    let mut row = probed_row(&logits)?;
    for top_k in [0, 100] {
        let kept = assert_keeps(&mut row, &filters(1.0, top_k, 0.9, 0.0))?;
        assert!(kept.len() > 20 && kept.iter().all(|&token| token > 100_000));
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn nan_and_infinities_give_a_candidate_or_say_that_there_is_none() -> Result<()> {
    let (nan, inf) = (f32::NAN, f32::INFINITY);
    // Most logits, the others, and the tokens that may be drawn.
    let cases: [(f32, &[_], &[u32]); 6] = [
        (nan, &[], &[]),
        (-inf, &[(5, nan), (6, -nan)], &[]),
        (nan, &[(9000, -1e30)], &[9000]),
        (-inf, &[(0, nan), (10_006, f32::MIN)], &[10_006]),
        (3.0, &[(77, inf), (78, nan), (8000, inf)], &[77, 8000]),
        (f32::MIN, &[(300, f32::MAX)], &[300]),
    ];
    for (most, others, candidates) in cases {
        let mut logits = vec![most; 10_007];
        others
            .iter()
            .for_each(|&(token, logit)| logits[token] = logit);
        let mut row = OneRow::new(&logits, 32)?;
        for settings in every_path() {
            row.reset(&settings)?;
            let expected: HashSet<_> = match candidates {
                [] => [None].into(),
                [first, ..] if settings.temperature == 0.0 => [Some(*first)].into(),
                all => all.iter().copied().map(Some).collect(),
            };
            assert_eq!(
                HashSet::from_iter(row.draw(32)?),
                expected,
                "{others:?} with {settings:?}"
            );
        }
    }
    assert_eq!(Draw::NO_CANDIDATE.token(), Err(DrawError::NoCandidate));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn extreme_settings_in_one_batch_each_draw_as_if_alone() -> Result<()> {
    const WIDTH: usize = 5003;
    let mut batch = Vec::new();
    for temperature in [0.0, 1e-40, 1.0, 1e30] {
        for top_k in [0, 1, 40, WIDTH as u32, 1 << 30] {
            for (top_p, min_p) in [
                (0.0, 0.0),
                (1e-30, 0.0),
                (0.5, 0.0),
                (1.0, 0.0),
                (1.0, 0.99),
            ] {
                batch.push(Settings {
                    seed: batch.len() as u64,
                    ..filters(temperature, top_k, top_p, min_p)
                });
            }
        }
    }
    let rows: Vec<_> = batch
        .iter()
        .map(|settings| Shape::Peaked.row(WIDTH, settings.seed))
        .collect();
    let mut stream = stream()?;
    let logits = stream.upload(&rows.concat())?;
    let mut sampler = Sampler::new(&mut stream, batch.len(), WIDTH)?;
    let (mut draws, mut alone) = (stream.alloc(batch.len())?, stream.alloc(batch.len())?);
    let q = &mut stream.queue();
    for (slot, settings) in batch.iter().enumerate() {
        sampler.reset(q, slot, settings, &[])?;
    }
    sampler.sample(q, Rows::new(&logits, WIDTH)?, &mut draws)?;
    assert!(sampler.path_counts(q)?.greedy > 0);
    for (i, (settings, row)) in batch.iter().zip(&rows).enumerate() {
        let own = q.read(logits.slice(i * WIDTH..(i + 1) * WIDTH))?;
        assert_eq!(&own, row, "the logits were changed");
        sampler.reset(q, 0, settings, &[])?;
        sampler.sample(
            q,
            Rows::new(logits.slice(i * WIDTH..(i + 1) * WIDTH), WIDTH)?,
            alone.slice_mut(i..=i),
        )?;
    }
    let drawn = tokens(&mut stream, &draws)?;
    assert_eq!(drawn, tokens(&mut stream, &alone)?);
    for ((settings, row), token) in batch.iter().zip(&rows).zip(drawn) {
        assert!(
            Distribution::new(row, settings).gives(settings.seed, 0, token),
            "{settings:?}: {token:?}"
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_masked_token_is_never_drawn_at_the_extremes_of_the_random_bits() -> Result<()> {
    const WIDTH: usize = 8192;
    // The masked tokens are the likeliest, and begin and end every pack, tile and stripe.
    let is_allowed =
        |token: usize| (1..7).contains(&(token % 8)) && (600..WIDTH - 600).contains(&token);
    let logits: Vec<f32> = (0..WIDTH)
        .map(|token| if is_allowed(token) { 0.0 } else { 50.0 })
        .collect();
    let steps = (0..=256).map(|i| (i * (POINTS / 256)).clamp(1, POINTS - 2));
    let points: Vec<u64> = steps
        .flat_map(|point| [point - 1, point, point + 1])
        .collect();
    assert_eq!((points[0], points[points.len() - 1]), (0, POINTS - 1));

    let mut row = OneRow::new(&logits, points.len())?;
    let word = |w: usize| {
        (0..32)
            .map(|bit| u32::from(is_allowed(32 * w + bit)) << bit)
            .sum()
    };
    row.allowed = (0..WIDTH / 32).map(word).collect();
    for settings in every_path()
        .into_iter()
        .chain([filters(1.0, 8000, 1.0, 0.0)])
    {
        let drawn = row.draw_at(&settings, &points)?;
        assert!(
            drawn.iter().all(|&token| is_allowed(token as usize)),
            "{settings:?}"
        );
        assert_eq!(drawn[0], 601);
    }
    row.allowed.fill(0);
    assert_eq!(row.draw(2)?, [None, None]);
    Ok(())
}
