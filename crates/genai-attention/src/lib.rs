//! The key-value cache of a language model, and attention over it, on CPU and GPU.

mod cache;
#[cfg(feature = "gpu")]
mod kernels;
mod layout;

pub use cache::{CacheFormat, KvCache, KvCacheMut};

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal {
    #[cfg(feature = "gpu")]
    pub use crate::kernels::CATALOG;
}
