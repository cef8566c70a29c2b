//! From the range of a block to its scale, and from a value to what is rounded. `rule.cuh` is the GPU's side.

use super::plan::{QuantizePlan, ScaleRule};
use crate::formats::{ElementType, ROUNDING_BIAS, e4m3_encoder, e4m3_values};

/// The lowest and the highest of a block's values that are not NaN.
#[derive(Clone, Copy)]
pub(super) struct ValueRange {
    pub low: f32,
    pub high: f32,
}

impl ValueRange {
    pub fn of(values: &[f32]) -> Self {
        let empty = Self { low: f32::INFINITY, high: f32::NEG_INFINITY };
        values.iter().fold(empty, |range, &value| Self { low: range.low.min(value), high: range.high.max(value) })
    }

    pub fn amax(self) -> f32 {
        self.high.max(-self.low).max(0.0)
    }
}

/// A value becomes `(value - low) * factor / divisor`.
pub(super) struct Scaler {
    pub scale: f32,
    pub zero: f32,
    low: f32,
    factor: f32,
    divisor: f32,
    rule: ScaleRule,
}

impl Scaler {
    /// `upper_bound` is infinite if there is none, and `given` is 1.
    pub fn new(plan: &QuantizePlan, range: ValueRange, upper_bound: f32, given: f32) -> Self {
        let ValueRange { low, high } = range;
        let amax = range.amax().min(upper_bound);
        let max_code = plan.code_type.largest();
        let multiplying = |scale, factor| Self { scale, zero: 0.0, low: 0.0, factor, divisor: 1.0, rule: plan.rule };
        let dividing = |scale| Self { divisor: scale, ..multiplying(scale, 1.0) };
        match plan.rule {
            ScaleRule::Given => Self { factor: plan.factor, ..dividing(given) },
            ScaleRule::Fp8 => dividing(amax.max(plan.factor) / max_code),
            ScaleRule::Fp8Reciprocal => {
                let factor = max_code / amax.max(1e-12);
                multiplying(1.0 / factor, factor)
            }
            ScaleRule::Int8 => dividing(amax.max(1e-30) / 127.0),
            ScaleRule::Int4 => dividing(amax.max(1e-6) / 8.0),
            ScaleRule::Int4Zeros => {
                let scale = (high - low).max(1e-6) / 15.0;
                Self { low, zero: low + 8.0 * scale, ..dividing(scale) }
            }
            ScaleRule::Amax => multiplying(amax, 1.0),
            ScaleRule::Nvfp4 | ScaleRule::Nvfp4ByAmax | ScaleRule::Nvfp4PowerOfTwo => {
                let global = match plan.rule {
                    ScaleRule::Nvfp4ByAmax => 448.0 * max_code / given.max(1e-30),
                    _ => given,
                };
                let wanted = match plan.rule {
                    ScaleRule::Nvfp4PowerOfTwo => power_of_two(global * (amax / 4.0)),
                    _ => global * (amax / max_code),
                };
                let scale = e4m3_values()[usize::from(e4m3_encoder()(wanted))];
                multiplying(scale, if scale == 0.0 { 0.0 } else { global / scale })
            }
            ScaleRule::Mx => {
                let exponent = (((amax / plan.factor).abs().to_bits() + plan.carry) >> 23).min(253);
                multiplying(f32::from_bits(exponent << 23), f32::from_bits((254 - exponent) << 23))
            }
        }
    }

    /// What a code of 1 stands for, under a rule that does not divide.
    pub fn step(&self) -> f32 {
        if self.factor == 0.0 { 0.0 } else { 1.0 / self.factor }
    }

    #[inline(always)]
    pub fn apply(&self, value: f32) -> f32 {
        let scaled = (value - self.low) * self.factor / self.divisor;
        match self.rule {
            ScaleRule::Int4 => scaled.clamp(-8.0, 7.0),
            ScaleRule::Int4Zeros => scaled.clamp(0.0, 15.0) + ROUNDING_BIAS - (ROUNDING_BIAS + 8.0),
            _ => scaled,
        }
    }
}

/// Rounds down, unless the mantissa is above 1.75.
fn power_of_two(value: f32) -> f32 {
    f32::from_bits(value.to_bits().wrapping_add((1 << 21) - 1) & 0xFF80_0000)
}

/// One of the two FP8 numbers around `value`, with that as its expectation.
pub(super) fn round_stochastically(code_type: ElementType, value: f32, noise: u64) -> f32 {
    let (min_exponent, mantissa_bits) = if code_type == ElementType::E4M3 { (121, 3) } else { (113, 2) };
    let step = f32::from_bits(((value.to_bits() >> 23 & 255).clamp(min_exponent, 200) - mantissa_bits) << 23);
    ((value.abs() / step + (noise >> 48) as f32 / 65536.0).floor() * step).copysign(value)
}
