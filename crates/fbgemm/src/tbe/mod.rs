//! Table-batched embeddings (TBE): many embedding tables looked up in one call and trained in another.
//!
//! [`EmbeddingBags`] owns its tables and optimizer state. To keep them in your own memory, call the functions in
//! [`ops`], which it is built on.

mod builder;
pub(crate) mod checkpoint;
#[cfg(all(feature = "cache", feature = "gpu"))]
mod host;
mod module;

pub use crate::file::Attachments;
pub use builder::EmbeddingBagsBuilder;
pub use fbgemm_tbe_common::{Batch, BoundsCheck, Plan, PlanBuilder, Pooling, Saved, Table};
pub use fbgemm_tbe_training_backward::{
    Algorithm, Counter, CowClip, Ensemble, GlobalDecay, MovingAverage, Optimizer, RateMode, Rmsprop, Slot,
    WeightDecayMode,
};
pub use module::EmbeddingBags;

/// The operators, as functions of views.
pub mod ops {
    pub use fbgemm_tbe_common::{Rows, RowsMut, bounds_check_indices};
    pub use fbgemm_tbe_training_backward::{
        SparseGradient, State, WeightsOptions, advance, backward, backward_accumulated, decayed_weights,
        dense_gradient, sample_weights_gradient, sparse_gradient,
    };
    pub use fbgemm_tbe_training_forward::{Options, forward, lookup};
}
