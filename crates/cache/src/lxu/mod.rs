//! FBGEMM's cache operators, on tensors in its layout. They serve `torch.ops.fbgemm`, and all but two need a GPU.

#[cfg(feature = "gpu")]
mod lines;
#[cfg(feature = "gpu")]
mod lists;
mod reset;
mod unique;

#[cfg(feature = "gpu")]
pub use lines::{Quantized, Replacement, Tables, flush, lookup, populate};
#[cfg(feature = "gpu")]
pub use lists::{Features, fill_shared_memory, linearize, merge_locations, unlock};
pub use reset::{Reset, ResetCache, Split, reset_rows};
pub use unique::{Unique, Wanted, unique};

#[cfg(feature = "gpu")]
use crate::lines::params::THREADS;

#[cfg(feature = "gpu")]
#[derive(fbgemm_codegen::Kernel)]
#[kernel(file = "lxu.cu")]
#[entry(lxu_linearize(lists::Linearize), threads = THREADS)]
#[entry(lxu_lookup(lines::Lookup), threads = THREADS)]
#[entry(lxu_unlock(lists::Unlock), threads = THREADS)]
#[entry(lxu_merge(lists::Merge), threads = THREADS)]
#[entry(lxu_reset(reset::gpu::ResetRows), threads = THREADS)]
#[entry(fill_shared(lists::FillShared), threads = THREADS)]
struct LxuKernel;

/// The set that a key belongs to, as `Lines::set_of` in `lines.cuh` has it.
pub fn set_of(key: i64, sets: std::num::NonZeroU64) -> u64 {
    fbgemm_core::internal::random::murmur_finish(key as u64) % sets
}
