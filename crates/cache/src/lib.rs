//! Embedding tables that are larger than the GPU, or than RAM. A table gives the same results wherever it lives.
//!
//! [`StoredBags`] keeps tables on an SSD behind a bounded cache in RAM, and can let them grow by any 64-bit id. Tables
//! in host memory behind a cache on the GPU are an option of `EmbeddingBags` in the crate `fbgemm`.

mod bags;
#[allow(missing_docs)]
mod distinct;
mod hash;
mod inspect;
#[cfg(feature = "gpu")]
#[allow(missing_docs)]
mod lines;
#[allow(missing_docs)]
mod lxu;
#[allow(missing_docs)]
mod store;

pub use bags::{Changes, Pending, StoredBags, StoredBagsBuilder, TableChanges};
pub use inspect::{StoreReport, TableReport, inspect_store};
#[cfg(feature = "gpu")]
pub use lines::{GpuCache, GpuCacheStatistics, Policy};
pub use store::{EvictBy, Expiry, Mark, Statistics, Usage};

/// Contexts, views, tensors and errors, for those who depend on this crate alone.
pub use fbgemm_core;

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal {
    pub mod distinct {
        pub use crate::distinct::*;
    }

    #[cfg(feature = "gpu")]
    pub mod lines {
        pub use crate::lines::*;
    }

    pub mod lxu {
        pub use crate::lxu::*;
    }

    pub mod store {
        pub use crate::store::*;
    }
}
