//! The memory that ranks write to each other.

use super::launch::{MAX_RANKS, MIN_SLOTS_BYTES, ReduceKernel, SIGNAL_BYTES};
use super::{PeerGroup, check_device};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, Device, Error, Result};
use fbgemm_gpu::driver::Handle;
use fbgemm_gpu::{SharedMemory, Stream};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// A rank's part of the memory of a [`PeerGroup`], before it joins one.
pub struct PeerBuffer {
    memory: Arc<SharedMemory>,
    device: Device,
}

impl PeerBuffer {
    /// `bytes` of memory on the context's GPU, the same number on every rank, and at least 8 KiB. A tensor that does
    /// not fit takes several rounds: with `ranks` ranks, a round of a one-shot all-reduce takes `bytes / 2 / ranks`.
    ///
    /// # Errors
    /// If the context is not on an NVIDIA GPU, or that lacks the memory.
    pub fn new(context: &Context, bytes: usize) -> Result<Self> {
        validate::named("PeerBuffer::new", || {
            if bytes < MIN_SLOTS_BYTES {
                return Err(Error::invalid("bytes", format_args!("at least {MIN_SLOTS_BYTES}"), bytes));
            }
            let stream = Stream::open(context)?;
            let memory = stream.allocate_shared(bytes.saturating_add(SIGNAL_BYTES))?;
            // Before the handles go round, so that no rank waits in a kernel while another compiles it.
            stream.load(ReduceKernel.variant())?;
            Ok(Self { memory, device: context.device() })
        })
    }

    /// What the other ranks need to reach this buffer.
    pub fn handle(&self) -> BufferHandle {
        BufferHandle(self.memory.handle())
    }
}

#[doc(hidden)]
impl PeerBuffer {
    /// As `PeerGroup::join`, for a caller that drops the buffer if this succeeds.
    pub fn join(&self, context: &Context, rank: usize, handles: &[BufferHandle]) -> Result<PeerGroup> {
        check_handles(self, rank, handles)?;
        check_device(context, self.device)?;
        let stream = Stream::open(context)?;
        let bytes = self.memory.bytes();
        let mut buffers = Vec::with_capacity(handles.len());
        for (peer, handle) in handles.iter().enumerate() {
            let refused = |why| bad_handle(peer, format_args!("was refused by this GPU: {why}"));
            let memory = stream.open_shared(&handle.0).map_err(refused)?;
            if memory.bytes() < bytes {
                let missing = bytes - memory.bytes();
                return Err(bad_handle(peer, format_args!("names a buffer of {missing} bytes less than this rank's")));
            }
            buffers.push(memory);
        }
        let time_limit = Duration::from_secs(60);
        Ok(PeerGroup { buffers, rank, device: self.device, time_limit, previous_call: None, is_captured: false })
    }
}

fn bad_handle(rank: usize, predicate: impl fmt::Display) -> Error {
    Error::bad_argument(format_args!("handles[{rank}]"), format_args!("`handles[{rank}]` {predicate}"))
}

fn check_handles(buffer: &PeerBuffer, rank: usize, handles: &[BufferHandle]) -> Result<()> {
    let count = handles.len();
    if !(1..=MAX_RANKS).contains(&count) {
        let sentence = format_args!("`handles` has a length of {count}, but a group has 1 to {MAX_RANKS} ranks");
        return Err(Error::bad_argument("handles", sentence));
    }
    let own = handles.get(rank).ok_or_else(|| Error::invalid("rank", format_args!("below {count}"), rank))?;
    if *own != buffer.handle() {
        return Err(bad_handle(rank, "is not the handle of this rank's buffer"));
    }
    match (1..count).find(|&other| handles[..other].contains(&handles[other])) {
        Some(other) => Err(bad_handle(other, "repeats the handle of an earlier rank")),
        None => Ok(()),
    }
}

impl fmt::Debug for PeerBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeerBuffer({} bytes on {})", self.memory.bytes() - SIGNAL_BYTES, self.device)
    }
}

/// An IPC handle, which names a [`PeerBuffer`] to any process of the same host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "cudaIpcMemHandle_t")]
pub struct BufferHandle(Handle);

impl BufferHandle {
    /// The form to send to another process.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Reads what [`BufferHandle::as_bytes`] gave.
    ///
    /// # Errors
    /// If the length is wrong.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let wrong = |_| Error::bad_argument("handle", format_args!("`handle` has {} bytes instead of 64", bytes.len()));
        bytes.try_into().map(Self).map_err(wrong)
    }
}
