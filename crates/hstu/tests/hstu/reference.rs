//! Attention and its gradients in `f64`, each value with the error that the formats allow it.

use crate::case::{Case, Inputs};
use fbgemm_core::DType;
use fbgemm_testkit::unit;

/// Rounding errors are independent, and none exceeds its bound. Their sum stays within this many times the root of the
/// sum of the bounds' squares, which is at least seven standard deviations.
const SPREAD: f64 = 4.0;
/// The relative error of a score, or of a sum, that is worked out in `f32`.
const F32_ERROR: f64 = 1.0 / (1 << 19) as f64;
/// The error of a sigmoid from the hardware's approximate `tanh`, which kernels may take for 16-bit types.
const SIGMOID_ERROR: f64 = 1.0 / (1 << 12) as f64;

/// A sum of terms.
#[derive(Clone, Copy, Default)]
pub struct Sum {
    pub value: f64,
    /// The squares of the bounds of independent errors.
    squares: f64,
    /// The bound of errors that may all have one sign.
    bias: f64,
}

impl Sum {
    pub fn add(&mut self, term: Sum, factor: f64) {
        self.value += term.value * factor;
        self.squares += term.squares * factor * factor;
        self.bias += term.bias * factor.abs();
    }

    /// With the rounding of the result itself, which may be subnormal.
    pub fn tolerance(&self, dtype: DType) -> f64 {
        let subnormal = if dtype == DType::F16 { 2f64.powi(-24) } else { 1e-35 };
        let error = SPREAD * self.squares.sqrt() + self.bias;
        error + unit(dtype) / 2.0 * (self.value.abs() + error) + subnormal
    }
}

pub struct Expected {
    pub output: Vec<Sum>,
    pub log_sums: Vec<f64>,
    pub queries: Vec<Sum>,
    pub keys: Vec<Sum>,
    pub values: Vec<Sum>,
    pub bias: Vec<Sum>,
}

impl Case {
    /// Whether the query at position `i` of a sequence sees key `j`, leaving the intervals aside.
    fn sees(&self, sequence: usize, i: i64, j: i64) -> bool {
        let left = self.left.map(|left| left as i64);
        let length = self.keys[sequence] as i64;
        let history = length - self.targets.as_ref().map_or(0, |counts| counts[sequence]);
        let contexts = self.contexts.as_ref().map_or(self.context_count.min(history), |counts| counts[sequence]);
        if self.right != Some(0) || i < 0 && contexts == 0 {
            return left.is_none_or(|left| i - left <= j) && self.right.is_none_or(|right| j <= i + right as i64);
        }
        let merged = (contexts - 1).max(0);
        let last = history - merged;
        let place = |at: i64| (at - merged).clamp(0, last);
        let is_full = self.full > 0 && place(i) >= last - self.full as i64;
        let is_near = is_full || left.is_none_or(|left| place(i) - place(j) <= left);
        let group = self.group as i64;
        let is_grouped = history <= j && j <= i && (i - history) / group == (j - history) / group;
        (i == j || is_grouped || place(i) > place(j)) && is_near || contexts > 0 && place(i) == 0 && place(j) < last
    }

    pub fn expected(&self, inputs: &Inputs) -> Expected {
        let sums = |like: &[f64]| vec![Sum::default(); like.len()];
        let mut expected = Expected {
            output: sums(&inputs.output_gradient),
            log_sums: vec![0.0; self.heads * inputs.query_tokens],
            queries: sums(&inputs.queries),
            keys: sums(&inputs.keys),
            values: sums(&inputs.values),
            bias: sums(&inputs.bias),
        };
        for sequence in 0..self.keys.len() {
            for head in 0..self.heads {
                for query in 0..self.query_counts()[sequence] {
                    self.add_query(inputs, &mut expected, sequence, head, query);
                }
            }
        }
        expected
    }

    fn add_query(&self, inputs: &Inputs, expected: &mut Expected, sequence: usize, head: usize, query: usize) {
        let token = inputs.query_offsets[sequence] as usize + query;
        let shift = self.keys[sequence] as i64 - self.query_counts()[sequence] as i64;
        let row = |token: usize, dim: usize| (token * self.heads + head) * dim..(token * self.heads + head + 1) * dim;
        let key_row = |key: usize, dim| row(inputs.key_offsets[sequence] as usize + key, dim);
        let bias_row = (sequence * self.bias_heads + head % self.bias_heads.max(1)) * self.longest();
        let bias_start = (bias_row + query + shift.max(0) as usize) * self.longest();
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let add_row = |sums: &mut [Sum], term: Sum, factors: &[f64]| {
            sums.iter_mut().zip(factors).for_each(|(sum, &factor)| sum.add(term, factor));
        };
        let q = &inputs.queries[row(token, self.dim)];
        let gradient = &inputs.output_gradient[row(token, self.value_dim)];
        let alpha = f64::from(self.alpha());
        let scale =
            f64::from(self.scale) * inputs.query_scales.get(token).or(inputs.query_scales.first()).unwrap_or(&1.0);

        let visible = (0..self.keys[sequence])
            .filter(|&key| self.sees(sequence, query as i64 + shift, key as i64))
            .filter(|&key| inputs.is_listed(self, head, token, key as i64));
        let score_of = |key: usize| {
            let bias = inputs.bias.get(bias_start + key).unwrap_or(&0.0);
            (key, alpha * (dot(q, &inputs.keys[key_row(key, self.dim)]) + bias))
        };
        let scores: Vec<_> = visible.map(score_of).collect();
        let log_sum = scores.iter().map(|(_, x)| x.exp()).sum::<f64>().ln();
        expected.log_sums[head * inputs.query_tokens + token] = log_sum;

        // A weight is rounded to the inputs' type before it is scaled, and may be subnormal there.
        let rounded = |value: f64, x: f64, error: f64| {
            let subnormal = if self.dtype == DType::F16 { 2f64.powi(-25) } else { 0.0 };
            let bound = value.abs() * (unit(self.dtype) / 2.0 + F32_ERROR * (1.0 + x.abs())) + error + subnormal;
            Sum { value: value * scale, squares: (bound * scale).powi(2), bias: 0.0 }
        };
        let sigmoid_error = if self.dtype == DType::F32 { F32_ERROR } else { SIGMOID_ERROR };
        for &(key, x) in &scores {
            let weight = match self.softmax {
                true => rounded((x - log_sum).exp(), x, 0.0),
                false => rounded(x / (1.0 + (-x).exp()), x, sigmoid_error * x.abs() + F32_ERROR),
            };
            let values = key_row(key, self.value_dim);
            add_row(&mut expected.output[row(token, self.value_dim)], weight, &inputs.values[values.clone()]);
            add_row(&mut expected.values[values], weight, gradient);
        }

        // The backward pass of a softmax takes this from the rounded output.
        let output = expected.output[row(token, self.value_dim)].iter().zip(gradient);
        let delta = output.clone().map(|(sum, gradient)| sum.value * gradient).sum::<f64>() / scale;
        let delta_squares: f64 = output.map(|(sum, gradient)| (sum.tolerance(self.dtype) * gradient).powi(2)).sum();
        for &(key, x) in &scores {
            let slope = dot(gradient, &inputs.values[key_row(key, self.value_dim)]);
            let slope_error = F32_ERROR * self.value_dim as f64;
            let mut term = Sum::default();
            if self.softmax {
                let share = (x - log_sum).exp();
                let bias = share * SPREAD * delta_squares.sqrt();
                term.add(Sum { bias, ..rounded(share * (slope - delta), x, share * slope_error) }, alpha);
            } else {
                let sigmoid = 1.0 / (1.0 + (-x).exp());
                let error = slope.abs() * sigmoid_error * (1.0 + x.abs()) + slope_error;
                term.add(rounded(slope * sigmoid * (1.0 + x * (1.0 - sigmoid)), x, error), alpha);
            }
            add_row(&mut expected.queries[row(token, self.dim)], term, &inputs.keys[key_row(key, self.dim)]);
            add_row(&mut expected.keys[key_row(key, self.dim)], term, q);
            if let Some(sum) = expected.bias.get_mut(bias_start + key) {
                sum.add(term, 1.0);
            }
        }
    }
}
