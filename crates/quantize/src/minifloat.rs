//! Small floating-point types. `minifloat.cuh` is the GPU's side.

use fbgemm_core::{Error, Result};

/// An 8-bit float of a sign, an exponent and a mantissa, with subnormal numbers but no infinity and no NaN.
///
/// ```
/// use fbgemm_quantize::Minifloat;
///
/// assert_eq!(Minifloat::new(4, 7)?.largest(), 480.0);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub struct Minifloat {
    pub(crate) mantissa_bits: u32,
    /// The bits of the smallest normal number, as an `f32`.
    pub(crate) smallest: u32,
    pub(crate) largest: f32,
    pub(crate) sign_bit: u32,
}

impl Minifloat {
    /// The type with this many exponent bits, from 1 to 7, and this exponent bias.
    pub fn new(exponent_bits: u32, exponent_bias: i32) -> Result<Self> {
        if !(1..=7).contains(&exponent_bits) {
            return Err(Error::invalid("exponent_bits", "from 1 to 7", exponent_bits));
        }
        // Rounding adds a number that is up to 2^23 times the largest, and that must be an `f32`.
        let lowest = (1 << exponent_bits) - 105;
        if !(lowest..=126).contains(&exponent_bias) {
            return Err(Error::invalid("exponent_bias", format_args!("from {lowest} to 126"), exponent_bias));
        }
        Ok(Self::with_bits(exponent_bits, 7 - exponent_bits, exponent_bias))
    }

    /// Clamps magnitudes to `limit` before they are rounded, if that is below the largest that the type has.
    pub fn with_limit(self, limit: f32) -> Result<Self> {
        if limit.is_nan() || limit <= 0.0 {
            return Err(Error::invalid("limit", "above 0", limit));
        }
        Ok(Self { largest: self.largest.min(limit), ..self })
    }

    /// The magnitude that larger ones, infinities and NaN become.
    pub fn largest(&self) -> f32 {
        self.largest
    }

    /// The magnitude, clamped to the largest, as bits. They order as the magnitudes do, with NaN last.
    #[inline(always)]
    pub(crate) fn saturated(&self, value: f32) -> u32 {
        (value.to_bits() & 0x7FFF_FFFF).min(self.largest.to_bits())
    }

    /// The power of two whose binade gives the step at this magnitude, as bits.
    #[inline(always)]
    pub(crate) fn binade(&self, magnitude: u32) -> u32 {
        (magnitude & 0x7F80_0000).max(self.smallest)
    }

    /// The code nearest to `magnitude`, ties to even, with the sign of `value`.
    #[inline(always)]
    pub(crate) fn code(&self, magnitude: u32, value: f32) -> u32 {
        // Adding a number whose ulp is the step leaves the count of steps in the low bits.
        let binade = self.binade(magnitude);
        let dropped = 23 - self.mantissa_bits;
        let magic = binade + (dropped << 23);
        let steps = (f32::from_bits(magnitude) + f32::from_bits(magic)).to_bits() - magic;
        (((binade - self.smallest) >> dropped) + steps) | (value.to_bits() >> 31) << self.sign_bit
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl Minifloat {
    pub fn with_bits(exponent_bits: u32, mantissa_bits: u32, bias: i32) -> Self {
        let sign_bit = exponent_bits + mantissa_bits;
        let unbounded = Self { mantissa_bits, smallest: ((128 - bias) as u32) << 23, largest: 0.0, sign_bit };
        Self { largest: unbounded.decode((1 << sign_bit) - 1), ..unbounded }
    }

    #[inline(always)]
    pub fn encode(&self, value: f32) -> u32 {
        self.code(self.saturated(value), value)
    }

    /// The value of a code.
    #[inline(always)]
    pub fn decode(&self, code: u32) -> f32 {
        let magnitude = (code & ((1 << self.sign_bit) - 1)) << (23 - self.mantissa_bits);
        // Read as a normal number, a subnormal one lies halfway between itself and the smallest normal one.
        let normal = f32::from_bits(magnitude + self.smallest - (1 << 23));
        let subnormal = normal + normal - f32::from_bits(self.smallest);
        f32::from_bits(normal.to_bits().min(subnormal.to_bits()) | (code >> self.sign_bit) << 31)
    }

    /// The bits of the mantissa, and the smallest normal number.
    pub fn parts(&self) -> (u32, f32) {
        (self.mantissa_bits, f32::from_bits(self.smallest))
    }
}
