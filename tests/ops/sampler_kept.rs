//! Which tokens can be drawn, found by aiming the random number at each.

use cuda_replay::ops::Settings;
use cuda_replay::{Result, bf16, f16};
use serde_json::Value;

use crate::data::{Float, SMOLLM2_VOCABULARY, Shape};
use crate::gpu::{OneRow, filters};
use crate::random::POINTS;
use crate::reference::{Distribution, penalised};

/// The most tokens that are probed in a row.
const PROBES: usize = 512;

/// For each token, a point at which it is proposed, if there is one. Proposals rise with the
/// point, so a bisection finds it, and the reference gives only the first guess.
fn points_of<T: Float>(
    row: &mut OneRow<T>,
    settings: &Settings,
    reference: &Distribution,
    tokens: &[u32],
) -> Result<Vec<(u32, u64)>> {
    let unfiltered = Settings {
        top_p: 1.0,
        min_p: 0.0,
        ..settings.clone()
    };
    let guesses = reference.first_points();
    let mut searches: Vec<_> = tokens
        .iter()
        .map(|&t| (t, guesses[t as usize], 0..POINTS))
        .collect();
    let mut found = Vec::new();
    while !searches.is_empty() {
        let points: Vec<u64> = searches.iter().map(|search| search.1).collect();
        let mut drawn = row.draw_at(&unfiltered, &points)?.into_iter();
        searches.retain_mut(|(token, point, range)| {
            match drawn.next().expect("a draw for each").cmp(token) {
                std::cmp::Ordering::Less => range.start = *point + 1,
                std::cmp::Ordering::Greater => range.end = *point,
                std::cmp::Ordering::Equal => {
                    found.push((*token, *point));
                    return false;
                }
            }
            *point = range.start.midpoint(range.end);
            !range.is_empty()
        });
    }
    Ok(found)
}

/// Probes the likeliest tokens, both sides of the edge, and a few far past it.
pub fn assert_keeps<T: Float>(row: &mut OneRow<T>, settings: &Settings) -> Result<Vec<u32>> {
    let reference = Distribution::new(
        &penalised(&row.logits, settings, &row.prompt, &[]),
        settings,
    );
    let edge = reference.kept().len();
    let far = reference.ranking.len().div_ceil(8);
    let is_probed = |place: usize| {
        place < 200 || (place + 200 >= edge && place < edge + 16) || place.is_multiple_of(far)
    };
    let places = (0..reference.ranking.len()).filter(|&place| is_probed(place));
    let probes: Vec<u32> = places.map(|place| reference.ranking[place]).collect();

    let (proposed, points): (Vec<u32>, Vec<u64>) = points_of(row, settings, &reference, &probes)?
        .into_iter()
        .unzip();
    let drawn = row.draw_at(settings, &points)?;
    assert!(
        drawn.iter().all(|&token| reference.is_kept(token)),
        "{settings:?}"
    );
    let mut accepted: Vec<u32> = (proposed.iter().zip(drawn))
        .filter(|(a, b)| *a == b)
        .map(|(&a, _)| a)
        .collect();
    let mut expected: Vec<u32> = probes
        .into_iter()
        .filter(|&token| reference.is_kept(token))
        .collect();
    accepted.sort_unstable();
    expected.sort_unstable();
    assert_eq!(accepted, expected, "{settings:?}");
    Ok(reference.kept().to_vec())
}

pub fn probed_row(row: &[f32]) -> Result<OneRow> {
    OneRow::new(row, PROBES)
}

#[test]
#[ignore = "needs a GPU"]
fn kept_sets_equal_a_sorted_float64_reference() -> Result<()> {
    for shape in [Shape::Peaked, Shape::Tied, Shape::Rising, Shape::Sparse] {
        let mut row = probed_row(&shape.row(32_003, 1))?;
        for settings in [
            filters(0.8, 0, 0.9, 0.0),
            filters(1.0, 0, 1.0, 0.03),
            filters(1.0, 300, 1.0, 0.0),
            filters(1.5, 1024, 0.8, 0.0),
            filters(1.5, 1025, 1.0, 0.0),
            filters(2.0, 6000, 0.7, 0.001),
        ] {
            assert_keeps(&mut row, &settings)?;
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn kept_sets_equal_those_of_transformers_on_real_logits() -> Result<()> {
    let real = |seed| probed_row(&Shape::SmolLm2.row(SMOLLM2_VOCABULARY, seed));
    let mut rows = [real(0)?, real(1)?, real(2)?];
    for line in include_str!("fixtures/kept_sets.jsonl").lines() {
        let case: Value = serde_json::from_str(line).expect("the fixture is JSON");
        let number = |name: &str, or: f64| case[name].as_f64().unwrap_or(or) as f32;
        let list =
            |name: &str| serde_json::from_value::<Vec<u32>>(case[name].clone()).expect("tokens");
        let settings = Settings {
            logit_bias: serde_json::from_value(case["logit_bias"].clone()).expect("pairs"),
            repetition_penalty: number("repetition_penalty", 1.0),
            ..filters(
                number("temperature", 1.0),
                number("top_k", 0.0) as u32,
                number("top_p", 1.0),
                number("min_p", 0.0),
            )
        };
        let row = &mut rows[number("row", 0.0) as usize];
        row.prompt = list("prompt");
        let mut kept = assert_keeps(row, &settings)?;
        kept.sort_unstable();
        assert_eq!(kept, list("kept"), "{settings:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_token_far_down_the_tail_is_drawn_at_its_true_rate() -> Result<()> {
    let (rare, rate) = (20_001, 1e-12);
    for top_k in [0, 1000, 2000] {
        let mut logits = vec![-60.0; 50_000];
        (0..500).for_each(|i| logits[100 * i] = 0.0);
        logits[rare as usize] = (500.0 * rate as f32).ln();
        let mut row = OneRow::new(&logits, 2)?;
        // The first points at which the draw reaches the token, and passes it.
        let mut ranges = [0..POINTS, 0..POINTS];
        while !ranges[0].is_empty() || !ranges[1].is_empty() {
            let points = ranges.clone().map(|range| range.start.midpoint(range.end));
            let drawn = row.draw_at(&filters(1.0, top_k, 1.0, 0.0), &points)?;
            for i in 0..2 {
                match drawn[i] >= rare + i as u32 {
                    true => ranges[i].end = points[i],
                    false => ranges[i].start = points[i] + 1,
                }
            }
        }
        let measured = (ranges[1].start - ranges[0].start) as f64 / POINTS as f64;
        assert!(
            (measured / rate - 1.0).abs() < 1e-3,
            "k = {top_k}: {measured}"
        );
    }
    Ok(())
}

fn assert_follows_reference<T: Float>(
    shape: Shape,
    width: usize,
    settings: &Settings,
) -> Result<()> {
    let logits = shape.row(width, width as u64);
    let mut first = None;
    for (blocks, offset) in [(1, 0), (2, 1), (8, 4), (16, 0)] {
        let mut row = OneRow::<T>::stored_at(&logits, 4, offset)?;
        row.sampler.force_blocks_per_row(blocks)?;
        row.reset(settings)?;
        let drawn = row.draw(4)?;
        let case = format!("{shape:?}, {width} wide, {blocks} blocks, {settings:?}: {drawn:?}");
        if first.is_none() {
            let reference = Distribution::new(&row.logits, settings);
            assert!(
                (0..)
                    .zip(&drawn)
                    .all(|(seed, &token)| reference.gives(seed, 0, token)),
                "{case}"
            );
        }
        assert_eq!(first.get_or_insert(drawn.clone()), &drawn, "{case}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn each_draw_is_the_references_at_any_cluster_size_and_alignment() -> Result<()> {
    let widths = [1, 7, 300, 2049, 32_000, 50_257, 129_280];
    let settings = [
        filters(0.8, 0, 1.0, 0.0),
        filters(0.8, 0, 0.9, 0.0),
        filters(1.2, 0, 0.3, 0.05),
        filters(0.8, 50, 0.9, 0.0),
        filters(1.0, 1000, 0.9, 0.01),
        filters(2.0, 3000, 0.6, 0.0),
        filters(2.0, 20_000, 1.0, 0.0),
        Settings::greedy(),
    ];
    for (i, shape) in Shape::ALL.into_iter().enumerate() {
        for (j, settings) in settings.iter().enumerate() {
            let check = [
                assert_follows_reference::<f32>,
                assert_follows_reference::<bf16>,
                assert_follows_reference::<f16>,
            ][(i / 3 + i + j) % 3];
            check(shape, widths[(i + j) % widths.len()], settings)?;
        }
    }
    for settings in &settings[1..4] {
        assert_follows_reference::<f32>(Shape::Peaked, 1 << 20, settings)?;
    }
    Ok(())
}
