//! Collectives between GPUs. **They are untested across several GPUs**: the tests put their ranks on one.
//!
//! | Between | Type | Has |
//! |---|---|---|
//! | up to 8 GPUs of a host with peer access to each other | `PeerGroup` | all-reduce and reduce-scatter, summed in rank order, with a timeout |
//! | any NVIDIA GPUs, through NCCL | `Communicator` | those, all-gather, all-to-all, broadcast, send and receive |
//!
//! Both need the `cuda` feature. Every rank of a group makes the same calls in the same order. A call queues its
//! work on the context's stream and returns.
#![cfg(feature = "gpu")]

mod arguments;
mod nccl;
mod peers;

pub use arguments::AllReduce;
pub use nccl::{Communicator, UniqueId};
pub use peers::{BufferHandle, PeerBuffer, PeerGroup};

/// Contexts, views, tensors and errors, for those who depend on this crate alone.
pub use fbgemm_core;
