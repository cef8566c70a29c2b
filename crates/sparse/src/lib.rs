//! Operators on sparse features, for fbgemm-rs.

#[cfg(feature = "gpu")]
#[doc(hidden)]
pub mod kernels;
