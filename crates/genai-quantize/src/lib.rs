//! GEMMs in FP8, INT8, INT4, FP4 and 16-bit floats, and the quantizers that make their operands, on CPU and GPU.
//!
//! A [`Quantizer`] gives codes and scales, a [`Matrix`] says what they stand for, and a [`Product`] multiplies two of
//! those, whole or in [`Groups`]. A [`Convolution`] runs on the same GEMMs.
//!
//! ```
//! use fbgemm_core::{Context, DType, View};
//! use fbgemm_genai_quantize::{Granularity, Product, Quantizer};
//!
//! let context = Context::cpu();
//! let fp8 = Quantizer::fp8(DType::F8E4M3, Granularity::Row);
//! let x = fp8.run(&context, View::from(&[448.0f32, 2.0]).reshape(&[1, 2])?)?;
//! let w = fp8.run(&context, View::from(&[7.0f32, 1.0, 0.0, -7.0]).reshape(&[2, 2])?)?;
//! let y = Product::new(x.matrix(), w.matrix()).run_as(&context, DType::F32)?;
//! assert_eq!(context.to_vec::<f32>(&y)?, [3138.0, -14.0]);
//! # Ok::<(), fbgemm_core::Error>(())
//! ```

mod convolve;
mod formats;
mod gemm;
mod quantize;
mod rescale;
mod shuffle;
#[allow(missing_docs)]
mod stack;

pub use convolve::Convolution;
pub use gemm::{Groups, Matrix, Product};
pub use quantize::{Granularity, Quantized, Quantizer};
pub use rescale::dequantize;
pub use shuffle::{Shuffled, pack_int4, shuffle_int4};

/// Contexts, views, tensors and errors, for those who depend on this crate alone.
pub use fbgemm_core;

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::formats::{e4m3_encoder, e4m3_values};
    pub use crate::quantize::{Source, Step};
    pub use crate::rescale::rescale;
    pub use crate::stack::{RowPlaces, global_scales, locate_rows, swizzle_scales};
}
