//! The formats.

use crate::Minifloat;
use crate::codec::{Codec, Kind};
use fbgemm_core::{DType, Error, Result};

/// Keeps the bytes of a group, and the padding that it records, within an `i32`.
const MAX_GROUP: usize = 1 << 28;

/// The two types of the scaled FP8 formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fp8 {
    /// Four exponent bits with bias 15, for activations.
    Forward,
    /// Five exponent bits with bias 31, for gradients.
    Backward,
}

/// How the largest magnitude of an MX group becomes a power of two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExponentRounding {
    /// To the nearest on a logarithmic scale.
    Nearest,
    /// Down.
    Floor,
    /// Down, after rounding to the elements' precision.
    #[default]
    Even,
    /// As `Even`, with that rounding stochastic. The number is the seed.
    Stochastic(u64),
    /// Up.
    Ceil,
}

/// How values are stored. All numbers are little-endian, and within a byte the first code has the lowest bits.
///
/// In the formats with a scale, a group that holds NaN or an infinity gets NaN for parameters and zeros for codes, so
/// all of it comes back as NaN. Padding is zero.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Format {
    pub(crate) codec: Codec,
    /// The values that share parameters. `None` means a whole row.
    pub(crate) group_size: Option<usize>,
    /// A row's codes are padded to a multiple of this.
    pub(crate) multiple: usize,
    pub(crate) parameters_first: bool,
}

fn checked_group_size(name: &str, size: usize, multiple: usize) -> Result<Option<usize>> {
    if size == 0 || size > MAX_GROUP || !size.is_multiple_of(multiple) {
        let which = if multiple == 2 { "even and " } else { "" };
        return Err(Error::invalid(name, format_args!("{which}from {multiple} to {MAX_GROUP}"), size));
    }
    Ok(Some(size))
}

impl Format {
    fn of(codec: Codec) -> Self {
        Self { codec, group_size: None, multiple: 1, parameters_first: false }
    }

    /// A row is `[a byte per value | f32 scale | f32 bias]`, and a value is `code * scale + bias`.
    ///
    /// The bias is the row's minimum, and the scale a 255th of its range. These are the bytes of FBGEMM on a CPU.
    #[doc(alias = "Fused8BitRowwise")]
    pub fn int8() -> Self {
        Self::of(Codec { epsilon: 1e-8, ..Codec::new(Kind::Int8) })
    }

    /// As [`Format::int8`], with the codes padded to a multiple of four, which is also the width that comes back.
    /// These are the bytes of FBGEMM on a GPU, whose codes also differ for rows with a tiny range.
    pub fn int8_padded() -> Self {
        Self { multiple: 4, ..Self::of(Codec { epsilon: 1e-20, ..Codec::new(Kind::Int8) }) }
    }

    /// A row is `[codes of 2, 4 or 8 bits | f16 scale | f16 bias]`, and a value is `code * scale + bias`.
    ///
    /// The codes must fill whole bytes. A constant row has scale 1. A row whose scale or bias no `f16` can hold is an
    /// error.
    #[doc(alias = "FusedNBitRowwise")]
    pub fn nbit(bits: u32) -> Result<Self> {
        let kind = match bits {
            8 => Kind::Half8,
            4 => Kind::Half4,
            2 => Kind::Half2,
            _ => return Err(Error::invalid("bit_rate", "2, 4 or 8", bits)),
        };
        Ok(Self::of(Codec::new(kind)))
    }

    /// Puts the parameters before the codes. With [`Format::nbit`], that is a row of an inference table.
    #[doc(alias = "scale_bias_first", alias = "qparams")]
    pub fn with_parameters_first(self) -> Self {
        Self { parameters_first: true, ..self }
    }

    /// A row is `[a byte per value, padded to a multiple of four | f32 scale | four zeros]`, and a value is
    /// `code / scale`. The padded width is what comes back.
    pub fn fp8_rowwise(kind: Fp8) -> Self {
        let element = match kind {
            Fp8::Forward => Minifloat { largest: 0.9375, ..Minifloat::with_bits(4, 3, 15) },
            Fp8::Backward => Minifloat { largest: 0.875, ..Minifloat::with_bits(5, 2, 31) },
        };
        Self { multiple: 4, ..Self::of(Codec { element, epsilon: 1e-20, ..Codec::new(Kind::ScaledFp8) }) }
    }

    /// As [`Format::fp8_rowwise`], for each `group_size` values: `[group_size bytes | f32 scale | i32 padding]`.
    ///
    /// A row's last group is padded, and the others hold a negative number for their padding. The padding does not come
    /// back. Rows may be joined end to end before they are dequantized, if all rows have their padding at the same positions.
    pub fn fp8_padded(kind: Fp8, group_size: usize) -> Result<Self> {
        let codec = Codec { records_padding: 1, ..Self::fp8_rowwise(kind).codec };
        Ok(Self { group_size: checked_group_size("row_dim", group_size, 1)?, ..Self::of(codec) })
    }

    /// A byte per value, rounded to nearest with ties to even, and no parameters.
    pub fn hfp8(element: Minifloat) -> Self {
        Self::of(Codec { element, ..Codec::new(Kind::Hfp8) })
    }

    /// A BF16 per value, rounded to nearest with ties away from zero. NaN stays NaN.
    pub fn bf16() -> Self {
        Self::of(Codec::new(Kind::Bf16))
    }

    /// An F32 per value, rounded to `mantissa_bits` below the largest exponent of its group and then clamped to `limit`.
    /// Each step that its own exponent is below `1 - exponent_bias` costs a value one more bit. NaN stays NaN.
    pub fn msfp(group_size: usize, mantissa_bits: u32, exponent_bias: i32, limit: f32) -> Result<Self> {
        if !(1..=23).contains(&mantissa_bits) {
            return Err(Error::invalid("mbits", "from 1 to 23", mantissa_bits));
        }
        let smallest = ((128 - exponent_bias.clamp(-126, 128)) as u32) << 23;
        let element = Minifloat { mantissa_bits, smallest, largest: f32::INFINITY, sign_bit: 31 }.with_limit(limit)?;
        Ok(Self {
            group_size: checked_group_size("bounding_box_size", group_size, 1)?,
            ..Self::of(Codec { element, ..Codec::new(Kind::Msfp) })
        })
    }

    /// Each `group_size` values are `[4-bit floats | exponent + 127]`, and a value is `code * 2^exponent`.
    ///
    /// The floats have 2 or 3 exponent bits, and round to nearest with ties away from zero. With 3, magnitudes below the
    /// smallest become zero. A row's last group is padded, and comes back so. The exponent's byte is 255 for NaN.
    pub fn mx4(group_size: usize, exponent_bits: u32, rounding: ExponentRounding) -> Result<Self> {
        if !(2..=3).contains(&exponent_bits) {
            return Err(Error::invalid("ebits", "2 or 3", exponent_bits));
        }
        let element = Minifloat::with_bits(exponent_bits, 3 - exponent_bits, (1 << (exponent_bits - 1)) - 1);
        let step = 1 << (23 - element.mantissa_bits);
        let codec = Codec { element, ..Codec::new(Kind::Mx4) };
        let codec = match rounding {
            ExponentRounding::Nearest => {
                Codec { round_up: (1 << 23) - (2f32.sqrt().to_bits() & 0x7F_FFFF) - 1, ..codec }
            }
            ExponentRounding::Floor => codec,
            ExponentRounding::Even => Codec { round_up: step / 2 - 1, ..codec },
            ExponentRounding::Stochastic(seed) => Codec { random_round_up: step - 1, seed, ..codec },
            ExponentRounding::Ceil => Codec { round_up: (1 << 23) - 1, ..codec },
        };
        Ok(Self { group_size: checked_group_size("mx_group_size", group_size, 2)?, ..Self::of(codec) })
    }

    /// Makes [`Format::mx4`] round each value stochastically, so that it is unbiased.
    #[doc(alias = "stochastic_rounding")]
    pub fn with_stochastic_codes(self, seed: u64) -> Result<Self> {
        if self.codec.kind != Kind::Mx4 {
            let kind = self.codec.kind;
            return Err(Error::bad_argument(
                "format",
                format_args!("stochastic rounding needs an MX4 `format`, not {kind:?}"),
            ));
        }
        Ok(Self { codec: Codec { stochastic: 1, seed: self.codec.seed ^ seed.rotate_left(32), ..self.codec }, ..self })
    }

    /// The type of a quantized tensor.
    pub fn dtype(&self) -> DType {
        match self.codec.kind {
            Kind::Bf16 => DType::BF16,
            Kind::Msfp => DType::F32,
            _ => DType::U8,
        }
    }

    /// The shape of a quantized tensor whose values have this shape.
    pub fn quantized_shape(&self, shape: &[usize]) -> Result<Vec<usize>> {
        let layout = crate::layout::Layout::of_values(self, shape)?;
        Ok(crate::layout::with_width(shape, layout.row_bytes / self.dtype().size()))
    }
}
