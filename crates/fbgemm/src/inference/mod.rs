//! Serving from quantized embedding tables.
//!
//! [`EmbeddingBags`] owns its tables, and takes lookups and row updates from many threads at once. To keep tables in
//! your own memory, or to prune them, call the functions in [`ops`], which it is built on.
//!
//! ```
//! use fbgemm::inference::{Batch, EmbeddingBags, Plan, RowType};
//! use fbgemm::{Context, View};
//!
//! let context = Context::cpu();
//! let bags = EmbeddingBags::zeros(&context, Plan::builder().table(100, 4, RowType::Int8).build()?)?;
//! bags.update(0, &[7], View::from(&[0.0f32, 1.0, 2.0, 255.0]).reshape(&[1, 4])?)?;
//! let output = bags.lookup(&Batch::new(&[7i32, 7, 8], &[0i32, 3]))?;
//! assert_eq!(context.to_vec::<f32>(&output)?, [0.0, 2.0, 4.0, 510.0]);
//! # Ok::<(), fbgemm::Error>(())
//! ```

mod catalog;
mod checkpoint;
mod convert;
mod foreign;
#[cfg(feature = "cache")]
mod growing;
mod module;
mod saving;
pub(crate) mod writer;

pub use crate::file::Attachments;
pub use checkpoint::Checkpoint;
pub use convert::{Conversion, TableReport};
pub use fbgemm_tbe_inference::{Batch, BoundsCheck, Plan, PlanBuilder, Pooling, RowType, Table};
#[cfg(feature = "cache")]
pub use growing::GrowingBags;
pub use module::EmbeddingBags;

/// The operators, as functions of views.
pub mod ops {
    pub use fbgemm_tbe_inference::{
        Options, Remapping, Rows, dequantize_rows, hash_map_insert, lookup, quantize_rows, remap, remap_rows,
        update_rows,
    };
}
