//! Operators that rearrange pooled embeddings and lookups' inputs, for fbgemm-rs.
//!
//! Pooled embeddings are matrices with a row per sample, in which each feature has a range of columns.
//!
//! | Need | Call |
//! |---|---|
//! | put one matrix's features in another order | [`permute_features`], [`select_features`] |
//! | regroup the features of several matrices | [`Regrouping`], [`regroup_by_table`] |
//! | join or add up the results of shards | [`concatenate`], [`sum`] |
//! | cut a gradient into a block for each rank | [`split_columns`] |
//! | join several batches into one for a lookup | [`combine_by_offsets`], [`combine_by_lengths`] |
//!
//! Inputs may have any strides, and lists of integers are `i32` or `i64`. Bad values in such a list are an error,
//! which on a GPU may come from a later call: see [`Context::with_strict`](fbgemm_core::Context::with_strict).
//!
//! ```
//! use fbgemm_core::{Context, View};
//! use fbgemm_layout::{Regrouping, regroup};
//!
//! let context = Context::cpu();
//! let first = View::from(&[1.0f32, 2.0, 3.0]);
//! let second = View::from(&[4.0f32]);
//! let features = [vec![("age", 1), ("town", 2)], vec![("item", 1)]];
//! let regrouping = Regrouping::new(&features, &[vec!["item", "age"], vec!["town"]])?;
//!
//! let groups = regroup(&context, &[first.reshape(&[1, 3])?, second.reshape(&[1, 1])?], &regrouping)?;
//! assert_eq!(context.to_vec::<f32>(&groups[0])?, [4.0, 1.0]);
//! assert_eq!(context.to_vec::<f32>(&groups[1])?, [2.0, 3.0]);
//! # Ok::<(), fbgemm_core::Error>(())
//! ```

mod columns;
mod combine;
mod merge;
mod permute;
mod recat;
mod regroup;

pub use combine::{Combined, combine_by_lengths, combine_by_offsets};
pub use merge::{concatenate, sum};
pub use permute::{Permutation, permute_features, permute_features_backward, select_features};
pub use recat::split_columns;
pub use regroup::{Regrouping, regroup, regroup_by_table, regroup_by_table_backward};

use fbgemm_core::{Context, Element, Result, Tensor, View};

/// Contexts, views, tensors and errors, for those who depend on this crate alone.
pub use fbgemm_core;

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::recat::split_columns_at;
}

/// A short table of 4-byte or 8-byte elements on the context's device. Unlike `Context::copy`, this does not wait for a GPU.
fn upload<T: Element>(context: &Context, table: &[T], shape: &[usize]) -> Result<Tensor> {
    #[cfg(feature = "gpu")]
    if context.device() != fbgemm_core::Device::Cpu {
        return fbgemm_gpu::Stream::run(context, |stream| stream.upload_as(table, T::DTYPE, shape));
    }
    context.copy(View::from(table).reshape(shape)?)
}
