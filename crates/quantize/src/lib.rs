//! Row-wise, FP8 and MX quantization, for fbgemm-rs.

#[cfg(feature = "gpu")]
#[doc(hidden)]
pub mod kernels;
