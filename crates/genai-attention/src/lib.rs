//! The key-value cache of a language model, and attention over it, on CPU and GPU.
//!
//! | Step | Call |
//! |---|---|
//! | describe a cache, and where new tokens belong in it | [`KvCache`], [`Places`] |
//! | rotate new tokens, and store their keys and values | [`Append`] |
//! | attend to the cache | [`Attention`] |
//! | read the cache as BF16 | [`dequantize()`] |
//! | find the scales of a cache with one for each head | [`QuantizePerHead`] |

mod append;
mod attend;
mod cache;
mod dequantize;
#[cfg(feature = "gpu")]
mod device;
mod layout;
mod per_head;
mod places;
mod reader;
mod writer;

pub use append::{Append, Appended, Rotation};
pub use attend::Attention;
pub use cache::{CacheFormat, KvCache, KvCacheMut};
pub use dequantize::{Dequantized, dequantize};
pub use fbgemm_core;
pub use per_head::QuantizePerHead;
pub use places::Places;

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::attend::Splits;
    pub use crate::dequantize::dequantize_as;
}
