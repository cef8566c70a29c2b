//! Launches `scatter.cu`, or has Hopper's TMA do the additions.

use super::PaddedSources;
use crate::bulk::{self, Direction};
use crate::indexed::IndexedRows;
use crate::indexed::gpu::DeviceIndexedRows;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::{Pairs, Sort, Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Ints, Operator};
use std::ptr::null_mut;

const THREADS: usize = 128;
/// The most indices that are searched and not sorted.
const MAX_SEARCHED: usize = 1024;
/// From this many elements on, TMA is faster than the search.
const MIN_BULK_ELEMENTS: usize = 1 << 18;

#[derive(Kernel)]
#[kernel(file = "scatter.cu", constants(THREADS))]
#[entry(add_by_search(ScatterParams), threads = THREADS)]
#[entry(write_sort_keys(ScatterParams), threads = THREADS)]
#[entry(add_sorted(ScatterParams), threads = THREADS)]
#[entry(find_padded_sources(PaddedParams), threads = THREADS)]
struct ScatterKernel;

#[repr(C)]
#[derive(DeviceType)]
struct ScatterParams {
    rows: DeviceIndexedRows,
    /// The table's row for each index, and the index's position.
    pairs: Pairs,
    wide_keys: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct PaddedParams {
    checks: Checks,
    counts: DeviceInts,
    total: *mut i64,
    sources: *mut i64,
    experts_per_rank: usize,
    rows: usize,
}

fn blocks_for(threads: usize) -> usize {
    grid_stride_blocks(threads, THREADS)
}

pub(super) fn padded_sources(op: &Operator<'_>, counts: &Ints<'_>, ranks: usize, rows: usize) -> Result<PaddedSources> {
    // SAFETY: the kernel clamps the counts, and writes all of both results.
    Stream::run(op, |stream| unsafe {
        let total = op.uninit(DType::I64, &[1])?;
        let sources = op.uninit(DType::I64, &[rows])?;
        let params = PaddedParams {
            checks: checks(op, stream),
            counts: counts.device(),
            total: total.data(),
            sources: sources.data(),
            experts_per_rank: counts.len() / ranks,
            rows,
        };
        stream.launch(ScatterKernel.find_padded_sources(), blocks_for(rows + 1), &params)?;
        Ok(PaddedSources { total, sources })
    })
}

/// # Safety
/// The rows must be live on the operator's GPU, and nothing else may use the table.
pub(super) unsafe fn run(op: &Operator<'_>, rows: &IndexedRows<'_>, any_order: bool) -> Result<()> {
    let count = rows.indices.len();
    let vectors_per_row = rows.width.div_ceil(8);
    let is_large = count > MAX_SEARCHED || count * rows.width >= MIN_BULK_ELEMENTS;
    // SAFETY: the caller's promise. Each kernel checks the indices, and the scratch memory holds a pair for each.
    Stream::run(op, |stream| unsafe {
        if any_order && is_large && bulk::can_move(stream, rows) {
            return bulk::run(op, stream, rows, Direction::ScatterAdd);
        }
        let no_pairs = Pairs { keys: null_mut(), values: null_mut() };
        let mut params = ScatterParams { rows: rows.device(op, stream), pairs: no_pairs, wide_keys: 0 };
        if count <= MAX_SEARCHED {
            let lanes_per_row = vectors_per_row.max(1).next_multiple_of(stream.info().warp);
            return stream.launch(ScatterKernel.add_by_search(), blocks_for(count * lanes_per_row), &params);
        }
        let key_bits = (rows.table_rows + 1).next_power_of_two().trailing_zeros().max(1);
        let scratch = stream.scratch(count.saturating_mul(size_of::<u64>() + size_of::<u32>()))?;
        let sorted = Pairs { keys: scratch.data(), values: scratch.data::<u64>().add(count).cast() };
        let sort = Sort::new(stream, sorted, count, key_bits)?;
        params.pairs = sort.input();
        params.wide_keys = u32::from(key_bits > 32);
        stream.launch(ScatterKernel.write_sort_keys(), blocks_for(count), &params)?;
        sort.run(stream)?;
        params.pairs = sorted;
        stream.launch(ScatterKernel.add_sorted(), blocks_for(count * vectors_per_row), &params)
    })
}
