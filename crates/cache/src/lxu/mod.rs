//! FBGEMM's cache operators, on tensors in its layout. They serve `torch.ops.fbgemm`, and all but two need a GPU.

#[cfg(feature = "gpu")]
mod lines;
#[cfg(feature = "gpu")]
mod lists;
mod reset;
mod unique;

#[cfg(feature = "gpu")]
pub use lines::{Replacement, Tables, flush, lookup, populate};
#[cfg(feature = "gpu")]
pub use lists::{Features, fill_shared_memory, linearize, merge_locations, unlock};
pub use reset::{Reset, Split, reset_rows};
pub use unique::{Unique, unique};

/// The set that a key belongs to, as `Lines::set_of` in `lines.cuh` has it.
pub fn set_of(key: i64, sets: std::num::NonZeroU64) -> u64 {
    fbgemm_core::internal::random::murmur_finish(key as u64) % sets
}
