//! The key-value cache of a language model, and attention over it, on CPU and GPU.

mod attend;
mod cache;
mod decode;
#[cfg(feature = "gpu")]
mod kernels;
mod layout;

pub use attend::Attention;
pub use cache::{CacheFormat, KvCache, KvCacheMut};
pub use fbgemm_core;

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::attend::Splits;
    #[cfg(feature = "gpu")]
    pub use crate::kernels::CATALOG;
}
