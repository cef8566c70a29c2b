//! How the rows of a training table hold their values. `table_types.cuh` is the GPU's side.
//!
//! ```text
//! F32, F16, BF16, F8E4M3   [ values                       ]
//! U8                       [ codes | f32 scale | f32 bias ]     value = code * scale + bias
//! ```

mod decode;
mod encode;

pub(crate) use decode::{E4m3, Int8};
pub use decode::{decode_row, load_values, read_row};
pub use encode::{encode_row, store_values, write_row};

use fbgemm_core::DType;

#[cfg(feature = "gpu")]
fbgemm_codegen::header!("table_types.cuh", constants(PARAMETER_BYTES));

pub const TABLE_TYPES: &[DType] = &[DType::F32, DType::F16, DType::BF16, DType::F8E4M3, DType::U8];

/// The scale and the bias of a row of U8.
const PARAMETER_BYTES: usize = 8;

/// The bytes that follow the values of a row.
#[inline(always)]
pub const fn parameter_bytes(dtype: DType) -> usize {
    if matches!(dtype, DType::U8) { PARAMETER_BYTES } else { 0 }
}

/// The elements of a row with this many values.
#[inline(always)]
pub const fn row_len(dtype: DType, dim: usize) -> usize {
    dim + parameter_bytes(dtype)
}
