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
//! | pad, and undo that | [`to_padded`], [`from_padded`], [`pack_segments`] |
//! | add or multiply with a padded tensor | [`add_padded`] and its neighbours |
//! | softmax and batched GEMMs over segments | [`softmax()`], [`product`], [`transposed_product`] |
//! | choose segments, or parts of them | [`select()`], [`slice()`], [`select_masked`] |
//! | join two tensors segment by segment, and undo that | [`concat()`], [`split`] |
//! | a square matrix for each segment, such as attention's scores | [`squares`] |
//! | look each id up once | [`unique_indices`] |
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

mod bmm;
mod concat;
mod lists;
mod offsets;
mod padding;
mod positions;
mod select;
mod softmax;
pub mod squares;
mod unique;

pub use bmm::{product, transposed_product, vector_product, vector_product_backward};
pub use concat::{Concatenated, Split, concat, split};
pub use padding::{
    Padding, add_padded, add_to_padded, from_padded, multiply_padded, pack_keyed_segments, pack_segments,
    presence_mask, to_padded, unpack_segments,
};
pub use positions::{positions, source_mask};
pub use select::{
    KeyedSelection, Selected, select, select_backward, select_keyed, select_keyed_backward, select_masked, slice,
    slice_backward,
};
pub use softmax::{softmax, softmax_backward};
pub use unique::{Unique, sum_and_count, unique_indices};

/// Contexts, views, tensors and errors, for those who depend on this crate alone.
pub use fbgemm_core;

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::select::select_by_ends;
    pub use crate::unique::table_bounds;
}
