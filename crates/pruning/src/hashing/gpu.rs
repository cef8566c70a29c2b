//! The launchers of `hashing.cu`.

use super::{Call, EMPTY, HashTable, IDENTITY_MODULUS, SECOND_HASH_SALT, Taken};
use crate::{THREADS, blocks_for};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::internal::backend::Direction;
use fbgemm_core::{DType, Error, Result, Tensor};
use fbgemm_gpu::{Pairs, Sort, Stream};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{Counters, DeviceInts, Ints, Operator};
use std::ptr::null_mut;

/// A waiting id opens at most two entries. The others keep the probes short, up to a limit for each id of the batch.
const ENTRIES_PER_WAITING: usize = 32;
const ENTRIES_PER_ID: usize = 4;
/// One block does all the work for this many ids sooner than the host could launch twice.
const FEW_IDS: usize = 2 * THREADS as usize;
const BLOCKS_PER_SM: usize = 4;

#[derive(Kernel)]
#[kernel(
    file = "hashing.cu",
    constants(THREADS, BLOCKS_PER_SM, ENTRIES_PER_WAITING, EMPTY, IDENTITY_MODULUS, SECOND_HASH_SALT)
)]
#[entry(hash_ids(Hashes), threads = THREADS)]
#[entry(zch_find(Zch), threads = THREADS)]
#[entry(zch_look_up(Zch), threads = THREADS)]
#[entry(zch_insert(Zch), threads = THREADS)]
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
struct Progress {
    /// Those that `zch_insert` has started, and finished.
    tasks: [u64; 2],
    /// The lengths of those two lists.
    waiting: u32,
    evicted: u32,
}

/// An id that has no slot, or may lose it.
#[repr(C)]
#[derive(DeviceType)]
struct Waiting {
    position: u32,
    /// Some of its first probes, whose slots other ids have and keep.
    passed: u32,
    /// The entry of the contest for a slot that its bids have opened.
    opened: u32,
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
    /// The slot that an id had, and in the end the result.
    slots: *mut i64,
    /// The blocks that have listed their waiting ids, in the high half, and those ids. It is zero between launches.
    listed: *mut u64,
    progress: *mut Progress,
    /// In any order.
    waiting: *mut Waiting,
    entries: *mut u64,
    max_entries: usize,
    evicted: *mut u64,
    /// The low bits of an entry that hold a position.
    position_bits: u32,
}

pub(super) fn run(op: &Operator<'_>, call: &Call<'_>) -> Result<Taken> {
    let count = call.ids.len();
    // SAFETY: the kernels write every id's slot.
    let slots = unsafe { op.uninit(DType::I64, &[count])? };
    let evicted = Stream::run(op, |stream| {
        let params = Zch {
            checks: checks(op, stream),
            ids: call.ids.device(),
            part_starts: DeviceInts::or_none(call.part_starts.as_ref()),
            part_sizes: DeviceInts::or_none(call.part_sizes.as_ref()),
            input_timestamps: DeviceInts::or_none(call.input_timestamps.as_ref()),
            admission_draws: DeviceInts::or_none(call.admission_draws.as_ref()),
            table: call.table,
            slots: slots.data(),
            listed: null_mut(),
            progress: null_mut(),
            waiting: null_mut(),
            entries: null_mut(),
            max_entries: ENTRIES_PER_ID * count,
            evicted: null_mut(),
            position_bits: count.max(1).ilog2() + 1,
        };
        if call.table.inserts == 1 {
            return insert(stream, params);
        }
        // SAFETY: the kernel clamps each id's part to the table.
        unsafe { stream.launch(HashingKernel.zch_find(), blocks_for(count), &params)? };
        op.zeros(DType::I64, &[0])
    })?;
    Ok(Taken { slots, evicted })
}

/// Adds the working memory to the parameters, runs the kernels, and returns the evicted slots.
fn insert(stream: &Stream<'_>, mut params: Zch) -> Result<Tensor> {
    let context = stream.context();
    let count = params.ids.len;
    let slots = params.table.len;
    if slots.leading_zeros() < params.position_bits {
        let sentence = format_args!("`input` has {count} ids, which is too many for the {slots} slots of `identities`");
        return Err(Error::bad_argument("input", sentence));
    }
    let evicts = !params.table.timestamps.is_null();
    let max_evicted = if evicts { count } else { 0 };
    let bytes = size_of::<Progress>() + 8 * (params.max_entries + max_evicted) + count * size_of::<Waiting>();
    // SAFETY: the kernels read only what they have written, and so does the host.
    let scratch = unsafe { context.uninit(DType::I32, &[bytes / 4])? };
    params.progress = scratch.data();
    params.entries = params.progress.wrapping_add(1).cast();
    params.evicted = params.entries.wrapping_add(params.max_entries);
    params.waiting = params.evicted.wrapping_add(max_evicted).cast();

    let listed = (count > FEW_IDS).then(|| Counters::new(stream, "zch", size_of::<u64>())).transpose()?;
    // SAFETY: the kernels clamp each id's part to the table. Each id waits and evicts at most once, and leaves an entry
    // free. Each kernel first waits for the one before it.
    unsafe {
        let mut blocks = 1;
        if let Some(listed) = &listed {
            params.listed = listed.data();
            stream.launch_pdl(HashingKernel.zch_look_up(), blocks_for(count), 0, &params)?;
            blocks = blocks_for(count).min(BLOCKS_PER_SM * stream.info().num_sms);
        }
        stream.launch_pdl(HashingKernel.zch_insert(), blocks, 0, &params)?;
    }
    let evicted_count = scratch.view().narrow(0, std::mem::offset_of!(Progress, evicted) / 4, 1)?;
    let evicted_count = if evicts { context.to_vec::<i32>(evicted_count)?[0] as usize } else { 0 };
    // SAFETY: the list has that many slots.
    unsafe { sorted(stream, params.evicted, evicted_count, slots) }
}

/// `count` numbers below `bound`, ascending, as I64.
///
/// # Safety
/// `list` must hold them, on the stream's device.
unsafe fn sorted(stream: &Stream<'_>, list: *mut u64, count: usize, bound: usize) -> Result<Tensor> {
    let context = stream.context();
    // More than 32 bits make the sort take keys of 64.
    let bits = (bound.max(1).ilog2() + 1).max(33);
    // SAFETY: the sort writes every key. Its input and its result have room for `count` of 64 bits.
    unsafe {
        let keys = context.uninit(DType::I64, &[count])?;
        if let Some(gpu) = context.accelerator().filter(|_| count > 0) {
            let sort = Sort::new(stream, Pairs { keys: keys.data(), values: null_mut() }, count, bits)?;
            gpu.copy(context, list.cast(), sort.input().keys, 8 * count, Direction::Within)?;
            sort.run(stream)?;
        }
        Ok(keys)
    }
}
