//! How a group's range becomes its parameters, and its values their codes. `codec.cuh` is the GPU's side.
//!
//! The functions on single values have no branch, so that loops over them vectorise.

use crate::Minifloat;
use fbgemm_core::f16;
use fbgemm_core::internal::random::mix;

/// Adding this rounds a small number to an integer, ties to even, which the low bits then hold.
pub(crate) const ROUNDING_MAGIC: f32 = 12_582_912.0;

/// `codec.cuh` compares ranges of these, so their order matters.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(crate) enum Kind {
    Int8,
    Half8,
    Half4,
    Half2,
    ScaledFp8,
    Mx4,
    Msfp,
    Hfp8,
    Bf16,
}

impl Kind {
    pub(crate) const fn bits(self) -> usize {
        match self {
            Self::Half2 => 2,
            Self::Half4 | Self::Mx4 => 4,
            Self::Int8 | Self::Half8 | Self::ScaledFp8 | Self::Hfp8 => 8,
            Self::Bf16 => 16,
            Self::Msfp => 32,
        }
    }

    pub(crate) const fn parameter_bytes(self) -> usize {
        match self {
            Self::Int8 | Self::ScaledFp8 => 8,
            Self::Half8 | Self::Half4 | Self::Half2 => 4,
            Self::Mx4 => 1,
            Self::Msfp | Self::Hfp8 | Self::Bf16 => 0,
        }
    }

    pub(crate) const fn is_half(self) -> bool {
        matches!(self, Self::Half8 | Self::Half4 | Self::Half2)
    }

    pub(crate) const fn is_elementwise(self) -> bool {
        matches!(self, Self::Hfp8 | Self::Bf16)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(crate) struct Codec {
    pub(crate) seed: u64,
    pub(crate) element: Minifloat,
    pub(crate) kind: Kind,
    /// Added to a range before dividing by it.
    pub(crate) epsilon: f32,
    /// Added to the bits of an MX group's largest magnitude before its exponent is taken.
    pub(crate) round_up: u32,
    /// The mask of the random bits that are added as well.
    pub(crate) random_round_up: u32,
    /// Whether MX elements are rounded stochastically.
    pub(crate) stochastic: u32,
    /// Whether an FP8 record holds its group's padding after the scale.
    pub(crate) records_padding: u32,
}

/// Bits that order as the floats do, with NaN at both ends. The function is its own inverse.
#[inline(always)]
pub(crate) fn ordered(bits: i32) -> i32 {
    bits ^ ((bits >> 31) as u32 >> 1) as i32
}

/// The scale and the bias of a group, as read from its parameters.
#[derive(Clone, Copy)]
pub(crate) struct ScaleBias {
    scale: f32,
    bias: f32,
}

/// What a group's codes are made with.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scaling {
    /// An integer code is `(value * shrink - origin) * factor`. `shrink` is 1, or a half if the range would overflow.
    pub(crate) shrink: f32,
    pub(crate) origin: f32,
    pub(crate) factor: f32,
    /// The largest exponent's field for MSFP, and the noise's key for MX.
    pub(crate) extra: u32,
    /// As they are stored.
    pub(crate) parameters: u64,
    pub(crate) is_nan: bool,
    /// Whether a finite group is NaN because its parameters do not fit their type.
    pub(crate) overflows: bool,
}

impl Codec {
    pub(crate) fn new(kind: Kind) -> Self {
        let element = Minifloat::with_bits(4, 3, 7);
        Self {
            seed: 0,
            element,
            kind,
            epsilon: 0.0,
            round_up: 0,
            random_round_up: 0,
            stochastic: 0,
            records_padding: 0,
        }
    }

    /// For group number `group`, whose values are from `low` to `high`.
    #[inline(always)]
    pub(crate) fn scaling(&self, low: f32, high: f32, group: usize) -> Scaling {
        let largest = low.abs().to_bits().max(high.abs().to_bits());
        let pair = |first: f32, second: f32| u64::from(first.to_bits()) | u64::from(second.to_bits()) << 32;
        let plain = Scaling { shrink: 1.0, ..Scaling::default() };
        let nan = |parameters| Scaling { parameters, is_nan: true, ..plain };
        let is_finite = largest < 0x7F80_0000;
        match self.kind {
            Kind::Int8 if is_finite => {
                let shrink = if (high - low).is_finite() { 1.0 } else { 0.5 };
                let origin = low * shrink;
                let range = high * shrink - low * shrink;
                let parameters = pair(range / (255.0 * shrink), low);
                Scaling { shrink, origin, factor: 255.0 / (range + self.epsilon), parameters, ..plain }
            }
            Kind::Int8 => nan(0x7FC0_0000_7FC0_0000),
            Kind::Half8 | Kind::Half4 | Kind::Half2 => {
                let bias = f16::from_f32(low);
                let scale = f16::from_f32((high - bias.to_f32()) / ((1 << self.kind.bits()) - 1) as f32);
                let scale = if scale == f16::ZERO { f16::ONE } else { scale };
                if !(is_finite && bias.is_finite() && scale.is_finite()) {
                    return Scaling { overflows: is_finite, ..nan(0x7E00_7E00) };
                }
                let parameters = u64::from(scale.to_bits()) | u64::from(bias.to_bits()) << 16;
                Scaling { origin: bias.to_f32(), factor: 1.0 / scale.to_f32(), parameters, ..plain }
            }
            Kind::ScaledFp8 if is_finite => {
                let factor = self.element.largest / (self.epsilon + f32::from_bits(largest));
                Scaling { factor, parameters: pair(factor, 0.0), ..plain }
            }
            Kind::ScaledFp8 => nan(0x7FC0_0000),
            Kind::Mx4 if is_finite => {
                let noise = mix(self.seed, group as u64);
                let field = (largest + self.round_up + (noise as u32 & self.random_round_up)) >> 23;
                let exponent = field.saturating_sub(3 - self.element.mantissa_bits).min(252);
                let factor = f32::from_bits((254 - exponent) << 23);
                Scaling { factor, extra: (noise >> 32) as u32, parameters: exponent.into(), ..plain }
            }
            Kind::Mx4 => nan(255),
            Kind::Msfp | Kind::Hfp8 | Kind::Bf16 => Scaling { extra: (largest >> 23).max(1), ..plain },
        }
    }

    /// The code of the value in this column of its group.
    #[inline(always)]
    pub(crate) fn encode(&self, kind: Kind, scaling: &Scaling, value: f32, column: u32) -> u32 {
        let bits = value.to_bits();
        match kind {
            Kind::Int8 => ((value * scaling.shrink - scaling.origin) * scaling.factor + ROUNDING_MAGIC).to_bits() & 255,
            Kind::Half8 | Kind::Half4 | Kind::Half2 => {
                let steps = (value - scaling.origin) * scaling.factor;
                let top = ((1 << kind.bits()) - 1) as f32;
                let steps = if steps > 0.0 { steps } else { 0.0 };
                (if steps < top { steps } else { top } + ROUNDING_MAGIC).to_bits() & 255
            }
            Kind::ScaledFp8 => self.element.encode(value * scaling.factor),
            Kind::Hfp8 => self.element.encode(value),
            Kind::Bf16 if value.is_nan() => bits >> 16 | 0x40,
            Kind::Bf16 => (bits + 0x8000) >> 16,
            Kind::Mx4 => {
                self.encode_mx(value * scaling.factor, scaling.extra.wrapping_add(column.wrapping_mul(0x9E37_79B9)))
            }
            Kind::Msfp if value.is_nan() => bits,
            Kind::Msfp => self.round_msfp(bits & 0x7FFF_FFFF, scaling.extra) | bits & 1 << 31,
        }
    }

    #[inline(always)]
    fn encode_mx(&self, value: f32, key: u32) -> u32 {
        let element = &self.element;
        let saturated = self.element.saturated(value);
        let magnitude = if self.stochastic != 0 {
            let step = f32::from_bits(element.binade(saturated) - (element.mantissa_bits << 23));
            let noise = ((key ^ key >> 15).wrapping_mul(0x85EB_CA6B) >> 16) as f32 / 65536.0;
            ((f32::from_bits(saturated) / step + noise).floor() * step).to_bits()
        } else if element.mantissa_bits == 0 && saturated < element.smallest {
            0
        } else {
            // No tie has this bit, so setting it sends ties up and changes nothing else.
            saturated | 1
        };
        element.code(magnitude, value)
    }

    #[inline(always)]
    fn round_msfp(&self, magnitude: u32, shared: u32) -> u32 {
        let field = (magnitude >> 23).max(1);
        let base = (field - 1) << 23;
        let below = (self.element.smallest >> 23).saturating_sub(field);
        let dropped = (23 - self.element.mantissa_bits + (shared - field) + below).min(25);
        // The mantissa gets one more bit, so that there is always a half to add.
        let doubled = (magnitude - base) << 1;
        let rounded = (doubled + (1 << dropped) - 1 + (doubled >> (dropped + 1) & 1)) >> (dropped + 1) << dropped;
        (if rounded == 0 { 0 } else { rounded + base }).min(self.element.largest.to_bits())
    }

    #[inline(always)]
    pub(crate) fn unpack(&self, parameters: u64) -> ScaleBias {
        let [scale, bias] = match self.kind {
            Kind::Int8 | Kind::ScaledFp8 => [parameters as u32, (parameters >> 32) as u32].map(f32::from_bits),
            Kind::Mx4 if parameters == 255 => [f32::NAN, 0.0],
            Kind::Mx4 => [f32::from_bits(((parameters as u32) << 23).max(1 << 22)), 0.0],
            _ => [parameters as u16, (parameters >> 16) as u16].map(|bits| f16::from_bits(bits).to_f32()),
        };
        ScaleBias { scale, bias }
    }

    #[inline(always)]
    pub(crate) fn decode(&self, kind: Kind, ScaleBias { scale, bias }: ScaleBias, code: u32) -> f32 {
        match kind {
            Kind::Int8 | Kind::Half8 | Kind::Half4 | Kind::Half2 => (code as i32 as f32).mul_add(scale, bias),
            Kind::ScaledFp8 => self.element.decode(code) / scale,
            Kind::Mx4 => self.element.decode(code) * scale,
            Kind::Hfp8 => self.element.decode(code),
            Kind::Bf16 => f32::from_bits(code << 16),
            Kind::Msfp => f32::from_bits(code),
        }
    }
}

/// Evaluates `$body` with `$constant` bound to the kind as a constant, so that loops in it are specialised.
macro_rules! each_kind {
    ($kind:expr, |$constant:ident| $body:expr) => {
        each_kind!($kind, $constant, $body; Int8 Half8 Half4 Half2 ScaledFp8 Mx4 Msfp Hfp8 Bf16)
    };
    ($kind:expr, $constant:ident, $body:expr; $($name:ident)*) => {
        match $kind {$(
            $crate::codec::Kind::$name => {
                const $constant: $crate::codec::Kind = $crate::codec::Kind::$name;
                $body
            }
        )*}
    };
}

pub(crate) use each_kind;
