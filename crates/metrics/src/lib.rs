//! AUC and calibration operators, for fbgemm-rs.

#[cfg(feature = "gpu")]
#[doc(hidden)]
pub mod kernels;
