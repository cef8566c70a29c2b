//! Operators that rearrange pooled embeddings and lookups' inputs, for fbgemm-rs.
//!
//! Pooled embeddings are matrices with a row per sample, in which each feature has a range of columns.
//!
//! | Need | Call |
//! |---|---|
//! | put one matrix's features in another order | [`permute_pooled_embs`], [`permute_duplicate_pooled_embs`] |
//! | regroup the features of several matrices | [`Regrouping`], [`permute_multi_embedding`] |
//! | join or add up the results of shards | [`merge_pooled_embeddings`], [`sum_reduce_to_one`] |
//! | cut a gradient into a block for each rank | [`recat_embedding_grad_output`] |
//! | join several batches into one for a lookup | [`tbe_input_combine`], [`tbe_input_combine_with_length`] |
//!
//! Inputs may have any strides, and lists of integers are `i32` or `i64`. Bad values in such a list are an error,
//! which on a GPU may come from a later call: see [`Context::with_strict`](fbgemm_core::Context::with_strict).
//!
//! ```
//! use fbgemm_core::{Context, View};
//! use fbgemm_layout::{Regrouping, regroup_keyed_tensor};
//!
//! let context = Context::cpu();
//! let (first, second) = (View::from(&[1.0f32, 2.0, 3.0]), View::from(&[4.0f32]));
//! let features = [vec![("age", 1), ("town", 2)], vec![("item", 1)]];
//! let regrouping = Regrouping::new(&features, &[vec!["item", "age"], vec!["town"]])?;
//!
//! let groups = regroup_keyed_tensor(&context, &[first.reshape(&[1, 3])?, second.reshape(&[1, 1])?], &regrouping)?;
//! assert_eq!(context.to_vec::<f32>(&groups[0])?, [4.0, 1.0]);
//! assert_eq!(context.to_vec::<f32>(&groups[1])?, [2.0, 3.0]);
//! # Ok::<(), fbgemm_core::Error>(())
//! ```

mod columns;
mod combine;
#[cfg(feature = "gpu")]
mod kernels;
mod merge;
mod permute;
mod recat;
mod regroup;

pub use combine::{Combined, tbe_input_combine, tbe_input_combine_with_length};
pub use merge::{merge_pooled_embeddings, sum_reduce_to_one};
pub use permute::{Permutation, permute_duplicate_pooled_embs, permute_pooled_embs, permute_pooled_embs_backward};
pub use recat::{recat_embedding_grad_output, recat_embedding_grad_output_batch};
pub use regroup::{Regrouping, permute_multi_embedding, permute_multi_embedding_backward, regroup_keyed_tensor};

use fbgemm_core::{Context, Element, Result, Tensor, View};

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal {
    #[cfg(feature = "gpu")]
    pub use crate::kernels::CATALOG;
}

/// A short table of whole words on the context's device. Unlike `Context::copy`, this does not wait for a GPU.
fn upload<T: Element>(context: &Context, table: &[T], shape: &[usize]) -> Result<Tensor> {
    #[cfg(feature = "gpu")]
    if context.device() != fbgemm_core::Device::Cpu {
        return fbgemm_gpu::Queue::run(context, |queue| queue.upload_as(table, T::DTYPE, shape));
    }
    context.copy(View::from(table).reshape(shape)?)
}
