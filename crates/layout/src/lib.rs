//! Operators that reorder and join pooled embeddings and their inputs, for fbgemm-rs.

#[cfg(feature = "gpu")]
#[doc(hidden)]
pub mod kernels;
