//! What turns one query's scores into weights.

use fbgemm_core::DType;
use fbgemm_simd::{Task, Vector, exponential, load, sigmoid, store};

/// The vector from `at` on, with zeros past the end.
#[inline(always)]
fn read<V: Vector>(row: &[f32], at: usize) -> V {
    let rest = &row[at..];
    // SAFETY: the slice has this many elements.
    unsafe { load(DType::F32, rest.as_ptr().cast(), rest.len()) }
}

#[inline(always)]
fn write<V: Vector>(row: &mut [f32], at: usize, value: V) {
    let rest = &mut row[at..];
    // SAFETY: the slice has this many elements.
    unsafe { store(value, DType::F32, rest.as_mut_ptr().cast(), rest.len()) }
}

#[inline(always)]
fn hide(row: &mut [f32], visible: &[bool], filler: f32) {
    for (value, &is_visible) in row.iter_mut().zip(visible) {
        *value = if is_visible { *value } else { filler };
    }
}

/// What to subtract in the exponent. A query that sees no key must not make infinity minus infinity.
#[inline(always)]
fn finite_or_zero(maximum: f32) -> f32 {
    if maximum == f32::NEG_INFINITY { 0.0 } else { maximum }
}

pub(super) struct Silu<'a> {
    pub scores: &'a mut [f32],
    pub visible: &'a [bool],
    pub alpha: f32,
}

impl Task for Silu<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        for at in (0..self.scores.len()).step_by(V::LANES) {
            let x = read::<V>(self.scores, at) * V::splat(self.alpha);
            write(self.scores, at, x * sigmoid(x));
        }
        hide(self.scores, self.visible, 0.0);
    }
}

/// The largest score so far, and the sum of `exp(score - maximum)`.
#[derive(Clone, Copy)]
pub(super) struct RunningSum {
    pub maximum: f32,
    pub sum: f32,
}

impl RunningSum {
    pub const EMPTY: Self = Self { maximum: f32::NEG_INFINITY, sum: 0.0 };
}

/// Replaces the scores by their exponentials, and rescales `output` to the new maximum.
pub(super) struct OnlineSoftmax<'a> {
    pub scores: &'a mut [f32],
    pub visible: &'a [bool],
    pub alpha: f32,
    pub running: &'a mut RunningSum,
    pub output: &'a mut [f32],
}

impl Task for OnlineSoftmax<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        self.scores.iter_mut().for_each(|score| *score *= self.alpha);
        hide(self.scores, self.visible, f32::NEG_INFINITY);
        let maximum = self.scores.iter().copied().fold(self.running.maximum, f32::max);
        let shift = finite_or_zero(maximum);
        let mut sums = V::splat(0.0);
        for at in (0..self.scores.len()).step_by(V::LANES) {
            let lanes = V::LANES.min(self.scores.len() - at);
            let weights = exponential((read::<V>(self.scores, at) - V::splat(shift)).first(lanes));
            sums = sums + weights.first(lanes);
            write(self.scores, at, weights);
        }
        let factor = (self.running.maximum - shift).exp();
        self.output.iter_mut().for_each(|sum| *sum *= factor);
        *self.running = RunningSum { maximum, sum: self.running.sum * factor + sums.sum() };
    }
}

/// Replaces the scores by the scaled weights, and the weights' gradients, `slopes`, by those of the scores.
pub(super) struct Gradient<'a> {
    pub scores: &'a mut [f32],
    pub slopes: &'a mut [f32],
    pub visible: &'a [bool],
    pub alpha: f32,
    pub scale: f32,
    /// The log sum and the delta, unless the score is SiLU.
    pub softmax: Option<(f32, f32)>,
}

impl Task for Gradient<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        let one = V::splat(1.0);
        for at in (0..self.scores.len()).step_by(V::LANES) {
            let x = read::<V>(self.scores, at) * V::splat(self.alpha);
            let slope = read::<V>(self.slopes, at);
            let (weight, gradient) = if let Some((log_sum, delta)) = self.softmax {
                let share = exponential(x - V::splat(finite_or_zero(log_sum)));
                (share, share * (slope - V::splat(delta)))
            } else {
                let gate = sigmoid(x);
                (x * gate, slope * gate * x.mul_add(one - gate, one))
            };
            write(self.scores, at, weight * V::splat(self.scale));
            write(self.slopes, at, gradient * V::splat(self.scale * self.alpha));
        }
        hide(self.scores, self.visible, 0.0);
        hide(self.slopes, self.visible, 0.0);
    }
}
