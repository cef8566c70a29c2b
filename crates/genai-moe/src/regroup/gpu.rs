//! Launches `regroup.cu`.

use super::CheckedRegrouping;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Operator, vector_bytes};

const THREADS: usize = 256;
/// What 32 lanes copy of a row.
const TILE_VECTORS: usize = 128;

#[derive(Kernel)]
#[kernel(file = "regroup.cu", constants(THREADS, TILE_VECTORS))]
#[entry(scan_counts(RegroupParams), threads = THREADS)]
#[entry(regroup_rows(RegroupParams), threads = THREADS)]
struct RegroupKernel;

#[repr(C)]
#[derive(DeviceType)]
struct RegroupParams {
    checks: Checks,
    counts: DeviceInts,
    from: *const u8,
    to: *mut u8,
    totals: *mut u8,
    /// Room for two exclusive prefix sums of the counts, each with its total.
    prefix_sums: *mut u64,
    row_bytes: usize,
    rows: u32,
    ranks: u32,
    experts: u32,
    first_kept: u32,
    kept: u32,
    padded: u32,
    to_expert_order: u32,
    vector_bytes: u32,
}

pub(super) fn run(
    op: &Operator<'_>,
    regrouping: &CheckedRegrouping<'_>,
    result: &Tensor,
    totals: &Tensor,
) -> Result<()> {
    let CheckedRegrouping { ref counts, ref kept, rows, row_bytes, .. } = *regrouping;
    let from = regrouping.tokens.as_ptr();
    let to = result.data::<u8>();
    let vector_bytes = vector_bytes(&[row_bytes, from.addr(), to.addr()]);
    // SAFETY: the scratch memory holds both prefix sums, and the second kernel checks each source against the rows.
    Stream::run(op, |stream| unsafe {
        let prefix_sums = stream.scratch(2 * size_of::<u64>() * (counts.len() + 1))?;
        let params = RegroupParams {
            checks: checks(op, stream),
            counts: counts.device(),
            from,
            to,
            totals: totals.data(),
            prefix_sums: prefix_sums.data(),
            row_bytes,
            rows: rows as u32,
            ranks: regrouping.ranks as u32,
            experts: regrouping.experts as u32,
            first_kept: kept.start as u32,
            kept: kept.len() as u32,
            padded: regrouping.rows_per_rank.is_some().into(),
            to_expert_order: regrouping.to_expert_order.into(),
            vector_bytes: vector_bytes as u32,
        };
        stream.launch(RegroupKernel.scan_counts(), 1, &params)?;
        let tiles = rows * (row_bytes / vector_bytes).div_ceil(TILE_VECTORS);
        stream.launch(RegroupKernel.regroup_rows(), grid_stride_blocks(tiles, THREADS / 32), &params)
    })
}
