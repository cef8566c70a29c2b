//! Scans, segmented copies and their checks, which the jagged, sparse and layout operators of fbgemm-rs share.

#[cfg(feature = "gpu")]
#[doc(hidden)]
pub mod kernels;
