//! Seeded batches, for tests and benchmarks alike.

use crate::Plan;
use fastrand::Rng;

/// The traffic of one feature.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub bags: usize,
    /// The mean length of a bag.
    pub pooling: f64,
    /// Whether lengths are drawn from an exponential distribution instead of all being the mean.
    pub ragged: bool,
    /// The exponent of a Zipf distribution over the rows, which must not be 1. Zero is uniform.
    pub skew: f64,
}

/// The indices and offsets of a batch with one [`Traffic`] for each feature of the plan.
pub fn draw(rng: &mut Rng, plan: &Plan, traffic: &[Traffic]) -> (Vec<i64>, Vec<i64>) {
    let (mut indices, mut offsets) = (Vec::new(), vec![0]);
    for (feature, traffic) in plan.features().iter().zip(traffic) {
        for _ in 0..traffic.bags {
            let length = if traffic.ragged { -(1.0 - rng.f64()).ln() * traffic.pooling } else { traffic.pooling };
            let length = if feature.table.rows == 0 { 0 } else { length.round() as usize };
            indices.extend((0..length).map(|_| row(rng, feature.table.rows, traffic.skew)));
            offsets.push(indices.len() as i64);
        }
    }
    (indices, offsets)
}

fn row(rng: &mut Rng, rows: usize, skew: f64) -> i64 {
    if skew == 0.0 {
        return rng.usize(..rows) as i64;
    }
    // The inverse of the continuous distribution gives a rank, and a large prime scatters the ranks over the table.
    let top = (rows as f64 + 1.0).powf(1.0 - skew);
    let rank = (1.0 + rng.f64() * (top - 1.0)).powf(1.0 / (1.0 - skew)) as u128;
    ((rank.clamp(1, rows as u128) - 1) * 1_000_000_007 % rows as u128) as i64
}
