//! The operators under the training modules: the step of `fbgemm_tbe_training`, on torch's tensors.
//!
//! `source` is the handle of a cache or a store. Without one, the weights are the first of the operator's tensors.

pub mod description;
mod forward;
pub mod sources;
mod tensors;
mod update;
