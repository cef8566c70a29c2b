//! The launchers of `hashing.cu`.

use super::{Call, EMPTY, HashTable, IDENTITY_MODULUS, LOCKED, SECOND_HASH_SALT, Taken};
use crate::{THREADS, blocks_for};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::internal::backend::Direction;
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_gpu::{Pairs, Sort, Stream};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Ints, Operator};

/// The rounds that the whole grid does, before one block does the rest.
const GRID_ROUNDS: usize = 4;

#[derive(Kernel)]
#[kernel(file = "hashing.cu", constants(THREADS, EMPTY, LOCKED, IDENTITY_MODULUS, SECOND_HASH_SALT))]
#[entry(hash_ids(Hashes), threads = THREADS)]
#[entry(zch_find(Zch), threads = THREADS)]
#[entry(zch_bid(Zch), threads = THREADS)]
#[entry(zch_insert(Zch), threads = THREADS)]
#[entry(zch_last_rounds(Zch), threads = THREADS)]
#[entry(zch_finish(Zch), threads = THREADS)]
struct HashingKernel;

#[repr(C)]
#[derive(DeviceType)]
struct Hashes {
    ids: DeviceInts,
    hashes: *mut u64,
    y: u64,
    seed: u64,
}

pub(super) fn hash_all(op: &Operator<'_>, ids: &Ints<'_>, y: u64, seed: u64, hashes: &mut Tensor) -> Result<()> {
    let params = Hashes { ids: ids.device(), hashes: hashes.data(), y, seed };
    // SAFETY: there is a hash for each id.
    Stream::run(op, |stream| unsafe { stream.launch(HashingKernel.hash_ids(), blocks_for(ids.len()), &params) })
}

#[repr(C)]
#[derive(DeviceType)]
struct Zch {
    checks: Checks,
    ids: DeviceInts,
    part_starts: DeviceInts,
    part_sizes: DeviceInts,
    input_timestamps: DeviceInts,
    admission_draws: DeviceInts,
    table: HashTable,
    /// An id's slot after `zch_find`, then its bid, and in the end the result.
    slots: *mut i64,
    bids: *mut u32,
    /// The positions of the ids that want a slot, in any order.
    waiting: *mut u32,
    /// Those of `waiting` and of `evicted`.
    lengths: *mut u32,
    evicted: *mut u64,
}

pub(super) fn run(op: &Operator<'_>, call: &Call<'_>) -> Result<Taken> {
    let table = call.table;
    let count = call.ids.len();
    let inserts = table.inserts == 1;
    let slots = op.zeros(DType::I64, &[count])?;
    let scratch = |dtype, len| op.zeros(dtype, &[if inserts { len } else { 0 }]);
    let bids = scratch(DType::I32, table.bid_mask as usize + 1)?;
    let waiting = scratch(DType::I32, count)?;
    let lengths = scratch(DType::I32, 2)?;
    let evicted = scratch(DType::I64, count)?;
    let evicted = Stream::run(op, |stream| {
        let params = Zch {
            checks: checks(op, stream),
            ids: call.ids.device(),
            part_starts: DeviceInts::or_none(call.part_starts.as_ref()),
            part_sizes: DeviceInts::or_none(call.part_sizes.as_ref()),
            input_timestamps: DeviceInts::or_none(call.input_timestamps.as_ref()),
            admission_draws: DeviceInts::or_none(call.admission_draws.as_ref()),
            table,
            slots: slots.data(),
            bids: bids.data(),
            waiting: waiting.data(),
            lengths: lengths.data(),
            evicted: evicted.data(),
        };
        // SAFETY: the kernels clamp each id's part to the table, and each id waits and evicts at most once.
        let launch = |entry, work| unsafe { stream.launch(entry, blocks_for(work), &params) };
        if inserts {
            launch(HashingKernel.zch_find(), count)?;
            for _ in 0..GRID_ROUNDS {
                launch(HashingKernel.zch_bid(), count)?;
                launch(HashingKernel.zch_insert(), count)?;
            }
            launch(HashingKernel.zch_last_rounds(), 1)?;
        }
        launch(HashingKernel.zch_finish(), count)?;
        let evicted_count = if table.timestamps.is_null() { 0 } else { op.to_vec::<i32>(&lengths)?[1] as usize };
        sorted(stream, &evicted, evicted_count, table.len)
    })?;
    Ok(Taken { slots, evicted })
}

/// The first `count` of a list of I64 below `bound`, ascending.
fn sorted(stream: &Stream<'_>, list: &Tensor, count: usize, bound: usize) -> Result<Tensor> {
    let context = stream.context();
    // More than 32 bits make the sort take keys of 64.
    let bits = (bound.max(1).ilog2() + 1).max(33);
    let keys = context.zeros(DType::I64, &[count])?;
    let values = context.zeros(DType::I32, &[count])?;
    if let Some(gpu) = context.accelerator().filter(|_| count > 0) {
        let sort = Sort::new(stream, Pairs { keys: keys.data(), values: values.data() }, count, bits)?;
        // SAFETY: the sort's input and its result have room for `count` keys of 64 bits. Its values are not used.
        unsafe {
            gpu.copy(context, list.data(), sort.input().keys, 8 * count, Direction::Within)?;
            sort.run(stream)?;
        }
    }
    Ok(keys)
}
