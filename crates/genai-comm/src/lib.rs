//! Collectives between GPUs. **Nothing here has run across several GPUs**: the tests put their ranks on one.
//!
//! | Between | Type | Has |
//! |---|---|---|
//! | up to 8 GPUs of a host that reach each other's memory | `PeerGroup` | all-reduce and reduce-scatter, summed in rank order, with a time limit |
//! | any NVIDIA GPUs, through NCCL | `Communicator` | those, all-gather, all-to-all, broadcast, send and receive |
//!
//! Both need the `cuda` feature. Every rank of a group makes the same calls in the same order. A call queues its
//! work on the context's stream and returns.
#![cfg(feature = "gpu")]

mod kernels;
mod nccl;
mod peers;
mod sum;

pub use nccl::{Communicator, UniqueId};
pub use peers::{BufferHandle, PeerBuffer, PeerGroup};
pub use sum::AllReduce;

/// Contexts, views, tensors and errors, for those who depend on this crate alone.
pub use fbgemm_core;

/// For the other fbgemm-rs crates only: any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::kernels::CATALOG;
}
