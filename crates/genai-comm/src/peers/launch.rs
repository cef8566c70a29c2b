//! Launches `reduce.cu`.

use super::PeerGroup;
use crate::kernels::REDUCE;
use crate::sum::Bias;
use fbgemm_core::internal::Operator;
use fbgemm_core::{Error, ErrorKind, Result, ViewMut};
use fbgemm_gpu::{FaultSink, Grid, Stream};
use std::time::Duration;

// As in `channel.cuh` and `reduce.cu`.
pub(super) const MAX_RANKS: usize = 8;
pub(super) const SIGNAL_BYTES: usize = 16384;
const CHANNELS: usize = 96;
const TOO_LATE: i64 = 1;
const THREADS: usize = 256;
const UNIT: usize = 16;

/// A thread has a load in flight for each rank, so fewer ranks need more blocks each. This many fit on an A100.
const BLOCKS_OF_ALL_RANKS: usize = 192;
pub(super) const MIN_SLOTS_BYTES: usize = 8192;
const _: () = assert!(MIN_SLOTS_BYTES >= BLOCKS_OF_ALL_RANKS * 2 * UNIT);
/// Larger slots would save no time worth having, and this keeps their offsets in 32 bits.
const MAX_SLOT_UNITS: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pattern {
    OneShot,
    TwoShot,
    /// Each of the source's rows has a share for every rank.
    Scatter {
        rows: usize,
    },
}

pub(super) struct Work<'a> {
    pub(super) pattern: Pattern,
    pub(super) source: *const u8,
    /// Of the source.
    pub(super) len: usize,
    pub(super) bias: Bias,
    pub(super) target: ViewMut<'a>,
}

#[repr(C)]
struct Peers {
    buffers: [*mut u8; MAX_RANKS],
    limit_nanoseconds: u64,
    faults: FaultSink,
    rank: u32,
    ranks: u32,
    slot_bytes: u32,
    signature: u32,
}

#[repr(C)]
struct Params {
    peers: Peers,
    source: *const u8,
    target: *mut u8,
    bias: Bias,
    len: usize,
    rows: usize,
    width: usize,
    share_step: usize,
    piece_units: u32,
    dtype: u32,
    gathers: u32,
}

fn describe([reason, culprit, witness, limit]: [i64; 4]) -> Error {
    let why = if reason == TOO_LATE {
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
    /// source's length, or a share of it for a scatter, whose `rows` times the ranks divide that length.
    pub(super) unsafe fn launch(&mut self, op: &Operator<'_>, work: Work<'_>) -> Result<()> {
        let Work { pattern, source, len, bias, mut target } = work;
        let ranks = self.ranks();
        let dtype = target.view().dtype();
        let per_unit = UNIT / dtype.size();
        let (rows, width) = match pattern {
            Pattern::OneShot => (1, len),
            Pattern::TwoShot => (1, len.div_ceil(ranks).next_multiple_of(per_unit)),
            Pattern::Scatter { rows } => (rows, len / rows / ranks),
        };
        let share_step = if pattern == Pattern::OneShot { 0 } else { width };
        let gathers = pattern == Pattern::TwoShot;
        let slots_bytes = self.buffers[self.rank].bytes() - SIGNAL_BYTES;
        let channels = CHANNELS.min(BLOCKS_OF_ALL_RANKS / ranks);
        let slot_units = (slots_bytes / (channels * 2 * ranks * UNIT)).min(MAX_SLOT_UNITS);
        let units = rows * width.div_ceil(per_unit);
        let piece_units = units.div_ceil(channels).max(1).next_multiple_of(THREADS).min(slot_units);
        // The grid depends on nothing that ranks may differ in, such as their GPUs.
        let grid = Grid::covering(units, piece_units, THREADS as u32).at_most(channels);
        let call = [len, rows, share_step, gathers.into(), dtype as usize, bias.len, slot_units, ranks];
        let signature = xxhash_rust::xxh3::xxh3_64(call.map(usize::to_le_bytes).as_flattened()) as u32;

        Stream::run(op, |stream| {
            let peers = Peers {
                buffers: std::array::from_fn(|rank| self.buffers[rank % ranks].data()),
                limit_nanoseconds: self.time_limit.as_nanos() as u64,
                faults: stream.fault_sink(op.name, describe, true),
                rank: self.rank as u32,
                ranks: ranks as u32,
                slot_bytes: (slot_units * UNIT) as u32,
                signature,
            };
            let target = target.as_mut_ptr();
            let piece_units = piece_units as u32;
            let dtype = dtype as u32;
            let gathers = gathers.into();
            let params =
                Params { peers, source, target, bias, len, rows, width, share_step, piece_units, dtype, gathers };
            self.is_captured |= stream.is_capturing();
            stream.wait_for(&self.latest)?;
            // SAFETY: the caller's promise. The slots fit this rank's buffer and so every rank's, and no address
            // depends on what those hold.
            unsafe { stream.launch_untyped(REDUCE.general(), "reduce_over_peers", grid, &params)? };
            self.latest = stream.record_event()?.or(self.latest.take());
            Ok(())
        })
    }
}
