//! Rows of many shapes, for the tests and the benchmarks.

use cuda_replay::ops::Logit;
use cuda_replay::{bf16, f16};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// The logits in a row of SmolLM2.
pub const SMOLLM2_VOCABULARY: usize = 49_152;

/// A format of logits, with its conversions.
pub trait Float: Logit + Into<f32> {
    fn nearest(x: f32) -> Self;
}

impl Float for f32 {
    fn nearest(x: f32) -> Self {
        x
    }
}

impl Float for bf16 {
    fn nearest(x: f32) -> Self {
        Self::from_f32(x)
    }
}

impl Float for f16 {
    fn nearest(x: f32) -> Self {
        Self::from_f32(x)
    }
}

/// How a row's values are spread.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    /// Normal, with a deviation of 3.
    Peaked,
    /// Normal, with a deviation of 1.
    Diffuse,
    Equal,
    /// About twenty distinct values.
    Tied,
    /// Within 1% of each other, but for a few far above and below.
    Clustered,
    /// Higher towards the end, as with attention to recent tokens.
    Rising,
    Sorted,
    /// A run of 6,000 far above the rest.
    HotRun,
    /// Every eighth far above the rest.
    Periodic,
    /// Nearly all NaN or minus infinity.
    Sparse,
    /// A few at plus infinity.
    Infinite,
    /// Real logits, repeated to fill the width.
    SmolLm2,
}

impl Shape {
    pub const ALL: [Self; 12] = [
        Self::Peaked,
        Self::Diffuse,
        Self::Equal,
        Self::Tied,
        Self::Clustered,
        Self::Rising,
        Self::Sorted,
        Self::HotRun,
        Self::Periodic,
        Self::Sparse,
        Self::Infinite,
        Self::SmolLm2,
    ];

    pub fn row(self, width: usize, seed: u64) -> Vec<f32> {
        let mut rng = SmallRng::seed_from_u64(seed);
        let above = |is_hot: bool| if is_hot { 9.0 } else { 0.0 };
        let value = |i: usize| {
            let z = normal(&mut rng);
            match self {
                Self::Peaked => 3.0 * z,
                Self::Diffuse => z,
                Self::Equal => 1.5,
                Self::Tied => (2.0 * z).round(),
                Self::Clustered if rng.random_ratio(1, 1000) => 1e4 * z,
                Self::Clustered => 100.0 + 0.1 * z,
                Self::Rising => z + 8.0 * i as f32 / width as f32,
                Self::Sorted => -1e-3 * i as f32,
                Self::HotRun => z + above((width / 3..width / 3 + 6000).contains(&i)),
                Self::Periodic => z + above(i % 8 == 3),
                Self::Sparse if rng.random_ratio(1, 50) => z,
                Self::Sparse => [f32::NAN, f32::NEG_INFINITY][usize::from(z < 0.0)],
                Self::Infinite if rng.random_ratio(1, 5000) => f32::INFINITY,
                Self::Infinite => z,
                Self::SmolLm2 => smollm2(seed as usize % 3, i % SMOLLM2_VOCABULARY),
            }
        };
        (0..width).map(value).collect()
    }
}

/// Box and Muller's transform.
fn normal(rng: &mut SmallRng) -> f32 {
    let radius = (-2.0 * (1.0 - rng.random::<f32>()).ln()).sqrt();
    radius * (std::f32::consts::TAU * rng.random::<f32>()).cos()
}

fn smollm2(row: usize, token: usize) -> f32 {
    let (logits, _) = include_bytes!("fixtures/smollm2_logits.f32").as_chunks();
    f32::from_le_bytes(logits[row * SMOLLM2_VOCABULARY + token])
}

pub fn converted<T: Float>(row: &[f32]) -> Vec<T> {
    row.iter().map(|&x| T::nearest(x)).collect()
}
