//! What all table-batched embedding (TBE) operators share: the [`Plan`] of a set of tables, a [`Batch`] of lookups
//! into them, the rules for bad indices and offsets, and what a forward call [saves](Saved) for its backward call.

#[allow(missing_docs)]
mod batch;
mod bounds;
mod plan;
#[allow(missing_docs)]
mod pool;
#[allow(missing_docs)]
mod rows;
#[allow(missing_docs)]
mod saved;
#[allow(missing_docs)]
mod table_types;
#[allow(missing_docs)]
mod workload;

pub use batch::Batch;
pub use bounds::{BoundsCheck, bounds_check_indices};
pub use plan::{Plan, PlanBuilder, Pooling, Table};
pub use rows::{Rows, RowsMut};
pub use saved::Saved;

/// Contexts, views, tensors and errors, for those who depend on this crate alone.
pub use fbgemm_core;

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal {
    #[cfg(feature = "gpu")]
    pub use crate::bounds::gpu::BoundsReport;
    pub use crate::bounds::{BoundsErrors, warning_counter};
    pub use crate::plan::{Feature, TableLayout};
    pub use crate::rows::{Placement, Plane, Resolver, TableRows};

    pub mod batch {
        pub use crate::batch::*;
    }

    pub mod pool {
        pub use crate::pool::*;
    }

    pub mod saved {
        pub use crate::saved::*;
    }

    pub mod table_types {
        pub use crate::table_types::*;
    }

    pub mod workload {
        pub use crate::workload::*;
    }
}
