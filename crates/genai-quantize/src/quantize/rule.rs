//! From the range of a block to its scale, and from a value to what is rounded. `rule.cuh` is the GPU's side.

use super::layout::{Layout, Rule};
use crate::formats::Kind;

/// A value becomes `(value - low) * factor / divisor`.
pub(super) struct Scaler {
    pub scale: f32,
    pub zero: f32,
    low: f32,
    factor: f32,
    divisor: f32,
    rule: Rule,
}

fn largest(kind: Kind) -> f32 {
    match kind {
        Kind::E4M3 => 448.0,
        Kind::E5M2 => 57344.0,
        _ => 6.0,
    }
}

impl Scaler {
    /// `bound` is infinite if there is none, and `given` is 1.
    pub fn new(p: &Layout, low: f32, high: f32, bound: f32, given: f32) -> Self {
        let most = high.max(-low).max(0.0).min(bound);
        let top = largest(p.code_kind);
        let times = |scale, factor| Self { scale, zero: 0.0, low: 0.0, factor, divisor: 1.0, rule: p.rule };
        let over = |scale| Self { divisor: scale, ..times(scale, 1.0) };
        match p.rule {
            Rule::Given => Self { factor: p.factor, ..over(given) },
            Rule::Fp8 => over((most / top).max(1.0 / (top * 512.0))),
            Rule::Fp8Reciprocal => times(1.0 / (top / most.max(1e-12)), top / most.max(1e-12)),
            Rule::Int8 => over(most.max(1e-30) / 127.0),
            Rule::Int4 => over(most.max(1e-6) / 8.0),
            Rule::Int4Zeros => {
                let scale = (high - low).max(1e-6) / 15.0;
                Self { low, zero: low + 8.0 * scale, ..over(scale) }
            }
            Rule::Largest => times(most, 1.0),
            Rule::Nvfp4 | Rule::Nvfp4ByLargest => {
                let given = if p.rule == Rule::Nvfp4 { given } else { 448.0 * top / given.max(1e-30) };
                let scale = Kind::E4M3.values()[usize::from(Kind::E4M3.encoder()(given * (most / top)))];
                times(scale, if scale == 0.0 { 0.0 } else { given / scale })
            }
            Rule::Mx => {
                let exponent = (((most / p.factor).abs().to_bits() + p.carry) >> 23).min(253);
                times(f32::from_bits(exponent << 23), f32::from_bits((254 - exponent) << 23))
            }
        }
    }

    /// What a code of a rule that does not divide stands for.
    pub fn step(&self) -> f32 {
        if self.factor == 0.0 { 0.0 } else { 1.0 / self.factor }
    }

    #[inline(always)]
    pub fn apply(&self, value: f32) -> f32 {
        let scaled = (value - self.low) * self.factor / self.divisor;
        match self.rule {
            Rule::Int4 => scaled.clamp(-8.0, 7.0),
            // The first sum rounds to an integer.
            Rule::Int4Zeros => scaled.clamp(0.0, 15.0) + 12_582_912.0 - 12_582_920.0,
            _ => scaled,
        }
    }
}

/// One of the two FP8 numbers around `value`, with that as its expectation.
pub(super) fn round_at_random(kind: Kind, value: f32, noise: u64) -> f32 {
    let (smallest, mantissa_bits) = if kind == Kind::E4M3 { (121, 3) } else { (113, 2) };
    let step = f32::from_bits(((value.to_bits() >> 23 & 255).clamp(smallest, 200) - mantissa_bits) << 23);
    ((value.abs() / step + (noise >> 48) as f32 / 65536.0).floor() * step).copysign(value)
}
