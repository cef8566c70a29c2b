//! Launches `transpose.cu`.

use super::{FEATURES, Lookups, RUNS, Transposed};
use crate::kernels::TRANSPOSE;
use crate::launch::THREADS;
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::{FaultSink, Grid, Pairs, Sort, Stream};
use fbgemm_segments::check::gpu::{checks, name_id};
use fbgemm_segments::{DeviceInts, Operator, SortedKeys, rank_runs};

#[repr(C)]
struct Params {
    checks: FaultSink,
    lists: [DeviceInts; 4],
    pairs: Pairs,
    unsorted_origins: *mut u64,
    ranks: *const u32,
    result: [*mut u8; 7],
    room: usize,
    samples: u32,
    kind: u32,
    sample_bits: u32,
    bits: u32,
    runs_name: u32,
    features_name: u32,
}

pub(super) fn run(op: &Operator<'_>, lookups: &Lookups<'_>, result: &Transposed) -> Result<()> {
    let count = lookups.indices.len();
    let room = result.run_lengths.shape()[0];
    let Transposed { rows, sorted_rows, origins, distinct_rows, run_lengths, runs, run_offsets } = result;
    // SAFETY: the scratch memory holds the origins, the sorted keys and their positions. Each kernel reads only what an
    // earlier one wrote, and stays inside the lists whatever the offsets are.
    Stream::run(op, |stream| unsafe {
        let scratch = stream.scratch(20 * count)?;
        let sorted = Pairs { keys: scratch.data::<u8>().add(8 * count), values: scratch.data::<u32>().add(4 * count) };
        let sort = Sort::new(stream, sorted, count, lookups.bits)?;
        let mut params = Params {
            checks: checks(op, stream),
            lists: [Some(&lookups.first_rows), Some(&lookups.indices), Some(&lookups.offsets), lookups.map.as_ref()]
                .map(DeviceInts::or_none),
            pairs: sort.input(),
            unsorted_origins: scratch.data(),
            ranks: std::ptr::null(),
            result: [rows, sorted_rows, origins, distinct_rows, run_lengths, runs, run_offsets].map(Tensor::data),
            room,
            samples: lookups.samples as u32,
            kind: lookups.kind as u32,
            sample_bits: lookups.sample_bits,
            bits: lookups.bits,
            runs_name: name_id(RUNS),
            features_name: name_id(FEATURES),
        };
        let launch = |entry, work, params: &Params| {
            stream.launch_untyped(TRANSPOSE.general(), entry, Grid::covering(work, THREADS, THREADS as u32), params)
        };
        launch("linearize", count, &params)?;
        sort.run(stream)?;
        params.pairs = sorted;
        let ranks = rank_runs(op, stream, SortedKeys::new(sorted.keys, count, lookups.bits > 32))?;
        params.ranks = ranks.data();
        launch("write_results", count.max(room + 1), &params)
    })
}
