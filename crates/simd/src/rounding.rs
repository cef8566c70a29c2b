//! Stochastic rounding. `random.cuh` in fbgemm-gpu is the same function.

use crate::{MAX_LANES, Vector};
use fbgemm_core::DType;

const COLUMN_STEP: u32 = 0x9E37_79B9;
const EXPONENT: u32 = 0x7F80_0000;

static LANE_STEPS: [u32; MAX_LANES] = {
    let mut steps = [0; MAX_LANES];
    let mut lane = 0;
    while lane < MAX_LANES {
        steps[lane] = COLUMN_STEP.wrapping_mul(lane as u32);
        lane += 1;
    }
    steps
};

/// Rounds a row's vectors at random, one after another. The noise depends only on the row's key and the column.
pub struct Rounder<V> {
    /// What the noise of each lane's next column is hashed from.
    counters: V,
}

impl<V: Vector> Rounder<V> {
    /// `key` must be well mixed.
    #[inline(always)]
    pub fn new(key: u32) -> Self {
        // SAFETY: the table has `MAX_LANES` entries.
        let steps = unsafe { V::load_f32(LANE_STEPS.as_ptr().cast()) };
        Self { counters: V::from_bits(key).bits_add(steps) }
    }

    /// The next vector's noise, as lanes with this many uniform bits.
    #[inline(always)]
    pub fn noise(&mut self, bits: u32) -> V {
        let counters = self.counters;
        self.counters = counters.bits_add(V::from_bits(COLUMN_STEP.wrapping_mul(V::LANES as u32)));
        let hashes = counters.bits_xor(counters.bits_shift_right(15)).bits_mul(V::from_bits(0x85EB_CA6B));
        hashes.bits_shift_right(32 - bits)
    }

    /// Moves each lane to one of its two neighbours in `dtype` (F16 or BF16), so that its expectation is unchanged.
    /// Values that `dtype` holds exactly, infinities and NaN stay as they are.
    #[inline(always)]
    pub fn round(&mut self, value: V, dtype: DType) -> V {
        // The noise has as many bits as the type drops. The bounds keep the step and its inverse normal numbers.
        let (noise_bits, lowest, highest) = if dtype == DType::F16 { (13, -14, 15) } else { (16, -119, 127) };
        let power = |exponent: i32| f32::from_bits(((exponent + 127) as u32) << 23);

        let noise = self.noise(noise_bits as u32).bits_to_float() * V::splat(power(-noise_bits));

        let binade = value.bits_and(V::from_bits(EXPONENT)).clamp(power(lowest), power(highest));
        let step = binade * V::splat(power(noise_bits - 23));
        let inverse = V::from_bits(0x7F00_0000).bits_sub(step);
        value.mul_add(inverse, noise).floor() * step
    }
}
