//! Measuring and correcting a model's predictions: the area under the ROC curve, and calibration by histogram.
//!
//! ```
//! use fbgemm_core::Context;
//!
//! // From the highest prediction down, the samples are 2, 0, 3, 1.
//! let context = Context::cpu();
//! let area = fbgemm_metrics::auc(&context, &[2i64, 0, 3, 1], &[0.0f32, 0.0, 1.0, 1.0], &[1.0f32; 4])?;
//! assert_eq!(context.to_vec::<f32>(&area)?, [0.75]);
//! # Ok::<(), fbgemm_core::Error>(())
//! ```
//!
//! Inputs may have any strides. Errors name operators and arguments as `torch.ops.fbgemm` does.

mod auc;
mod calibration;
mod reals;

pub use auc::auc;
pub use calibration::{Bins, Calibrated, Calibration, calibrate};

/// Contexts, views, tensors and errors, for those who depend on this crate alone.
pub use fbgemm_core;
