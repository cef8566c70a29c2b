//! Lookups in quantized embedding tables, for fbgemm-rs.

#[cfg(feature = "gpu")]
#[doc(hidden)]
pub mod kernels;
