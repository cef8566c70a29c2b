//! The steps around the expert GEMMs of a mixture of experts (MoE), on CPU and GPU: routing, gather and scatter-add.
//!
//! | Step | Call |
//! |---|---|
//! | choose each token's experts | [`Router`] |
//! | bring an expert's tokens together | [`gather`], [`Tokens::gathered`] |
//! | reorder tokens that several ranks have sent | [`Regrouping`] |
//! | the activation between an expert's layers | [`Tokens::gated`] |
//! | add the experts' results to their tokens | [`ScatterAdd`] |
//!
//! ```
//! use fbgemm_core::{Context, View};
//! use fbgemm_genai_moe::{Router, ScatterAdd, gather};
//!
//! let context = Context::cpu();
//! let scores = View::from(&[0.1f32, 0.9, 0.8, 0.2, 0.3, 0.7]).reshape(&[3, 2])?;
//! let routes = Router::new(scores).run(&context)?;
//! assert_eq!(context.to_vec::<i32>(&routes.tokens)?, [1, 0, 2]);
//!
//! let by_expert = gather(&context, &[10.0f32, 20.0, 30.0], &routes.tokens)?;
//! let mut sums = vec![1.0f32; 3];
//! ScatterAdd::new(&by_expert, &routes.tokens).run(&context, &mut sums)?;
//! assert_eq!(sums, [11.0, 21.0, 31.0]);
//! # Ok::<(), fbgemm_core::Error>(())
//! ```

#[cfg(feature = "gpu")]
mod bulk;
mod experts;
mod gather;
mod indexed;
mod regroup;
mod route;
mod scatter;
mod tokens;

pub use gather::gather;
pub use regroup::{ByExpert, Regrouping};
pub use route::{Router, Routes};
pub use scatter::ScatterAdd;
pub use tokens::Tokens;

/// Contexts, views, tensors and errors, for those who depend on this crate alone.
pub use fbgemm_core;

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::gather::gather_as;
}
