//! What the settings mean, by sorting, in `f64`.

use std::cmp::Ordering;

use cuda_replay::ops::Settings;

use crate::random::{POINTS, point};

/// The documented bound on the kernel's error in any mass, relative to the whole.
const MASS_ERROR: f64 = 1e-5;

fn not_nan(x: f32) -> f32 {
    x.max(f32::NEG_INFINITY)
}

fn by_rank(row: &[f32]) -> impl Fn(&u32, &u32) -> Ordering {
    |a, b| {
        let [x, y] = [a, b].map(|&i| not_nan(row[i as usize]));
        y.partial_cmp(&x).expect("neither is NaN").then(a.cmp(b))
    }
}

/// Every index, by value and then lowest first.
pub fn ranking(row: &[f32]) -> Vec<u32> {
    let mut indices: Vec<u32> = (0..row.len() as u32).collect();
    indices.sort_unstable_by(by_rank(row));
    indices
}

/// The first `k` of the ranking in ascending order, padded with -1.
pub fn top_k(row: &[f32], k: usize) -> Vec<i32> {
    let mut indices: Vec<u32> = (0..row.len() as u32).collect();
    if k < row.len() {
        indices.select_nth_unstable_by(k, by_rank(row));
        indices.truncate(k);
    }
    indices.sort_unstable();
    let padded = indices
        .iter()
        .map(|&i| i as i32)
        .chain(std::iter::repeat(-1));
    padded.take(k).collect()
}

/// The logits after the bias and the penalties, which are defined in `f32`.
pub fn penalised(logits: &[f32], settings: &Settings, prompt: &[u32], output: &[u32]) -> Vec<f32> {
    let mut logits = logits.to_vec();
    for &(token, bias) in &settings.logit_bias {
        logits[token as usize] += bias;
    }
    let mut counts = vec![None; logits.len()];
    prompt
        .iter()
        .for_each(|&token| counts[token as usize] = Some(0));
    output
        .iter()
        .for_each(|&token| *counts[token as usize].get_or_insert(0) += 1);
    for (logit, count) in logits.iter_mut().zip(counts) {
        let Some(count) = count else { continue };
        let penalty = settings.repetition_penalty;
        *logit = if *logit < 0.0 {
            *logit * penalty
        } else {
            *logit / penalty
        };
        if count > 0 {
            *logit -= settings.frequency_penalty * count as f32;
            *logit -= settings.presence_penalty;
        }
    }
    logits
}

/// A row under temperature, top-k, top-p and min-p. Each filter keeps a prefix of the ranking.
pub struct Distribution {
    pub ranking: Vec<u32>,
    places: Vec<usize>,
    weights: Vec<f64>,
    by_top_k: usize,
    by_min_p: usize,
    by_all: usize,
    attempts_per_round: u32,
}

impl Distribution {
    pub fn new(logits: &[f32], settings: &Settings) -> Self {
        let ranking = ranking(logits);
        let top = not_nan(logits[ranking[0] as usize]);
        let weight = |&logit: &f32| match not_nan(logit) {
            f32::NEG_INFINITY => 0.0,
            logit if logit == top => 1.0,
            logit => ((f64::from(logit) - f64::from(top)) / f64::from(settings.temperature)).exp(),
        };
        let weights: Vec<f64> = logits.iter().map(weight).collect();
        let ranked = || ranking.iter().map(|&token| weights[token as usize]);
        let by_top_k = match settings.top_k {
            _ if settings.temperature == 0.0 => 1,
            0 => logits.len(),
            k => logits.len().min(k as usize),
        };
        let nucleus = f64::from(settings.top_p) * ranked().take(by_top_k).sum::<f64>();
        let mut mass = 0.0;
        let reaches = |weight| {
            mass += weight;
            settings.top_p < 1.0 && mass >= nucleus
        };
        let by_top_p = ranked().position(reaches).map_or(by_top_k, |last| last + 1);
        let by_min_p = ranked()
            .filter(|&w| w > 0.0 && w >= f64::from(settings.min_p))
            .count();
        let mut places = vec![0; logits.len()];
        (ranking.iter().enumerate()).for_each(|(place, &token)| places[token as usize] = place);
        let by_all = by_top_k.min(by_top_p).min(by_min_p);
        Self {
            ranking,
            places,
            weights,
            by_top_k,
            by_min_p,
            by_all,
            attempts_per_round: if by_top_k < logits.len().min(1025) {
                1
            } else {
                3
            },
        }
    }

    /// The tokens that can be drawn, likeliest first.
    pub fn kept(&self) -> &[u32] {
        &self.ranking[..self.by_all]
    }

    pub fn is_kept(&self, token: u32) -> bool {
        self.places[token as usize] < self.by_all
    }

    /// Those of the kept tokens, in their order.
    pub fn probabilities(&self) -> Vec<f64> {
        let weights = self
            .kept()
            .iter()
            .map(|&token| self.weights[token as usize]);
        let mass: f64 = weights.clone().sum();
        weights.map(|weight| weight / mass).collect()
    }

    /// Each token's part of 0 to 1, when the first `count` of the ranking lie in order of id.
    fn intervals(&self, count: usize) -> impl Iterator<Item = (f64, f64)> {
        let weights = (self.weights.iter().zip(&self.places))
            .map(move |(&weight, &place)| if place < count { weight } else { 0.0 });
        let mass: f64 = weights.clone().sum();
        weights.scan(0.0, move |end, weight| {
            let start = *end;
            *end += weight / mass;
            Some((start, *end))
        })
    }

    /// For each token, about where a first attempt finds it.
    pub fn first_points(&self) -> Vec<u64> {
        let middle = |(start, end)| ((start + end) / 2.0 * POINTS as f64) as u64;
        self.intervals(self.by_top_k)
            .map(|part| middle(part).min(POINTS - 1))
            .collect()
    }

    /// Whether this draw of this seed gives `token`, to within rounding.
    pub fn gives(&self, seed: u64, draw: u64, token: Option<u32>) -> bool {
        match token {
            None => self.kept().is_empty(),
            Some(token) => {
                let point = |attempt| point(seed, draw, attempt) as f64 / POINTS as f64;
                self.is_kept(token) && self.attempt_gives(&point, 0, [self.by_top_k; 2], token)
            }
        }
    }

    /// A round of attempts proposes from the first `count` tokens, and leaves `next_count`.
    fn attempt_gives(
        &self,
        point: &dyn Fn(u32) -> f64,
        attempt: u32,
        [count, next_count]: [usize; 2],
        token: u32,
    ) -> bool {
        let at = point(attempt);
        let is_near =
            |(start, end)| start < end && start - MASS_ERROR <= at && at < end + MASS_ERROR;
        let mut proposals = (0..)
            .zip(self.intervals(count))
            .filter(|&(_, part)| is_near(part));
        proposals.any(|(proposal, _)| {
            if self.is_kept(proposal) {
                return proposal == token;
            }
            let ahead = self.places[proposal as usize]
                .min(self.by_min_p)
                .min(next_count);
            let ends_round = (attempt + 1).is_multiple_of(self.attempts_per_round);
            let count = if ends_round { ahead } else { count };
            self.attempt_gives(point, attempt + 1, [count, ahead], token)
        })
    }
}

#[test]
fn the_reference_keeps_the_shortest_prefix() {
    let logits = [0.1_f32, 0.2, 0.2, 0.4, 0.0, 0.1].map(f32::ln);
    let kept = |top_k, top_p, min_p| {
        let settings = Settings {
            top_k,
            top_p,
            min_p,
            ..Settings::default()
        };
        Distribution::new(&logits, &settings).kept().to_vec()
    };
    assert_eq!(kept(0, 1.0, 0.0), [3, 1, 2, 0, 5]);
    assert_eq!(kept(0, 0.5, 0.0), [3, 1]);
    assert_eq!(kept(0, 0.0, 0.0), [3]);
    assert_eq!(kept(2, 0.65, 0.0), [3]);
    assert_eq!(kept(0, 1.0, 0.3), [3, 1, 2]);
}
