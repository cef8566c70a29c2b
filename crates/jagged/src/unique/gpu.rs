//! Launches `unique.cu`.

use super::{Deduplicated, FeaturePlan, Features, IdRange, Tables};
use crate::kernels::UNIQUE;
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_gpu::{Grid, Pairs, Sort, Stream};
use fbgemm_segments::{DeviceInts, Ints, Operator, SortedKeys, rank_runs};
use std::ptr::null_mut;

const THREADS: u32 = 256;

#[repr(C)]
struct DeviceFeatures {
    offsets: DeviceInts,
    indices: DeviceInts,
    count: usize,
    batch: usize,
}

impl Features<'_> {
    fn device(&self) -> DeviceFeatures {
        let offsets = self.offsets.device();
        let indices = self.indices.device();
        DeviceFeatures { offsets, indices, count: self.count, batch: self.batch }
    }
}

#[repr(C)]
struct IdRanges {
    features: DeviceFeatures,
    id_ranges: *mut i64,
    splits: usize,
    sizes: *mut u8,
    numbers: *mut u8,
}

#[repr(C)]
struct Unique {
    features: DeviceFeatures,
    plans: *const FeaturePlan,
    pairs: Pairs,
    ranks: *mut i32,
    unique: *mut u8,
    lengths: *mut u8,
    reverse: *mut i64,
    wide_keys: u32,
}

/// The id ranges of a few splits of each feature, and the parameters that refer to them.
fn find_id_ranges(stream: &Stream<'_>, features: &Features<'_>) -> Result<(Tensor, IdRanges)> {
    let splits = (features.indices.len().div_ceil(4096).min(1024) / features.count.max(1)).clamp(1, 128);
    // SAFETY: there is a pair for each block's turn, which it writes. The kernel clamps the offsets.
    unsafe {
        let found = stream.context().uninit(DType::I64, &[features.count, splits, 2])?;
        let params = IdRanges {
            features: features.device(),
            id_ranges: found.data(),
            splits,
            sizes: null_mut(),
            numbers: null_mut(),
        };
        stream.launch_untyped(
            UNIQUE.general(),
            "find_id_ranges",
            Grid::covering(features.count * splits, 1, THREADS),
            &params,
        )?;
        Ok((found, params))
    }
}

pub(super) fn id_ranges(op: &Operator<'_>, features: &Features<'_>) -> Result<Vec<IdRange>> {
    let (found, params) = Stream::run(op, |stream| find_id_ranges(stream, features))?;
    let join = |splits: &[i64]| {
        splits.chunks(2).map(|pair| IdRange { min: pair[0], max: pair[1] }).fold(IdRange::EMPTY, IdRange::union)
    };
    Ok(op.to_vec::<i64>(&found)?.chunks(2 * params.splits).map(join).collect())
}

pub(super) fn hash_sizes(op: &Operator<'_>, features: &Features<'_>) -> Result<Tables> {
    Stream::run(op, |stream| {
        let (_found, params) = find_id_ranges(stream, features)?;
        let dtype = features.indices.dtype();
        // SAFETY: the kernel writes a size for each feature, and one more number.
        unsafe {
            let sizes = op.uninit(dtype, &[features.count])?;
            let numbers = op.uninit(dtype, &[features.count + 1])?;
            let params = IdRanges { sizes: sizes.data(), numbers: numbers.data(), ..params };
            stream.launch_untyped(
                UNIQUE.general(),
                "hash_sizes",
                Grid::covering(features.count, 256, THREADS),
                &params,
            )?;
            Ok(Tables { sizes, offsets: numbers })
        }
    })
}

pub(super) fn unique(
    op: &Operator<'_>,
    features: &Features<'_>,
    plans: &[FeaturePlan],
    bits: u32,
) -> Result<Deduplicated> {
    let ids = features.indices.len();
    let bags = features.count * features.batch;
    let key_size = if bits > 32 { 8 } else { 4 };
    let grid = Grid::covering(ids.max(bags), 512, THREADS);
    // SAFETY: the scratch memory has a key and a position for each id, and each kernel reads what an earlier one wrote.
    // There is a feature if there is an id, the positions are a permutation, and no rank is above the last.
    Stream::run(op, |stream| unsafe {
        let plans = stream.upload(plans)?;
        let scratch = stream.scratch(ids * (key_size + 4))?;
        let sorted = Pairs { keys: scratch.data(), values: scratch.data::<u8>().add(ids * key_size).cast() };
        let lengths = op.uninit(features.offsets.dtype(), &[bags])?;
        let reverse = op.uninit(DType::I64, &[ids])?;
        let sort = Sort::new(stream, sorted, ids, bits)?;
        let mut params = Unique {
            features: features.device(),
            plans: plans.data(),
            pairs: sort.input(),
            ranks: null_mut(),
            unique: null_mut(),
            lengths: lengths.data(),
            reverse: reverse.data(),
            wide_keys: (bits > 32).into(),
        };
        stream.launch_untyped(UNIQUE.general(), "make_keys", grid, &params)?;
        sort.run(stream)?;
        params.pairs = sorted;
        let ranks = rank_runs(op, stream, SortedKeys::new(sorted.keys, ids, bits > 32))?;
        let count = Ints::new(op, "indices", ranks.view())?.read(op, ids)? as usize;
        let unique = op.uninit(features.indices.dtype(), &[count])?;
        params.ranks = ranks.data();
        params.unique = unique.data();
        stream.launch_untyped(UNIQUE.general(), "scatter_unique", grid, &params)?;
        Ok(Deduplicated { lengths, indices: unique, reverse_indices: reverse })
    })
}
