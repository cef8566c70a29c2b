//! How FBGEMM's operators number types and locations.

use crate::RowType;

/// Python's `SparseType`s, in the order of their numbers.
pub const SPARSE_TYPES: [RowType; SPARSE_TYPE_COUNT] =
    [RowType::F32, RowType::F16, RowType::Int8, RowType::Int4, RowType::Int2, RowType::BF16, RowType::FP8];
pub(crate) const SPARSE_TYPE_COUNT: usize = 7;

/// The numbers of Python's `EmbeddingLocation`.
pub(crate) const MANAGED: i64 = 1;
pub(crate) const MANAGED_CACHING: i64 = 2;
