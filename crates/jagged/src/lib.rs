//! Operators on jagged tensors, for fbgemm-rs.

#[cfg(feature = "gpu")]
#[doc(hidden)]
pub mod kernels;
