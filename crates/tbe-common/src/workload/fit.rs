//! Finds the [`Popularity`](super::Popularity) that is most likely to have drawn some indices.

use super::popularity::Curve;
use fbgemm_core::{Error, Result};
use std::ops::Range;

/// The rows that get a probability of their own.
const HITTERS: usize = 20;
/// The rank of a row with fewer lookups is mostly chance, so such rows count only as one bin.
const RELIABLE: usize = 12;

/// The arguments of a [`Popularity`](super::Popularity).
#[derive(Clone, Debug)]
pub struct Fit {
    /// One more than the largest index.
    pub rows: usize,
    pub hitters: Vec<f64>,
    pub q: f64,
    pub s: f64,
}

/// Where a function with one peak in this range has it: a golden-section search.
fn argmax(Range { start: mut low, end: mut high }: Range<f64>, function: impl Fn(f64) -> f64) -> f64 {
    while high - low > 1e-4 {
        let step = (high - low) * 0.381_966;
        if function(low + step) >= function(high - step) { high -= step } else { low += step }
    }
    low
}

/// Neighbouring ranks, each taken as an interval of length one, and their lookups.
struct Bin {
    start: f64,
    end: f64,
    lookups: f64,
}

/// Fits by maximum likelihood.
///
/// # Errors
/// If there is no index, or a negative one.
pub fn fit(mut indices: Vec<i64>) -> Result<Fit> {
    indices.sort_unstable();
    let rows = match indices[..] {
        [] => return Err(Error::invalid("indices", "at least one element long", "empty")),
        [lowest, ..] if lowest < 0 => return Err(Error::invalid("indices", "at least 0", lowest)),
        [.., highest] => highest as usize + 1,
    };
    let mut counts: Vec<_> = indices.chunk_by(i64::eq).map(<[i64]>::len).collect();
    counts.sort_unstable_by(|a, b| b.cmp(a));
    let first = HITTERS.min(counts.len());
    let hitters = counts[..first].iter().map(|&count| count as f64 / indices.len() as f64).collect();

    // Each bin is about a twentieth wider than the last.
    let reliable = counts.partition_point(|&count| count >= RELIABLE).max(first);
    let mut bins = Vec::new();
    let mut start = first;
    while start < counts.len() {
        let end = if start < reliable { reliable.min(start + start / 20) } else { rows };
        let lookups = counts[start..end.min(counts.len())].iter().sum::<usize>() as f64;
        bins.push(Bin { start: start as f64 - 0.5, end: end as f64 - 0.5, lookups });
        start = end;
    }
    if bins.len() < 2 {
        return Ok(Fit { rows, hitters, q: 1.0, s: 0.0 });
    }
    let likelihood = |q: f64, s: f64| {
        let curve = Curve { first: first as f64, q, s };
        let between = |start, end| (curve.area(end) - curve.area(start)).max(f64::MIN_POSITIVE);
        let whole = between(bins[0].start, rows as f64 - 0.5);
        bins.iter().map(|bin| bin.lookups * (between(bin.start, bin.end) / whole).ln()).sum::<f64>()
    };
    let best_s = |q: f64| argmax(0.0..4.0, |s| likelihood(q, s));
    let q = argmax(0.1..9.0, |log| likelihood(log.exp_m1(), best_s(log.exp_m1()))).exp_m1();
    Ok(Fit { rows, hitters, q, s: best_s(q) })
}
