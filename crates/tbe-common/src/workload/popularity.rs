//! How often each row is looked up.

use fastrand::Rng;
use fbgemm_core::{Error, Result};

/// The curve `((x + q) / (first + q))^-s`, which is 1 at the first rank that follows Zipf's law.
#[derive(Clone, Copy, Debug)]
pub(super) struct Curve {
    pub first: f64,
    pub q: f64,
    pub s: f64,
}

/// `f(x) / x` for a function that is zero with slope one at zero.
fn over_argument(f: fn(f64) -> f64, x: f64) -> f64 {
    if x.abs() < 1e-12 { 1.0 } else { f(x) / x }
}

impl Curve {
    fn log(self, x: f64) -> f64 {
        ((x - self.first) / (self.first + self.q)).ln_1p()
    }

    pub fn height(self, x: f64) -> f64 {
        (-self.s * self.log(x)).exp()
    }

    /// The area under the curve from `first` to `x`, in a form that stays exact near `s = 1`.
    pub fn area(self, x: f64) -> f64 {
        let log = self.log(x);
        (self.first + self.q) * log * over_argument(f64::exp_m1, (1.0 - self.s) * log)
    }

    /// The inverse of [`Curve::area`].
    pub fn inverse_area(self, area: f64) -> f64 {
        let scaled = area / (self.first + self.q);
        let log = scaled * over_argument(f64::ln_1p, ((1.0 - self.s) * scaled).max(-1.0));
        self.first + (self.first + self.q) * log.exp_m1()
    }
}

/// A distribution of ranks from 0. The first have given probabilities, and the rest share what is left in proportion to
/// `(rank + q)^-s`. Drawing is exact, and needs no table: it is rejection-inversion (Hörmann and Derflinger, 1996).
#[derive(Clone, Debug)]
pub struct Popularity {
    rows: usize,
    /// The prefix sums of the given probabilities.
    hitters: Vec<f64>,
    curve: Curve,
    /// The areas up to the ends of the first and the last rank on the curve.
    first_area: f64,
    last_area: f64,
    /// A draw that is no further than this below its rank needs no test.
    safe: f64,
}

impl Popularity {
    /// If there are no more rows than `hitters`, the first of those are scaled to add up to one.
    ///
    /// # Errors
    /// If a number is negative or not finite, the hitters add up to more than one, or rank 0 would have no bound.
    pub fn new(rows: usize, hitters: &[f64], q: f64, s: f64) -> Result<Self> {
        for (name, value) in
            [("zipf_q", q), ("zipf_s", s)].into_iter().chain(hitters.iter().map(|&p| ("heavy_hitters", p)))
        {
            if !(0.0..f64::INFINITY).contains(&value) {
                return Err(Error::invalid(name, "finite and at least 0", value));
            }
        }
        let total: f64 = hitters.iter().sum();
        // Single-precision shares of a whole can add up to a little more.
        if total > 1.0 + 1e-5 {
            let sentence = format_args!("`heavy_hitters` add up to {total}, which is more than 1");
            return Err(Error::bad_argument("heavy_hitters", sentence));
        } else if q == 0.0 && s > 0.0 && hitters.is_empty() {
            return Err(Error::invalid("zipf_q", "above 0 if there are no heavy hitters", q));
        }
        let prefix_sum = |sum: &mut f64, share: &f64| {
            *sum += share;
            Some(*sum)
        };
        let mut hitters: Vec<_> = hitters.iter().take(rows).scan(0.0, prefix_sum).collect();
        if let Some(&last) = hitters.last().filter(|_| hitters.len() == rows) {
            for (count, sum) in (1..).zip(&mut hitters) {
                *sum = if last > 0.0 { *sum / last } else { count as f64 / rows as f64 };
            }
        }
        let curve = Curve { first: hitters.len() as f64, q, s };
        let second = curve.first + 1.0;
        let safe = second - curve.inverse_area(curve.area(second + 0.5) - curve.height(second));
        let first_area = curve.area(curve.first + 0.5);
        let last_area = curve.area(rows as f64 - 0.5);
        Ok(Self { rows, hitters, curve, first_area, last_area, safe })
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Fills a list with ranks. There must be a row.
    pub fn fill(&self, seed: u64, ranks: &mut [i64]) {
        let mut rng = Rng::with_seed(seed);
        ranks.fill_with(|| self.draw(&mut rng) as i64);
    }

    /// A rank below the number of rows, which must not be zero.
    pub fn draw(&self, rng: &mut Rng) -> usize {
        let first = self.hitters.len();
        let curve = self.curve;
        if let Some(share) = self.hitters.last().and_then(|&all| Some(rng.f64()).filter(|share| *share < all)) {
            return self.hitters.partition_point(|&sum| sum <= share);
        } else if curve.s == 0.0 {
            return rng.usize(first..self.rows);
        }
        loop {
            // The first rank gets a box of its own, whose area is its height.
            let area = self.last_area - rng.f64() * (self.last_area - self.first_area + 1.0);
            if area <= self.first_area || !area.is_finite() {
                return first;
            }
            let x = curve.inverse_area(area);
            let rank = ((x + 0.5) as usize).max(first + 1).min(self.rows - 1);
            if rank as f64 - x <= self.safe || area >= curve.area(rank as f64 + 0.5) - curve.height(rank as f64) {
                return rank;
            }
        }
    }
}
