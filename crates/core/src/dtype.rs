//! Element types.

use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use std::fmt;

/// The type of a tensor's elements.
// Kernels know these by number: see `prelude.cuh` in fbgemm-gpu.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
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
}

impl DType {
    /// Bytes per element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Bool => 1,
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
    pub trait Sealed {}
}

/// A Rust type that tensors can hold.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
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
