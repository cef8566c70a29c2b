//! The launcher of `distinct.cu`.

use super::{Distinct, row_bytes};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::Result;
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::{Operator, SortedKeys, rank_runs};
use fbgemm_tbe_common::{Plan, Saved};

const THREADS: u32 = 256;

#[derive(Kernel)]
#[kernel(file = "distinct.cu", constants(THREADS))]
#[entry(number_rows(DistinctParams), threads = THREADS)]
struct DistinctKernel;

#[repr(C)]
#[derive(DeviceType)]
struct DistinctParams {
    keys: SortedKeys,
    /// From `rank_runs`.
    ranks: *const u32,
    rows: *mut u64,
    values: *mut u8,
    addresses: *mut u64,
    row_bytes: u32,
}

pub(super) fn distinct(op: &Operator<'_>, plan: &Plan, saved: &Saved<'_>) -> Result<Distinct> {
    Stream::run(op, |stream| {
        let layout = saved.layout();
        let keys = SortedKeys::new(saved.on_device().keys, layout.lookups, layout.has_wide_keys());
        let keys = keys.below(plan.rows() as u64);
        // SAFETY: `saved` has a key of that width for each lookup.
        let ranks = unsafe { rank_runs(op, stream, keys)? };
        let count = op.to_vec::<i32>(ranks.view().narrow(0, layout.lookups, 1)?)?[0] as usize;
        let distinct = Distinct::zeros(op, plan, saved, count)?;
        let params = DistinctParams {
            keys,
            ranks: ranks.data(),
            rows: distinct.rows.data(),
            values: distinct.values.data(),
            addresses: distinct.addresses.data(),
            row_bytes: row_bytes(plan) as u32,
        };
        let blocks = grid_stride_blocks(layout.lookups, 4 * THREADS as usize);
        // SAFETY: no rank is above `count`, and there is an address per lookup.
        unsafe { stream.launch(DistinctKernel.number_rows(), blocks, &params)? };
        Ok(distinct)
    })
}
