//! Elementary functions of vectors.

use crate::Vector;

/// `e^x` for `x <= 88`, within a few ulps, and zero where it would be subnormal. NaN stays NaN.
#[inline(always)]
pub fn exponential<V: Vector>(x: V) -> V {
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    const TERMS: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    // x = n ln 2 + r. The sum's low bits are the exponent field of 2^n, and ln 2 comes in two parts so that r is exact.
    let x = V::splat(-88.0).max(x);
    let biased = x.mul_add(V::splat(std::f32::consts::LOG2_E), V::splat(ROUNDER));
    let n = biased - V::splat(ROUNDER);
    let r = n.mul_add(V::splat(2.121_944_4e-4), n.mul_add(V::splat(-355.0 / 512.0), x));
    let mut series = V::splat(TERMS[0]);
    for term in &TERMS[1..] {
        series = series.mul_add(r, V::splat(*term));
    }
    series * biased.bits_mul(V::from_bits(1 << 23))
}

/// `1 / (1 + e^-x)`, within a few ulps down to `x = -87`. NaN stays NaN.
#[inline(always)]
pub fn sigmoid<V: Vector>(x: V) -> V {
    let one = V::splat(1.0);
    one / (one + exponential(V::splat(0.0) - V::splat(-88.0).max(x)))
}
