//! Fitting many ids into few embedding rows: zero-collision hashing, and pruning during and after training.
//!
//! Every operator gives the same results on every device and on every run.
//!
//! ```
//! use fbgemm_core::Context;
//! use fbgemm_pruning::{Probing, Slots, find_slots, take_slots};
//!
//! let context = Context::cpu();
//! let mut identities = vec![-1i64; 8];
//! let taken = take_slots(&context, Slots::new(&mut identities), &[70i64, 1 << 50, 70], Probing::new(8))?;
//! let slots = context.to_vec::<i64>(&taken.slots)?;
//! assert!(slots[0] == slots[2] && slots[0] != slots[1]);
//!
//! let found = find_slots(&context, &identities, &[1i64 << 50, 5], Probing::new(8).without_fallback())?;
//! assert_eq!(context.to_vec::<i64>(&found)?, [slots[1], -1]);
//! # Ok::<(), fbgemm_core::Error>(())
//! ```

mod hashing;
mod in_training;
mod rowwise;

pub use hashing::{Eviction, Probing, Slots, Taken, find_slots, murmur_hash3, take_slots};
pub use in_training::{Feature, Reassigned, count_uses, init_addresses, reassign_rows, remap_indices};
pub use rowwise::{Keep, Pruned, prune_rows};

/// Contexts, views, tensors and errors, for those who depend on this crate alone.
pub use fbgemm_core;

/// The block size of all kernels here.
#[cfg(feature = "gpu")]
const THREADS: u32 = 256;

/// For a thread per item.
#[cfg(feature = "gpu")]
fn blocks_for(items: usize) -> usize {
    fbgemm_gpu::grid_stride_blocks(items, THREADS as usize)
}
