//! Seeded batches, for tests and benchmarks alike.

mod fit;
mod popularity;

pub use fit::{Fit, fit};
pub use popularity::Popularity;

use crate::Plan;
use fastrand::Rng;
use fbgemm_core::Context;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::random::mix;
use popularity::Curve;

/// The indices that one generator of random numbers draws.
const CHUNK: usize = 1 << 16;

/// A distribution of the lengths of bags, or of batch sizes. What would be negative is zero.
#[derive(Clone, Copy, Debug)]
pub enum Lengths {
    /// The two whole numbers next to this mean.
    Fixed(f64),
    /// With this mean, rounded to nearest.
    Exponential(f64),
    /// Rounded down, as in FBGEMM.
    Normal { mean: f64, deviation: f64 },
    /// Rounded to nearest.
    Uniform { mean: f64, deviation: f64 },
}

impl Lengths {
    pub fn draw(self, rng: &mut Rng) -> usize {
        let exponential = |rng: &mut Rng| -(1.0 - rng.f64()).ln();
        (match self {
            Self::Fixed(mean) => mean + rng.f64(),
            Self::Exponential(mean) => exponential(rng) * mean + 0.5,
            Self::Normal { mean, deviation } => {
                mean + deviation * (2.0 * exponential(rng)).sqrt() * (std::f64::consts::TAU * rng.f64()).cos()
            }
            Self::Uniform { mean, deviation } => mean + deviation * 12f64.sqrt() * (rng.f64() - 0.5) + 0.5,
        }) as usize
    }

    /// The mean of what [`Lengths::draw`] gives, near enough to plan memory with.
    pub fn estimate(self) -> f64 {
        let mut rng = Rng::with_seed(0);
        (0..4096).map(|_| self.draw(&mut rng) as f64).sum::<f64>() / 4096.0
    }
}

/// The bags of one feature.
#[derive(Clone, Debug)]
pub struct Source {
    pub bags: usize,
    pub lengths: Lengths,
    pub popularity: Popularity,
}

/// The indices and offsets of a batch. A table's popular rows lie far apart, as hashed ids do. The context lends its
/// threads, whose number changes nothing.
pub fn draw_from(context: &Context, rng: &mut Rng, sources: &[Source]) -> (Vec<i64>, Vec<i64>) {
    let mut offsets = vec![0];
    let mut chunks = Vec::new();
    let mut end = 0;
    for source in sources {
        let start = end;
        for _ in 0..source.bags {
            end += if source.popularity.rows() == 0 { 0 } else { source.lengths.draw(rng) };
            offsets.push(end as i64);
        }
        chunks.extend((start..end).step_by(CHUNK).map(|first| (first..end.min(first + CHUNK), &source.popularity)));
    }
    let mut indices = vec![0i64; end];
    let seed = rng.u64(..);
    let to = Shared(indices.as_mut_ptr());
    context.parallel_for(chunks.len(), &|chunk| {
        let mut rng = Rng::with_seed(mix(seed, chunk as u64));
        let (positions, popularity) = &chunks[chunk];
        for at in positions.clone() {
            let row = scattered(popularity.draw(&mut rng), popularity.rows());
            // SAFETY: the chunks are disjoint parts of the indices.
            unsafe { to.at(at).write(row as i64) };
        }
    });
    (indices, offsets)
}

/// A permutation of the numbers below `rows`.
fn scattered(rank: usize, rows: usize) -> usize {
    const PRIME: usize = 1_000_000_007;
    match rank.checked_mul(PRIME) {
        _ if rows.is_multiple_of(PRIME) => rank,
        Some(product) => product % rows,
        None => (rank as u128 * PRIME as u128 % rows as u128) as usize,
    }
}

/// The traffic of one feature, in the few numbers that a test needs.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub bags: usize,
    /// The mean length of a bag.
    pub pooling: f64,
    /// Whether lengths are drawn from an exponential distribution instead of all being the mean.
    pub ragged: bool,
    /// The exponent of a Zipf distribution over the rows. Zero is uniform.
    pub skew: f64,
}

/// The indices and offsets of a small batch with one [`Traffic`] for each feature of the plan.
pub fn draw(rng: &mut Rng, plan: &Plan, traffic: &[Traffic]) -> (Vec<i64>, Vec<i64>) {
    let mut indices = Vec::new();
    let mut offsets = vec![0];
    for (feature, &Traffic { bags, pooling, ragged, skew }) in plan.features().iter().zip(traffic) {
        let rows = feature.table.rows;
        let curve = Curve { first: 0.0, q: 1.0, s: skew };
        // A rank gets the area under the curve up to the next, which is near enough to its height.
        let row = |rng: &mut Rng| match skew {
            0.0 => rng.usize(..rows),
            _ => scattered((curve.inverse_area(rng.f64() * curve.area(rows as f64)) as usize).min(rows - 1), rows),
        };
        for _ in 0..bags {
            let length = if ragged { Lengths::Exponential(pooling).draw(rng) } else { pooling.round() as usize };
            indices.extend((0..if rows == 0 { 0 } else { length }).map(|_| row(rng) as i64));
            offsets.push(indices.len() as i64);
        }
    }
    (indices, offsets)
}
