//! What all table-batched embedding (TBE) operators share: the [`Plan`] of a set of tables, a [`Batch`] of lookups
//! into them, the rules for bad indices and offsets, and what a forward call [saves](Saved) for its backward call.

#[doc(hidden)]
pub mod batch;
mod bounds;
#[cfg(feature = "gpu")]
#[doc(hidden)]
pub mod kernels;
mod plan;
#[doc(hidden)]
pub mod pool;
mod rows;
#[doc(hidden)]
pub mod saved;
#[doc(hidden)]
pub mod workload;

pub use batch::Batch;
#[cfg(feature = "gpu")]
#[doc(hidden)]
pub use bounds::gpu::Audit;
pub use bounds::{BoundsCheck, bounds_check_indices};
#[doc(hidden)]
pub use bounds::{Repairs, describe_fault, repair_counter};
#[doc(hidden)]
pub use plan::{Feature, TableLayout};
pub use plan::{Plan, PlanBuilder, Pooling, Table};
#[doc(hidden)]
pub use rows::Resolver;
pub use rows::{Rows, RowsMut};
pub use saved::Saved;
