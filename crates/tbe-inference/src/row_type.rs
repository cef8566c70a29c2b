//! How a row holds its values.

use fbgemm_core::DType;
use serde::{Deserialize, Serialize};

#[cfg(feature = "gpu")]
fbgemm_codegen::header!("row_type.cuh", types(RowType));

/// How a row of an inference table holds its values. Numbers are little-endian.
///
/// ```text
/// floats     [ values                          | padding ]
/// integers   [ f16 scale | f16 bias | codes    | padding ]     value = code * scale + bias
/// ```
///
/// Within a byte the first code has the lowest bits.
// Kernels rely on this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
#[serde(rename_all = "lowercase")]
#[doc(alias = "SparseType")]
#[repr(u32)]
#[non_exhaustive]
pub enum RowType {
    /// IEEE single precision.
    F32 = 0,
    /// IEEE half precision.
    F16 = 1,
    /// The upper half of an `f32`.
    BF16 = 2,
    /// The 8-bit float that [`PlanBuilder::fp8`](crate::PlanBuilder::fp8) describes.
    FP8 = 3,
    /// Codes of 8 bits.
    Int8 = 4,
    /// Codes of 4 bits.
    Int4 = 5,
    /// Codes of 2 bits.
    Int2 = 6,
}

impl RowType {
    /// The bits of a value.
    pub const fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::F16 | Self::BF16 => 16,
            Self::FP8 | Self::Int8 => 8,
            Self::Int4 => 4,
            Self::Int2 => 2,
        }
    }

    /// The bytes of a row's scale and bias.
    pub(crate) const fn header_bytes(self) -> usize {
        if matches!(self, Self::Int8 | Self::Int4 | Self::Int2) { 4 } else { 0 }
    }

    /// The bytes of a row without its padding.
    pub(crate) const fn used_bytes(self, dim: usize) -> usize {
        self.header_bytes() + dim * self.bits() / 8
    }

    /// The type of the values, if tensors can have it.
    pub const fn dtype(self) -> Option<DType> {
        match self {
            Self::F32 => Some(DType::F32),
            Self::F16 => Some(DType::F16),
            Self::BF16 => Some(DType::BF16),
            _ => None,
        }
    }
}
