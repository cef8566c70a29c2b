//! The backward pass of table-batched embedding training, with the optimizer fused in.
//!
//! Every row that a batch touches gets one update, from the sum of all its gradients; other rows and their state
//! stay as they are, as does a row whose sum is not finite. Results are the same on every run on a device, whatever the
//! number of threads.
//!
//! ```
//! use fbgemm_core::{Context, View};
//! use fbgemm_tbe_common::{Batch, Plan};
//! use fbgemm_tbe_training_backward::{Algorithm, Optimizer, State, backward};
//! use fbgemm_tbe_training_forward::{Options, forward};
//!
//! let (context, plan) = (Context::cpu(), Plan::builder().table(3, 1).build()?);
//! let mut table = vec![1.0f32, 2.0, 3.0];
//! let (_, saved) = forward(&context, &plan, &table, &Batch::new(&[2i64, 2], &[0i64, 2]), Options::new())?;
//!
//! let (sgd, state) = (Optimizer::new(Algorithm::Sgd), State::new(&mut table, &[0.25f32]));
//! backward(&context, &plan, &sgd, state, &saved, View::from(&[1.0f32]).reshape(&[1, 1])?)?;
//! assert_eq!(table, [1.0, 2.0, 2.5]);
//! # Ok::<(), fbgemm_core::Error>(())
//! ```

mod clip;
mod gradient;
mod optimizer;
mod optimizers;
#[allow(missing_docs)]
mod progress;
mod sample_weights;
mod schedule;
mod sparse;
mod state;
mod update;

pub use optimizer::{
    Algorithm, Counter, CowClip, Ensemble, GlobalDecay, MovingAverage, Optimizer, RateMode, Rmsprop, WeightDecayMode,
};
pub use sample_weights::{WeightsOptions, sample_weights_gradient};
pub use schedule::{advance, decayed_weights};
pub use sparse::{SparseGradient, sparse_gradient};
pub use state::{Slot, State};
pub use update::{backward, backward_accumulated, dense_gradient};

/// Contexts, views, tensors and errors, for those who depend on this crate alone.
pub use fbgemm_core;

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::progress::{Hyper, Progress};
    pub use crate::schedule::{Upcoming, average_if_due, decayed_weights_before, is_average_due, search_counts_if_due};
    pub use crate::state::{Extent, Slots};
    pub use crate::update::compile_update_beside;
}
