//! Embedding tables that are larger than the GPU, or than RAM. A table gives the same results wherever it lives.
//!
//! [`StoredBags`] keeps tables on an SSD behind a bounded cache in RAM, and can let them grow by any 64-bit id. Tables in
//! host memory behind a cache on the GPU are an option of `EmbeddingBags` in the crate `fbgemm`.

mod bags;
#[doc(hidden)]
pub mod distinct;
#[cfg(feature = "gpu")]
#[doc(hidden)]
pub mod kernels;
#[cfg(feature = "gpu")]
#[doc(hidden)]
pub mod lines;
#[doc(hidden)]
pub mod lxu;
#[doc(hidden)]
pub mod store;

pub use bags::{Pending, StoredBags, StoredBagsBuilder};
#[cfg(feature = "gpu")]
pub use lines::{GpuCache, GpuCacheStatistics, Policy};
pub use store::{EvictBy, Expiry, Statistics, Usage};
