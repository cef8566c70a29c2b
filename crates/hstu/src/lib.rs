//! Attention over ragged sequences for generative recommenders, with its gradients, on CPU and GPU.
//!
//! | Need | Call |
//! |---|---|
//! | HSTU or softmax attention | [`Attention`] |
//! | which keys a query sees | [`Mask`] |
//! | a history that is in a paged cache | [`Pages`] |
//! | the norm, gate, concatenation and dropout of a layer | [`GatedNorm`] |
//! | softmax attention of one query over each history | [`Pool`] |

mod attention;
mod layer;
mod pool;
mod rows;

#[cfg(feature = "gpu")]
fbgemm_codegen::header!("softmax.cuh");

pub use attention::{Attended, Attention, Gradients, Mask, Pages};
pub use fbgemm_core;
pub use layer::{GatedNorm, GatedNormGradients};
pub use pool::{Pool, PoolGradients};

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::attention::{Names, SoftmaxResults};
}
