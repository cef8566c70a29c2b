//! The launchers of `hashing.cu`.

use super::{Call, Table};
use crate::grid;
use crate::kernels::HASHING;
use fbgemm_core::internal::backend::Direction;
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_gpu::{Pairs, Sort, Stream};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Ints, Operator};

/// The rounds that the whole GPU does.
const WIDE_ROUNDS: usize = 4;

#[repr(C)]
struct Hashes {
    ids: DeviceInts,
    hashes: *mut u8,
    y_and_seed: [u64; 2],
}

pub(super) fn hash_all(op: &Operator<'_>, ids: &Ints<'_>, y_and_seed: [u64; 2], hashes: &mut Tensor) -> Result<()> {
    let params = Hashes { ids: ids.device(), hashes: hashes.data(), y_and_seed };
    // SAFETY: there is a hash for each id.
    Stream::run(op, |stream| unsafe { stream.launch_untyped(HASHING.general(), "hash_ids", grid(ids.len()), &params) })
}

#[repr(C)]
struct Params {
    checks: Checks,
    ids: DeviceInts,
    lists: [DeviceInts; 4],
    table: Table,
    slots: *mut u8,
    /// The bids, the waiting ids, the two lengths and the evicted slots.
    scratch: [*mut u8; 4],
}

pub(super) fn run(op: &Operator<'_>, call: &Call<'_>) -> Result<(Tensor, Tensor)> {
    let table = call.table;
    let count = call.ids.len();
    let slots = op.zeros(DType::I64, &[count])?;
    let taking = table.taking as usize;
    let scratch =
        [(DType::I32, table.bid_mask as usize + 1), (DType::I32, count), (DType::I32, 2), (DType::I64, count)];
    let [bids, waiting, lengths, evicted] = scratch.map(|(dtype, len)| op.zeros(dtype, &[len * taking]));
    let scratch = [bids?, waiting?, lengths?, evicted?];
    let lists = call.lists.each_ref().map(|list| DeviceInts::or_none(list.as_ref()));
    Stream::run(op, |stream| {
        let checks = checks(op, stream);
        let ids = call.ids.device();
        let params =
            Params { checks, ids, lists, table, slots: slots.data(), scratch: scratch.each_ref().map(Tensor::data) };
        // SAFETY: the kernels clamp each id's part to the table, and each id waits and evicts at most once.
        let launch = |entry, work| unsafe { stream.launch_untyped(HASHING.general(), entry, grid(work), &params) };
        if taking == 1 {
            launch("zch_find", count)?;
            (0..WIDE_ROUNDS).try_for_each(|_| launch("zch_bid", count).and_then(|()| launch("zch_settle", count)))?;
            launch("zch_last_rounds", 1)?;
        }
        launch("zch_finish", count)?;
        let lost = if table.stamps.is_null() { 0 } else { op.to_vec::<i32>(&scratch[2])?[1] as usize };
        sorted(stream, &scratch[3], lost, table.len)
    })
    .map(|evicted| (slots, evicted))
}

/// The first `count` of a list of I64 below `bound`, ascending.
fn sorted(stream: &Stream<'_>, list: &Tensor, count: usize, bound: usize) -> Result<Tensor> {
    let context = stream.context();
    let bits = (bound.max(1).ilog2() + 1).max(33);
    let keys = context.zeros(DType::I64, &[count])?;
    let values = context.zeros(DType::I32, &[count])?;
    if let Some(gpu) = context.accelerator().filter(|_| count > 0) {
        let sort = Sort::new(stream, Pairs { keys: keys.data(), values: values.data() }, count, bits)?;
        // SAFETY: the sort's input and its result have room for `count` keys of 64 bits. Its values are not used.
        unsafe {
            gpu.copy(context, list.data(), sort.input().keys, 8 * count, Direction::Within)
                .and_then(|()| sort.run(stream))?
        };
    }
    Ok(keys)
}
