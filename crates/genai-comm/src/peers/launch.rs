//! Launches `reduce.cu`.

use super::PeerGroup;
use crate::arguments::Bias;
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::internal::Operator;
use fbgemm_core::{DType, Error, ErrorKind, Result, ViewMut};
use fbgemm_gpu::{FaultSink, Stream};
use std::time::Duration;

pub(super) const MAX_RANKS: usize = 8;
/// The start of a buffer, which holds the `Signals` of `channel.cuh`.
pub(super) const SIGNAL_BYTES: usize = 16384;
/// The most blocks of a rank.
const CHANNELS: usize = 96;
const THREADS: usize = 256;
const VECTOR_BYTES: usize = 16;

/// A thread has a load in flight for each rank, so fewer ranks need more blocks each. This many fit on an A100.
const BLOCKS_OF_ALL_RANKS: usize = 192;
pub(super) const MIN_SLOTS_BYTES: usize = 8192;
const _: () = assert!(MIN_SLOTS_BYTES >= BLOCKS_OF_ALL_RANKS * 2 * VECTOR_BYTES);
/// Larger slots would save no time worth having, and this keeps their offsets in 32 bits.
const MAX_SLOT_VECTORS: usize = 1 << 16;

header!("channel.cuh", types(Peers, FailureReason), constants(MAX_RANKS, CHANNELS, SIGNAL_BYTES));

/// It has no variants, so that a group can load it before its ranks start to wait for each other.
#[derive(Kernel)]
#[kernel(file = "reduce.cu", constants(THREADS, VECTOR_BYTES))]
#[entry(reduce_over_peers(ReduceParams), threads = THREADS)]
pub(super) struct ReduceKernel;

/// Zero means that the group has not failed.
#[derive(Clone, Copy, DeviceType)]
enum FailureReason {
    TimedOut = 1,
    MismatchedCall = 2,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pattern {
    OneShot,
    TwoShot,
    /// Each of the source's rows has a shard for every rank.
    ReduceScatter {
        rows: usize,
    },
}

pub(super) struct Reduction<'a> {
    pub(super) pattern: Pattern,
    pub(super) source: *const u8,
    /// Of the source.
    pub(super) len: usize,
    pub(super) bias: Bias,
    pub(super) target: ViewMut<'a>,
}

#[repr(C)]
#[derive(DeviceType)]
struct Peers {
    buffers: [*mut u8; MAX_RANKS],
    timeout_nanoseconds: u64,
    faults: FaultSink,
    rank: u32,
    ranks: u32,
    slot_bytes: u32,
    /// A hash of the call, which must be the same on all ranks.
    signature: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct ReduceParams {
    peers: Peers,
    source: *const u8,
    target: *mut u8,
    bias: Bias,
    /// Of the source. It may end before its last shards do.
    len: usize,
    rows: usize,
    shard_len: usize,
    /// From a rank's shard to the next one's: `shard_len`, or zero.
    shard_stride: usize,
    chunk_vectors: u32,
    dtype: DType,
    all_gather: u32,
}

fn describe([reason, culprit, witness, limit]: [i64; 4]) -> Error {
    let why = if reason == FailureReason::TimedOut as i64 {
        let limit = Duration::from_nanos(limit as u64);
        format!("rank {witness} gave up waiting for rank {culprit} (this rank's time limit is {limit:?})")
    } else {
        format!("ranks {witness} and {culprit} made calls or buffers of different kinds or sizes")
    };
    Error::new(ErrorKind::Device, format_args!("{why}: the group has failed, and its results are NaN from then on"))
}

impl PeerGroup {
    /// # Safety
    /// The source and the bias must be contiguous on this rank's GPU, with the target's type. The target must have the
    /// source's length, or a shard of it for a reduce-scatter, whose `rows` times the ranks divide that length.
    pub(super) unsafe fn launch(&mut self, op: &Operator<'_>, reduction: Reduction<'_>) -> Result<()> {
        let Reduction { pattern, source, len, bias, mut target } = reduction;
        let ranks = self.ranks();
        let dtype = target.view().dtype();
        let vector_len = VECTOR_BYTES / dtype.size();
        let rows = if let Pattern::ReduceScatter { rows } = pattern { rows } else { 1 };
        let shard_len = match pattern {
            Pattern::OneShot => len,
            Pattern::TwoShot => len.div_ceil(ranks).next_multiple_of(vector_len),
            Pattern::ReduceScatter { .. } => len / rows / ranks,
        };
        let shard_stride = if pattern == Pattern::OneShot { 0 } else { shard_len };
        let all_gather = pattern == Pattern::TwoShot;
        let slots_bytes = self.buffers[self.rank].bytes() - SIGNAL_BYTES;
        let channels = CHANNELS.min(BLOCKS_OF_ALL_RANKS / ranks);
        let slot_vectors = (slots_bytes / (channels * 2 * ranks * VECTOR_BYTES)).min(MAX_SLOT_VECTORS);
        let vectors = rows * shard_len.div_ceil(vector_len);
        let chunk_vectors = vectors.div_ceil(channels).max(1).next_multiple_of(THREADS).min(slot_vectors);
        // The grid depends on nothing that ranks may differ in, such as their GPUs.
        let blocks = vectors.div_ceil(chunk_vectors).clamp(1, channels);
        // The ranks compare this hash at each barrier, and so notice calls that differ.
        let call = [len, rows, shard_stride, all_gather.into(), dtype as usize, bias.len, slot_vectors, ranks];
        let signature = xxhash_rust::xxh3::xxh3_64(call.map(usize::to_le_bytes).as_flattened()) as u32;

        Stream::run(op, |stream| {
            let peers = Peers {
                buffers: std::array::from_fn(|rank| self.buffers[rank % ranks].data()),
                timeout_nanoseconds: self.time_limit.as_nanos() as u64,
                faults: stream.fault_sink(op.name, describe, true),
                rank: self.rank as u32,
                ranks: ranks as u32,
                slot_bytes: (slot_vectors * VECTOR_BYTES) as u32,
                signature,
            };
            let params = ReduceParams {
                peers,
                source,
                target: target.as_mut_ptr(),
                bias,
                len,
                rows,
                shard_len,
                shard_stride,
                chunk_vectors: chunk_vectors as u32,
                dtype,
                all_gather: all_gather.into(),
            };
            self.is_captured |= stream.is_capturing();
            stream.wait_for(&self.previous_call)?;
            // SAFETY: the caller's promise. The slots fit this rank's buffer and so every rank's, and no address
            // depends on what those hold.
            unsafe { stream.launch(ReduceKernel.reduce_over_peers(), blocks, &params)? };
            if let Some(event) = stream.record_event()? {
                self.previous_call = Some(event);
            }
            Ok(())
        })
    }
}
