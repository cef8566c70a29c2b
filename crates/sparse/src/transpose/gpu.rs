//! Launches `transpose.cu`.

use super::{FEATURES, Lookups, OriginKind, RUNS, Transposed};
use crate::launch::THREADS;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::Result;
use fbgemm_gpu::{Pairs, Sort, Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks, name_id};
use fbgemm_segments::{DeviceInts, Operator, SortedKeys, rank_runs};

#[derive(Kernel)]
#[kernel(file = "transpose.cu", constants(THREADS))]
#[entry(linearize(TransposeParams), threads = THREADS)]
#[entry(write_results(TransposeParams), threads = THREADS)]
struct TransposeKernel;

#[repr(C)]
#[derive(DeviceType)]
struct TransposeParams {
    checks: Checks,
    first_rows: DeviceInts,
    indices: DeviceInts,
    offsets: DeviceInts,
    map: DeviceInts,
    keys: *mut u8,
    positions: *mut u32,
    unsorted_origins: *mut u64,
    /// From `rank_runs`.
    ranks: *const u32,
    rows: *mut u8,
    sorted_rows: *mut u8,
    origins: *mut u8,
    distinct_rows: *mut u8,
    run_lengths: *mut u32,
    runs: *mut u32,
    run_offsets: *mut u32,
    /// The runs that the results have room for.
    capacity: usize,
    samples: u32,
    kind: OriginKind,
    sample_bits: u32,
    bits: u32,
    runs_name: u32,
    features_name: u32,
}

pub(super) fn run(op: &Operator<'_>, lookups: &Lookups<'_>, result: &Transposed) -> Result<()> {
    let count = lookups.indices.len();
    let capacity = result.run_lengths.shape()[0];
    // SAFETY: the scratch memory holds the origins, the sorted keys and their positions. Each kernel reads only what an
    // earlier one wrote, and stays inside the lists whatever the offsets are.
    Stream::run(op, |stream| unsafe {
        let scratch = stream.scratch(20 * count)?;
        let sorted = Pairs { keys: scratch.data::<u8>().add(8 * count), values: scratch.data::<u32>().add(4 * count) };
        let sort = Sort::new(stream, sorted, count, lookups.bits)?;
        let mut params = TransposeParams {
            checks: checks(op, stream),
            first_rows: lookups.first_rows.device(),
            indices: lookups.indices.device(),
            offsets: lookups.offsets.device(),
            map: DeviceInts::or_none(lookups.map.as_ref()),
            keys: sort.input().keys,
            positions: sort.input().values,
            unsorted_origins: scratch.data(),
            ranks: std::ptr::null(),
            rows: result.rows.data(),
            sorted_rows: result.sorted_rows.data(),
            origins: result.origins.data(),
            distinct_rows: result.distinct_rows.data(),
            run_lengths: result.run_lengths.data(),
            runs: result.runs.data(),
            run_offsets: result.run_offsets.data(),
            capacity,
            samples: lookups.samples as u32,
            kind: lookups.kind,
            sample_bits: lookups.sample_bits,
            bits: lookups.bits,
            runs_name: name_id(RUNS),
            features_name: name_id(FEATURES),
        };
        stream.launch(TransposeKernel.linearize(), grid_stride_blocks(count, THREADS), &params)?;
        sort.run(stream)?;
        let ranks = rank_runs(op, stream, SortedKeys::new(sorted.keys, count, lookups.bits > 32))?;
        params.keys = sorted.keys;
        params.positions = sorted.values;
        params.ranks = ranks.data();
        stream.launch(TransposeKernel.write_results(), grid_stride_blocks(count.max(capacity + 1), THREADS), &params)
    })
}
