//! Seeded tests of goodness of fit.

use cuda_replay::Result;
use cuda_replay::ops::{PathCounts, Settings};

use crate::data::{SMOLLM2_VOCABULARY, Shape};
use crate::gpu::{OneRow, filters};
use crate::reference::Distribution;

const SLOTS: usize = 1024;
const DRAWS: usize = 64 * SLOTS;
/// In standard deviations. A right sampler passes it in all but about one test in 10,000.
const LIMIT: f64 = 5.0;

/// How far Pearson's statistic is above its mean, for draws with `used` against `claimed`.
fn misfit(row: &mut OneRow, used: &Settings, claimed: &Settings) -> Result<f64> {
    let reference = Distribution::new(&row.logits, claimed);
    let mut counts = vec![0.0; row.logits.len()];
    row.reset(used)?;
    for _ in 0..DRAWS / SLOTS {
        for token in row.draw(SLOTS)? {
            let token = token.expect("the row has a candidate");
            assert!(reference.is_kept(token), "{token} with {used:?}");
            counts[token as usize] += 1.0;
        }
    }
    // Neighbours in rank share a bin until it expects 50 draws, starting from the tail.
    let (mut statistic, mut bins, mut seen, mut expected) = (0.0, 0.0_f64, 0.0, 0.0);
    for (&token, probability) in reference.kept().iter().zip(reference.probabilities()).rev() {
        seen += counts[token as usize];
        expected += probability * DRAWS as f64;
        if expected >= 50.0 {
            statistic += (seen - expected) * (seen - expected) / expected;
            (bins, seen, expected) = (bins + 1.0, 0.0, 0.0);
        }
    }
    let freedom = (bins - 1.0).max(1.0);
    Ok((statistic - freedom) / (2.0 * freedom).sqrt())
}

fn assert_fits(logits: &[f32], blocks: u32) -> Result<PathCounts> {
    let mut row = OneRow::new(logits, SLOTS)?;
    row.sampler.force_blocks_per_row(blocks)?;
    for settings in [
        filters(1.0, 0, 1.0, 0.0),
        filters(1.2, 0, 0.9, 0.0),
        filters(1.5, 0, 0.95, 0.02),
        filters(1.2, 50, 0.9, 0.0),
        filters(1.5, 1000, 0.9, 0.0),
        filters(1.5, 5000, 0.8, 0.0),
    ] {
        let misfit = misfit(&mut row, &settings, &settings)?;
        assert!(misfit < LIMIT, "{misfit} with {settings:?}");
    }
    let paths = row.sampler.path_counts(&mut row.stream.queue())?;
    let draws = DRAWS as u64;
    assert_eq!(
        (paths.whole_row, paths.shortlist, paths.wide_top_k),
        (3 * draws, 2 * draws, draws)
    );
    assert!(paths.redrawn > 0, "{paths:?}");
    Ok(paths)
}

#[test]
#[ignore = "needs a GPU"]
fn draws_fit_peaked_diffuse_and_tied_rows() -> Result<()> {
    assert_fits(&Shape::Peaked.row(32_000, 1), 1)?;
    assert_fits(&Shape::Diffuse.row(20_011, 2), 2)?;
    let paths = assert_fits(&Shape::Tied.row(32_000, 3), 1)?;
    assert!(paths.recounted > 0 && paths.flooded > 0, "{paths:?}");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn draws_fit_a_sorted_row_and_the_same_scrambled() -> Result<()> {
    let sorted = Shape::Sorted.row(32_000, 0);
    let scrambled: Vec<f32> = (0..32_000).map(|i| sorted[i * 7919 % 32_000]).collect();
    assert_fits(&scrambled, 1)?;
    assert_fits(&sorted, 2).map(drop)
}

#[test]
#[ignore = "needs a GPU"]
fn draws_fit_real_logits() -> Result<()> {
    (0..3)
        .try_for_each(|row| assert_fits(&Shape::SmolLm2.row(SMOLLM2_VOCABULARY, row), 1).map(drop))
}

#[test]
#[ignore = "needs a GPU"]
fn a_slightly_narrowed_sampler_does_not_fit() -> Result<()> {
    let mut row = OneRow::new(&Shape::Diffuse.row(32_000, 1), SLOTS)?;
    for (used, claimed) in [
        (filters(1.0, 49, 1.0, 0.0), filters(1.0, 50, 1.0, 0.0)),
        (filters(1.0, 0, 0.89, 0.0), filters(1.0, 0, 0.9, 0.0)),
    ] {
        let misfit = misfit(&mut row, &used, &claimed)?;
        assert!(misfit > LIMIT, "{misfit} with {used:?}");
    }
    Ok(())
}
