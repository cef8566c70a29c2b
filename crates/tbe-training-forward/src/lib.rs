//! The forward pass of table-batched embedding training: many tables, one call.
//!
//! ```
//! use fbgemm_core::Context;
//! use fbgemm_tbe_common::{Batch, Plan};
//! use fbgemm_tbe_training_forward::{Options, lookup};
//!
//! let context = Context::cpu();
//! let plan = Plan::builder().table(3, 2).table(2, 1).build()?;
//! let tables = [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0, /* second table */ 10.0, 20.0];
//! // One sample: rows 0 and 2 of the first table, and row 1 of the second.
//! let batch = Batch::new(&[0i64, 2, 1], &[0i64, 2, 3]);
//! let output = lookup(&context, &plan, &tables, &batch, Options::new())?;
//! assert_eq!(context.to_vec::<f32>(&output)?, [6.0, 8.0, 20.0]);
//! # Ok::<(), fbgemm_core::Error>(())
//! ```

mod lookup;

pub use lookup::{Options, forward, lookup};

/// Contexts, views, tensors and errors, for those who depend on this crate alone.
pub use fbgemm_core;
