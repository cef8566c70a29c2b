//! The value that pads.

use fbgemm_core::{DType, Error, Result, bf16, f16};

/// A value to pad with. It is rounded to a floating-point type, and truncated for an integer type.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Padding {
    /// Any number, infinity or NaN.
    Float(f64),
    /// An integer, which may be too large for an `f64` to hold exactly.
    Integer(i64),
}

impl Padding {
    /// Zero, or false.
    pub const ZERO: Self = Self::Integer(0);

    /// Eight bytes of elements of this type.
    pub(crate) fn bits(self, dtype: DType) -> Result<u64> {
        let float = match self {
            Self::Float(value) => value,
            Self::Integer(value) => value as f64,
        };
        let integer = match self {
            // The largest `i64` becomes 2^63 on its way through a float.
            Self::Float(value) => (value.abs() <= i64::MAX as f64).then_some(value as i64),
            Self::Integer(value) => Some(value),
        };
        let within = |low: i64, high: i64| {
            let found = || integer.map_or(float.to_string(), |integer| integer.to_string());
            let fitting = integer.filter(|integer| (low..=high).contains(integer)).map(|integer| integer as u64);
            fitting.ok_or_else(|| Error::invalid("padding_value", format_args!("within the range of {dtype}"), found()))
        };
        let element = match dtype {
            DType::F64 => float.to_bits(),
            DType::F32 => (float as f32).to_bits().into(),
            DType::F16 => f16::from_f64(float).to_bits().into(),
            DType::BF16 => bf16::from_f64(float).to_bits().into(),
            DType::Bool => (float != 0.0).into(),
            DType::U8 => within(0, u8::MAX.into())?,
            _ => within(i64::MIN >> (64 - 8 * dtype.size()), i64::MAX >> (64 - 8 * dtype.size()))?,
        };
        let mask = u64::MAX >> (64 - 8 * dtype.size());
        Ok((element & mask) * (u64::MAX / mask))
    }
}

impl From<f64> for Padding {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

impl From<i64> for Padding {
    fn from(value: i64) -> Self {
        Self::Integer(value)
    }
}
