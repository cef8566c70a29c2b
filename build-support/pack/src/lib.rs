//! The GPU kernels of fbgemm-rs, compiled ahead of time. The `aot` feature of `fbgemm` links this crate, which
//! registers the images where the kernel loader looks first.
#![doc(hidden)]

include!(concat!(env!("OUT_DIR"), "/images.rs"));
