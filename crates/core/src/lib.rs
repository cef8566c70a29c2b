//! What every fbgemm-rs operator is written against: element types, tensors, views, errors and the [`Context`].
//!
//! Operators borrow their inputs as [`View`]s, return [`Tensor`]s, and take memory, threads and their GPU stream
//! from a [`Context`].
//!
//! ```
//! use fbgemm_core::{Context, View};
//!
//! let context = Context::cpu();
//! let matrix = View::from(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0]).reshape(&[2, 3])?;
//! let last_column = context.copy(matrix.narrow(1, 2, 1)?)?;
//! assert_eq!(context.to_vec::<f32>(last_column.view())?, [3.0, 6.0]);
//! # Ok::<(), fbgemm_core::Error>(())
//! ```

mod context;
mod device;
mod dtype;
mod error;
mod host;
mod limits;
mod shape;
mod tensor;
mod threads;
mod transfer;
mod view;

pub use context::Context;
pub use device::{Device, SimdLevel};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use tensor::Tensor;
pub use view::{View, ViewMut};

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal;
