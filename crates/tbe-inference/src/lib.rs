//! Lookups in quantized embedding tables: many tables of any row types, in one call.
//!
//! ```
//! use fbgemm_core::{Context, DType, View};
//! use fbgemm_tbe_inference::{Batch, Options, Plan, RowType, lookup, quantize_rows};
//!
//! let context = Context::cpu();
//! let plan = Plan::builder().table(2, 4, RowType::Int4).build()?;
//! let values = [0.0f32, 1.0, 7.0, 15.0, /* second row */ 2.0, 2.0, 2.0, 2.0];
//! let rows = quantize_rows(&context, &plan, 0, View::from(&values).reshape(&[2, 4])?)?;
//! let output = lookup(&context, &plan, &rows, &Batch::new(&[0i32, 1], &[0i32, 2]), Options::new())?;
//! assert_eq!((output.dtype(), context.to_vec::<f32>(&output)?), (DType::F32, vec![2.0, 3.0, 9.0, 17.0]));
//! # Ok::<(), fbgemm_core::Error>(())
//! ```

mod convert;
mod lookup;
mod numbers;
mod plan;
mod remap;
mod row_type;
mod update;

pub use convert::{dequantize_rows, quantize_rows};
pub use fbgemm_tbe_common::{Batch, BoundsCheck, Pooling, Rows};
pub use lookup::{Options, lookup};
pub use plan::{Plan, PlanBuilder, Table};
pub use remap::{Remapping, hash_map_insert, remap, remap_rows};
pub use row_type::RowType;
pub use update::update_rows;

/// Contexts, views, tensors and errors, for those who depend on this crate alone.
pub use fbgemm_core;

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::lookup::described::{DescribedTables, Output, lookup_described};
    pub use crate::lookup::stored_rows;
    pub use crate::numbers::SPARSE_TYPES;
    pub use crate::update::{Described, replace_rows, update_described};
}
