//! Quantizers and dequantizers for the row-wise, FP8 and MX formats of FBGEMM, on CPU and GPU.
//!
//! A [`Format`] cuts the last axis of a tensor into groups, and stores each as codes with their parameters.
//!
//! ```
//! use fbgemm_core::{Context, DType, View};
//! use fbgemm_quantize::{Format, dequantize, quantize};
//!
//! let context = Context::cpu();
//! let format = Format::nbit(4)?;
//! let rows = View::from(&[0.0f32, 1.0, 7.0, 15.0, 5.0, 5.0, 5.0, 5.0]).reshape(&[2, 4])?;
//! let bytes = quantize(&context, rows, &format)?;
//! assert_eq!(bytes.shape(), [2, 2 + 4]);
//! let values = dequantize(&context, &bytes, &format, DType::F32)?;
//! assert_eq!(context.to_vec::<f32>(&values)?, [0.0, 1.0, 7.0, 15.0, 5.0, 5.0, 5.0, 5.0]);
//! # Ok::<(), fbgemm_core::Error>(())
//! ```

mod codec;
mod decode;
mod encode;
mod format;
#[cfg(feature = "gpu")]
mod gpu;
mod layout;
mod minifloat;

pub use decode::{dequantize, dequantize_mixed, dequantize_to_width};
pub use encode::{quantize, quantize_into, quantize_mixed, quantize_with_ranges};
pub use format::{ExponentRounding, Format, Fp8};
pub use minifloat::Minifloat;

/// Contexts, views, tensors and errors, for those who depend on this crate alone.
pub use fbgemm_core;
