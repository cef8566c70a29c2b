//! Operators on jagged tensors, for fbgemm-rs.
//!
//! A jagged tensor is a list of segments of different lengths. Its `values` hold all segments' rows back to back along
//! the first axis, and either `lengths` or `offsets` say where the segments are.
//!
//! ```text
//! values   a b c d      lengths  3 0 1      offsets  0 3 3 4
//! ```
//!
//! | Need | Call |
//! |---|---|
//! | pad, and undo that | [`jagged_to_padded_dense`], [`dense_to_jagged`], [`pack_segments`] |
//! | add or multiply with a padded tensor | [`jagged_dense_elementwise_add_jagged_output`] and its neighbours |
//! | attention over segments | [`jagged_softmax`], [`jagged_dense_bmm`], [`jagged_jagged_bmm`] |
//! | choose segments, or parts of them | [`jagged_index_select`], [`jagged_slice`], [`masked_select_jagged_1d`] |
//! | look each id up once | [`jagged_unique_indices`] |
//!
//! Inputs may have any strides. Results are the same on every run on a device, whatever the number of threads.
//!
//! # Offsets
//!
//! Offsets and lengths are vectors of `i32` or `i64`. Offsets have one element more than there are segments, never
//! fall, and are from 0 to the number of rows. Lengths are not negative, and add up to at most the number of rows. Rows
//! outside all segments are allowed and ignored.
//!
//! Where a function takes a list of offsets, they are nested: the rows of each level are the segments of the next, and
//! those of the last are the values'.
//!
//! Bad values are an error. On a GPU it may come from a later call: see
//! [`Context::with_strict`](fbgemm_core::Context::with_strict).

#[cfg(feature = "gpu")]
mod kernels;
mod lists;
mod offsets;
mod padding;
mod positions;
mod products;
mod select;
mod softmax;
mod unique;

pub use padding::{
    Padding, dense_to_jagged, jagged_dense_elementwise_add, jagged_dense_elementwise_add_jagged_output,
    jagged_dense_elementwise_mul, jagged_to_padded_dense, pack_segments, presence_mask, stacked_jagged_to_dense,
    unpack_segments,
};
pub use positions::{get_source_mask, repeat_arange};
pub use products::{
    batched_dense_vec_jagged_2d_mul, batched_dense_vec_jagged_2d_mul_backward, jagged_dense_bmm, jagged_jagged_bmm,
};
pub use select::{
    KeyedSelection, Selected, jagged_index_select, jagged_index_select_2d, jagged_index_select_backward, jagged_slice,
    jagged_slice_backward, keyed_jagged_index_select_dim1, keyed_jagged_index_select_dim1_backward,
    masked_select_jagged_1d,
};
pub use softmax::{jagged_softmax, jagged_softmax_backward};
pub use unique::{Unique, jagged_acc_weights_and_counts, jagged_hash_size_cumsum, jagged_unique_indices};

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal {
    #[cfg(feature = "gpu")]
    pub use crate::kernels::CATALOG;
}
