//! The launchers of `table.cu`. The safety rules are those of the same functions in `cpu.rs`.

use super::params::*;
use crate::hash::keys::Key;
use crate::store::Usage;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{Context, Error, ErrorKind, Result};
use fbgemm_gpu::driver::HostKind;
use fbgemm_gpu::{FaultSink, Stream, grid_stride_blocks};
use fbgemm_tbe_common::internal::batch::DeviceBatch;

const THREADS: u32 = DeviceBatch::THREADS;
/// Few, so that one round of a transfer has enough warps to hide PCIe's latency.
const ROWS_PER_WARP: usize = 8;
/// A record starts with its row's usage, as an entry has it from `time` on.
const USAGE_BYTES: usize = Usage::BYTES;
const _: () = assert!(std::mem::offset_of!(SlotEntry, time) + USAGE_BYTES == std::mem::offset_of!(SlotEntry, flags));

#[derive(Kernel)]
#[kernel(file = "table.cu", types(Refusal))]
#[kernel(constants(NEW, UNADMITTED, NO_SLOT, LIVE, DIRTY, STORED, REPLAYED, USES_SHIFT, MAX_USES))]
#[kernel(constants(SKETCH_HASHES, COUNT_BITS, CELLS_PER_SIGHTING, AGE_OFFSET, GRADES, ROWS_PER_WARP))]
#[kernel(constants(MAX_PARTS, USAGE_BYTES))]
#[entry(hash_find(BatchJob), threads = THREADS)]
#[entry(hash_place(PlaceParams), threads = THREADS)]
#[entry(hash_commit(BatchJob), threads = THREADS)]
#[entry(hash_reindex(TableParams), threads = THREADS)]
#[entry(hash_grade_rows(VictimJob), threads = THREADS)]
#[entry(hash_list_victims(VictimJob), threads = THREADS)]
#[entry(hash_transfer(TransferJob), threads = THREADS)]
#[entry(hash_list_keys(ListKeysParams), threads = THREADS)]
#[entry(hash_set_float(SetFloatParams), threads = THREADS)]
struct HashKernel;

#[repr(C)]
#[derive(DeviceType)]
struct PlaceParams {
    job: BatchJob,
    sink: FaultSink,
}

#[repr(C)]
#[derive(DeviceType)]
struct ListKeysParams {
    entries: *const SlotEntry,
    slots: *const u32,
    keys: *mut Key,
    count: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct SetFloatParams {
    target: *mut f32,
    value: f32,
}

/// Why a graph's batch got no rows.
#[derive(Clone, Copy, DeviceType)]
enum Refusal {
    RowsInStore,
    NoSlots,
    StoreAtLimit,
}

/// Words a [`Refusal`], the ids that it was for, and the rows that only the store has or that there is room for.
fn describe_refusal([reason, ids, rows, _]: [i64; 4]) -> Error {
    let cause = match reason {
        _ if reason == Refusal::RowsInStore as i64 => {
            format!("they may be among the {rows} rows that only the store has")
        }
        _ if reason == Refusal::NoSlots as i64 => format!("the cache on the GPU has room for {rows} more rows"),
        _ if reason == Refusal::StoreAtLimit as i64 => format!("the tables' limit allows {rows} more rows"),
        _ => String::from("there is no room"),
    };
    let message = format_args!("a captured step got no rows for {ids} ids, and changed nothing: {cause}");
    Error::new(ErrorKind::OutOfMemory, message)
}

fn blocks(stream: &Stream<'_>, items: usize) -> usize {
    grid_stride_blocks(items, THREADS as usize).min(8 * stream.info().num_sms)
}

pub(super) fn host_memory(context: &Context) -> Result<Context> {
    Ok(Stream::open(context)?.in_host_memory(HostKind::Mapped))
}

pub(super) unsafe fn zero(context: &Context, data: *mut u8, bytes: usize) -> Result<()> {
    // An empty tensor has no address that a driver knows.
    if bytes == 0 {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    unsafe { Stream::open(context)?.zero(data, bytes) }
}

pub(super) unsafe fn set_float(context: &Context, target: *mut f32, value: f32) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { Stream::open(context)?.launch(HashKernel.hash_set_float(), 1, &SetFloatParams { target, value }) }
}

pub(super) unsafe fn find(context: &Context, job: &BatchJob, keys: usize) -> Result<()> {
    let stream = Stream::open(context)?;
    // SAFETY: the caller's promise.
    unsafe { stream.launch(HashKernel.hash_find(), blocks(&stream, keys), job) }
}

pub(super) unsafe fn place(context: &Context, job: &BatchJob, keys: usize) -> Result<()> {
    let stream = Stream::open(context)?;
    let params = PlaceParams { job: *job, sink: stream.fault_sink("StoredBags", describe_refusal, true) };
    // SAFETY: the caller's promise. The kernel checks the room itself.
    unsafe { stream.launch(HashKernel.hash_place(), blocks(&stream, keys), &params) }
}

pub(super) unsafe fn commit(context: &Context, job: &BatchJob, keys: usize) -> Result<()> {
    let stream = Stream::open(context)?;
    // SAFETY: the caller's promise.
    unsafe { stream.launch(HashKernel.hash_commit(), blocks(&stream, keys), job) }
}

pub(super) unsafe fn reindex(context: &Context, table: &TableParams) -> Result<()> {
    let stream = Stream::open(context)?;
    // SAFETY: the caller's promise.
    unsafe { stream.launch(HashKernel.hash_reindex(), blocks(&stream, table.slots as usize), table) }
}

pub(super) unsafe fn choose_victims(context: &Context, job: &VictimJob) -> Result<()> {
    let stream = Stream::open(context)?;
    let blocks = blocks(&stream, job.size as usize);
    // SAFETY: the caller's promise.
    unsafe {
        stream.launch(HashKernel.hash_grade_rows(), blocks, job)?;
        stream.launch(HashKernel.hash_list_victims(), blocks, job)
    }
}

pub(super) unsafe fn transfer(context: &Context, job: &TransferJob) -> Result<()> {
    let stream = Stream::open(context)?;
    let threads = (job.count as usize).div_ceil(ROWS_PER_WARP) * stream.info().warp;
    // SAFETY: the caller's promise.
    unsafe { stream.launch(HashKernel.hash_transfer(), blocks(&stream, threads), job) }
}

/// Writes the keys of the job's slots, with their flags as tags.
///
/// # Safety
/// The slots must exist, and `keys` must have room for them.
pub(super) unsafe fn list_keys(context: &Context, job: &TransferJob, keys: *mut Key) -> Result<()> {
    let stream = Stream::open(context)?;
    let params = ListKeysParams { entries: job.table.entries, slots: job.slots, keys, count: job.count };
    // SAFETY: the caller's promise.
    unsafe { stream.launch(HashKernel.hash_list_keys(), blocks(&stream, job.count as usize), &params) }
}
