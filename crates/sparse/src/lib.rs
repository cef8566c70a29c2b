//! Operators on sparse features: [`Bags`] of ids that lie back to back, with their lengths or offsets.
//!
//! | Job | Functions |
//! |---|---|
//! | lengths to offsets, and other prefix sums | [`complete_cumsum`], [`exclusive_cumsum`], [`inclusive_cumsum`] |
//! | sum or number the rows of segments | [`segment_sum`], [`offsets_range`], [`lengths_range`] |
//! | reorder bags or features | [`permute`], [`invert_permutation`], [`expand_permutation`] |
//! | shard ids by row | [`bucketize`], [`bucket_permutation`] |
//! | gather rows by index | [`select_rows`], [`select_packed_rows`] |
//! | merge requests for ranking | [`reorder_ad_lengths`], [`reorder_ad_values`] |
//! | pool embeddings of width one | [`unary_embeddings`] |
//! | a linear layer for each group of features | [`grouped_linear`] |
//! | generate ids | [`zipf`] |
//!
//! Lengths, offsets and indices are `i32` or `i64` in any mix, and inputs may have any strides. Bad data is an error at
//! once on the CPU. A GPU clamps it, and reports it at a later call or at
//! [`Context::check`](fbgemm_core::Context::check). Errors name operators and arguments as `torch.ops.fbgemm` does.

mod ads;
mod bucketize;
mod data;
#[cfg(feature = "gpu")]
mod launch;
mod linear;
mod numbers;
mod permute;
mod ranges;
mod sampling;
mod select;
mod sums;
mod transpose;
mod unary;
mod variable;

pub use ads::{Requests, reorder_ad_lengths, reorder_ad_values};
pub use bucketize::{Bucketing, Bucketized, bucket_permutation, bucketize};
pub use data::{Bags, OwnedBags};
pub use linear::grouped_linear;
pub use permute::{invert_permutation, permute, permute_backward};
pub use ranges::{expand_permutation, lengths_range, offsets_range};
pub use sampling::zipf;
pub use select::{
    PackedTable, RowOrder, select_packed_rows, select_packed_rows_backward, select_rows, select_rows_backward,
};
pub use sums::{complete_cumsum, exclusive_cumsum, inclusive_cumsum, segment_sum};
pub use unary::{UnaryLookups, unary_embeddings, unary_embeddings_backward};

/// Contexts, views, tensors and errors, for those who depend on this crate alone.
pub use fbgemm_core;

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::sampling::{Take, first_of_rows};
    pub use crate::transpose::{Origin, Transposed, transpose_lookups};
    pub use crate::variable::{VariableBatch, Widths, describe_bags};
}
