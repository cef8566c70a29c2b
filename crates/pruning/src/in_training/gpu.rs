//! The launchers of pruning during training.

use super::{Feature, Sampling};
use crate::{THREADS, blocks_for};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result, Tensor, ViewMut};
use fbgemm_gpu::{Pairs, Sort, Stream};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Ints, Operator, ScanKind, SortedKeys, cumsum};
use std::ptr::null_mut;

#[derive(Kernel)]
#[kernel(file = "pruning.cu", constants(THREADS))]
#[entry(init_addresses(InitAddresses), threads = THREADS)]
#[entry(remap_feature(Remap), threads = THREADS)]
#[entry(count_runs(Runs), threads = THREADS)]
#[entry(sample_utilities(Reassign), threads = THREADS)]
#[entry(mark_rows(Reassign), threads = THREADS)]
#[entry(free_rows(Reassign), threads = THREADS)]
#[entry(give_rows(Reassign), threads = THREADS)]
struct PruningKernel;

#[repr(C)]
#[derive(DeviceType)]
struct InitAddresses {
    addresses: *mut u64,
    ids: usize,
    rows: usize,
}

pub(super) fn init(op: &Operator<'_>, mut addresses: ViewMut<'_>, rows: usize) -> Result<()> {
    let params = InitAddresses { addresses: addresses.as_mut_ptr().cast(), ids: addresses.view().len(), rows };
    // SAFETY: the kernel writes each address.
    Stream::run(op, |stream| unsafe { stream.launch(PruningKernel.init_addresses(), blocks_for(params.ids), &params) })
}

#[repr(C)]
#[derive(DeviceType)]
struct Reassign {
    addresses: *mut i64,
    utilities: *mut f32,
    /// The bits of the sampled utilities, before and after their sort.
    unsorted: *mut u32,
    sorted: *mut u32,
    marks: *mut u64,
    /// The prefix sum of the marks.
    ranks: *mut u64,
    /// The rows that change their id, of which there are `moves`.
    moved: *mut i64,
    ids: usize,
    sampling: Sampling,
    moves: usize,
    decay: f32,
}

pub(super) fn reassign(
    op: &Operator<'_>,
    mut addresses: ViewMut<'_>,
    mut utilities: ViewMut<'_>,
    sampling: Sampling,
    decay: f32,
) -> Result<Tensor> {
    let ids = addresses.view().len();
    let samples = sampling.count;
    let sample = op.zeros(DType::I32, &[2 * samples])?;
    let marks = op.zeros(DType::I64, &[ids])?;
    Stream::run(op, |stream| {
        let pairs = Pairs { keys: sample.data(), values: sample.data::<u32>().wrapping_add(samples) };
        // The bits of floats that are not negative sort as the floats do.
        let sort = Sort::new(stream, pairs, samples, 31)?;
        let mut params = Reassign {
            addresses: addresses.as_mut_ptr().cast(),
            utilities: utilities.as_mut_ptr().cast(),
            unsorted: sort.input().keys.cast(),
            sorted: sample.data(),
            marks: marks.data(),
            ranks: null_mut(),
            moved: null_mut(),
            ids,
            sampling,
            moves: 0,
            decay,
        };
        // SAFETY: the lists have an element per id, the rank is below the number of samples, and only `moves` rows
        // move.
        unsafe {
            stream.launch(PruningKernel.sample_utilities(), blocks_for(ids), &params)?;
            sort.run(stream)?;
            stream.launch(PruningKernel.mark_rows(), blocks_for(ids), &params)?;
            let ranks = cumsum(op, &Ints::new(op, "marks", marks.view())?, 1, ScanKind::Complete, &[ids + 1])?;
            let totals = Ints::new(op, "ranks", ranks.view())?.read(op, ids)? as usize;
            let losers = totals as u32 as usize;
            let winners = totals >> 32;
            let moved = op.zeros(DType::I64, &[losers.min(winners)])?;
            params.ranks = ranks.data();
            params.moved = moved.data();
            params.moves = moved.view().len();
            stream.launch(PruningKernel.free_rows(), blocks_for(ids), &params)?;
            stream.launch(PruningKernel.give_rows(), blocks_for(ids), &params)?;
            Ok(moved)
        }
    })
}

#[repr(C)]
#[derive(DeviceType)]
struct Remap {
    checks: Checks,
    indices: DeviceInts,
    offsets: DeviceInts,
    addresses: DeviceInts,
    results: *mut u8,
    table: usize,
    first: usize,
    count: usize,
    ids: usize,
    wide: u32,
}

impl Remap {
    /// For no feature yet, and without addresses. `wide` says whether the results have 64 bits.
    fn new(checks: Checks, indices: &Ints<'_>, offsets: &Ints<'_>, ids: usize, wide: bool) -> Self {
        Self {
            checks,
            indices: indices.device(),
            offsets: offsets.device(),
            addresses: DeviceInts::NONE,
            results: null_mut(),
            table: 0,
            first: 0,
            count: 0,
            ids,
            wide: wide.into(),
        }
    }

    /// # Safety
    /// `results` must have room for the feature's indices, and the addresses be absent or `ids` long.
    unsafe fn launch(&mut self, stream: &Stream<'_>, feature: &Feature, results: *mut u8) -> Result<()> {
        self.results = results;
        self.table = feature.table;
        self.first = feature.indices.start;
        self.count = feature.indices.len();
        // SAFETY: the caller's promise. The feature has been checked, and the kernel checks the offsets and the
        // indices.
        unsafe { stream.launch(PruningKernel.remap_feature(), blocks_for(self.count), self) }
    }
}

pub(super) fn remap(
    op: &Operator<'_>,
    indices: &Ints<'_>,
    features: &[Feature],
    addresses: &Ints<'_>,
    offsets: &Ints<'_>,
    rows: &mut Tensor,
) -> Result<()> {
    let size = rows.dtype().size();
    Stream::run(op, |stream| {
        let mut remap = Remap::new(checks(op, stream), indices, offsets, addresses.len(), size == 8);
        remap.addresses = addresses.device();
        for feature in features {
            let results = rows.data::<u8>().wrapping_add(feature.indices.start * size);
            // SAFETY: `rows` is as long as the indices.
            unsafe { remap.launch(stream, feature, results)? };
        }
        Ok(())
    })
}

#[repr(C)]
#[derive(DeviceType)]
struct Runs {
    keys: SortedKeys,
    utilities: *mut f32,
}

pub(super) fn count(
    op: &Operator<'_>,
    indices: &Ints<'_>,
    features: &[Feature],
    offsets: &Ints<'_>,
    mut utilities: ViewMut<'_>,
) -> Result<()> {
    let count = features.iter().map(|feature| feature.indices.len()).sum();
    let ids = utilities.view().len();
    let bits = ids.max(1).ilog2() + 1;
    let keys = op.zeros(DType::I64, &[count])?;
    let values = op.zeros(DType::I32, &[count])?;
    let wide = bits > 32;
    Stream::run(op, |stream| {
        let sort = Sort::new(stream, Pairs { keys: keys.data(), values: values.data() }, count, bits)?;
        let mut linearize = Remap::new(checks(op, stream), indices, offsets, ids, wide);
        let mut results = sort.input().keys;
        let sorted = SortedKeys::new(keys.data(), count, wide).below(ids as u64);
        let runs = Runs { keys: sorted, utilities: utilities.as_mut_ptr().cast() };
        // SAFETY: the features' keys tile the sort's input, and the last kernel skips those that are not ids.
        unsafe {
            for feature in features {
                linearize.launch(stream, feature, results)?;
                results = results.wrapping_add(feature.indices.len() * if wide { 8 } else { 4 });
            }
            sort.run(stream)?;
            stream.launch(PruningKernel.count_runs(), blocks_for(count), &runs)
        }
    })
}
