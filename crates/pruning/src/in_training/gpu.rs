//! The launchers of pruning during training.

use super::Feature;
use crate::grid;
use crate::kernels::PRUNING;
use fbgemm_core::{DType, Result, Tensor, ViewMut};
use fbgemm_gpu::{Pairs, Sort, Stream};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Ints, Operator, ScanKind, SortedKeys, cumsum};
use std::ptr::null_mut;

pub(super) fn init(op: &Operator<'_>, mut addresses: ViewMut<'_>, rows: usize) -> Result<()> {
    let params = [addresses.as_mut_ptr().expose_provenance(), addresses.view().len(), rows];
    // SAFETY: the kernel writes each address.
    Stream::run(op, |stream| unsafe {
        stream.launch_untyped(PRUNING.general(), "init_addresses", grid(params[1]), &params)
    })
}

#[repr(C)]
struct Reassign {
    addresses: *mut u8,
    utilities: *mut u8,
    unsorted: *mut u8,
    sorted: *mut u8,
    marks: *mut u8,
    ranks: *mut u8,
    moved: *mut u8,
    ids: usize,
    sampling: [usize; 4],
    moves: usize,
    decay: f32,
}

pub(super) fn reassign(
    op: &Operator<'_>,
    mut addresses: ViewMut<'_>,
    mut utilities: ViewMut<'_>,
    sampling: [usize; 4],
    decay: f32,
) -> Result<Tensor> {
    let ids = addresses.view().len();
    let samples = sampling[2];
    let sample = op.zeros(DType::I32, &[2 * samples])?;
    let marks = op.zeros(DType::I64, &[ids])?;
    Stream::run(op, |stream| {
        let sort = Sort::new(
            stream,
            Pairs { keys: sample.data(), values: sample.data::<u32>().wrapping_add(samples) },
            samples,
            31,
        )?;
        let mut params = Reassign {
            addresses: addresses.as_mut_ptr(),
            utilities: utilities.as_mut_ptr(),
            unsorted: sort.input().keys,
            sorted: sample.data(),
            marks: marks.data(),
            ranks: null_mut(),
            moved: null_mut(),
            ids,
            sampling,
            moves: 0,
            decay,
        };
        // SAFETY: the lists have an element per id, the rank is below the number of samples, and only `moves` rows move.
        unsafe {
            stream.launch_untyped(PRUNING.general(), "sample_utilities", grid(ids), &params)?;
            sort.run(stream)?;
            stream.launch_untyped(PRUNING.general(), "mark_rows", grid(ids), &params)?;
            let ranks = cumsum(op, &Ints::new(op, "marks", marks.view())?, 1, ScanKind::Complete, &[ids + 1])?;
            let totals = Ints::new(op, "ranks", ranks.view())?.read(op, ids)? as usize;
            let moved = op.zeros(DType::I64, &[(totals as u32 as usize).min(totals >> 32)])?;
            (params.ranks, params.moved, params.moves) = (ranks.data(), moved.data(), moved.view().len());
            stream.launch_untyped(PRUNING.general(), "free_rows", grid(ids), &params)?;
            stream.launch_untyped(PRUNING.general(), "give_rows", grid(ids), &params).map(|()| moved)
        }
    })
}

#[repr(C)]
struct Remap {
    checks: Checks,
    /// The indices, the offsets and the addresses.
    lists: [DeviceInts; 3],
    results: *mut u8,
    table: usize,
    first: usize,
    count: usize,
    ids: usize,
    wide: u32,
}

/// # Safety
/// `results` must have room for the feature's indices, and the addresses be absent or `ids` long.
unsafe fn launch(
    op: &Operator<'_>,
    stream: &Stream<'_>,
    lists: [DeviceInts; 3],
    ids: usize,
    feature: &Feature,
    (results, wide): (*mut u8, bool),
) -> Result<()> {
    let table = feature.table;
    let first = feature.indices.start;
    let count = feature.indices.len();
    let params = Remap { checks: checks(op, stream), lists, results, table, first, count, ids, wide: wide.into() };
    // SAFETY: the caller's promise. The feature has been checked, and the kernel checks the offsets and the indices.
    unsafe { stream.launch_untyped(PRUNING.general(), "remap_feature", grid(count), &params) }
}

pub(super) fn remap(
    op: &Operator<'_>,
    indices: &Ints<'_>,
    features: &[Feature],
    [addresses, offsets]: [&Ints<'_>; 2],
    rows: &mut Tensor,
) -> Result<()> {
    let lists = [indices, offsets, addresses].map(Ints::device);
    let size = rows.dtype().size();
    Stream::run(op, |stream| {
        features.iter().try_for_each(|feature| {
            let results = (rows.data::<u8>().wrapping_add(feature.indices.start * size), size == 8);
            // SAFETY: `rows` is as long as the indices.
            unsafe { launch(op, stream, lists, addresses.len(), feature, results) }
        })
    })
}

#[repr(C)]
struct Runs {
    keys: SortedKeys,
    utilities: *mut u8,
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
    let lists = [indices.device(), offsets.device(), DeviceInts::NONE];
    let keys = op.zeros(DType::I64, &[count])?;
    let values = op.zeros(DType::I32, &[count])?;
    let wide = bits > 32;
    Stream::run(op, |stream| {
        let sort = Sort::new(stream, Pairs { keys: keys.data(), values: values.data() }, count, bits)?;
        let mut results = sort.input().keys;
        let sorted = SortedKeys::new(keys.data(), count, wide).below(ids as u64);
        let runs = Runs { keys: sorted, utilities: utilities.as_mut_ptr() };
        // SAFETY: the features' keys tile the sort's input, and the last kernel skips those that are not ids.
        unsafe {
            for feature in features {
                launch(op, stream, lists, ids, feature, (results, wide))?;
                results = results.wrapping_add(feature.indices.len() * if wide { 8 } else { 4 });
            }
            sort.run(stream)?;
            stream.launch_untyped(PRUNING.general(), "count_runs", grid(count), &runs)
        }
    })
}
