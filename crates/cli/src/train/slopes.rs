//! The straight part of each numeric column's effect.
//!
//! Buckets can learn any curve, so on a small log they learn much noise along with a straight one. A slope is a single
//! weight for that. It trains on the host, and is added to the buckets' rows in the end.

use crate::encoding::Buckets;

/// Adagrad's `eps`.
const EPS: f32 = 4.0;

/// A weight on the index of a number's bucket, after that is standardized.
pub struct Slope {
    rate: f32,
    weight: f32,
    gradient: f32,
    squares: f32,
}

impl Slope {
    pub fn new(rate: f32) -> Self {
        Self { rate, weight: 0.0, gradient: 0.0, squares: 0.0 }
    }

    pub fn logit(&self, input: f32) -> f32 {
        self.weight * input
    }

    /// Adds a sample's gradient to the next step's.
    pub fn accumulate(&mut self, input: f32, error: f32) {
        self.gradient += input * error;
    }

    pub fn step(&mut self) {
        let gradient = std::mem::take(&mut self.gradient);
        self.squares += gradient * gradient;
        self.weight -= self.rate * gradient / (self.squares.sqrt() + EPS);
    }

    /// Adds the weight to a table's linear weights. A window's mean is then the slope's value at its middle.
    pub fn add_to(&self, buckets: &Buckets, values: &mut [f32], dim: usize) {
        let middle = f32::from(buckets.window - 1) / 2.0;
        for (row, values) in (0..buckets.missing()).zip(values.chunks_mut(dim)) {
            values[0] += self.logit(buckets.standardized(row as f32 - middle));
        }
    }
}
