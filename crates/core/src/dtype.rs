//! Element types.

use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use std::fmt;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[repr(u32)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32 = 0,
    /// IEEE half precision.
    F16 = 1,
    /// The upper half of an `f32`.
    #[serde(rename = "bf16")]
    BF16 = 2,
    /// IEEE double precision.
    F64 = 3,
    /// A 32-bit signed integer.
    I32 = 4,
    /// A 64-bit signed integer.
    I64 = 5,
    /// A byte.
    U8 = 6,
    /// An 8-bit signed integer.
    I8 = 7,
    /// A 16-bit signed integer.
    I16 = 8,
    /// A byte that is zero for false, and one for true. Read it through [`View::reinterpret`](crate::View::reinterpret).
    Bool = 9,
    /// An 8-bit float with 4 exponent bits, up to 448, with NaN and no infinity. Read it as bytes, like `Bool`.
    F8E4M3 = 10,
    /// An 8-bit float with 5 exponent bits: the upper half of an `f16`.
    F8E5M2 = 11,
    /// A byte that stands for 2^(byte − 127), or for NaN if it is 255.
    F8E8M0 = 12,
    /// Two 4-bit floats with 2 exponent bits, the first in the low half of the byte.
    F4E2M1X2 = 13,
}

impl DType {
    /// Bytes per element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Bool | Self::F8E4M3 | Self::F8E5M2 | Self::F8E8M0 | Self::F4E2M1X2 => 1,
            Self::F16 | Self::BF16 | Self::I16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

/// A Rust type that tensors can hold. No other crate can implement this.
pub trait Element: Copy + Send + Sync + 'static + sealed::Sealed {
    /// This type as a value.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f32 => F32, f16 => F16, bf16 => BF16, f64 => F64, i32 => I32, i64 => I64, u8 => U8, i8 => I8, i16 => I16);
