//! Launches `unique.cu`.

use super::{Deduplicated, FeaturePlan, Features, IdRange, Survey, Tables};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_gpu::{Pairs, Sort, Stream, grid_stride_blocks};
use fbgemm_segments::{DeviceInts, Ints, Operator, SortedKeys, rank_runs};
use std::ffi::c_void;
use std::ptr::null_mut;

const THREADS: u32 = 256;

#[derive(Kernel)]
#[kernel(file = "unique.cu", constants(THREADS))]
#[entry(find_id_ranges(IdRangesParams), threads = THREADS)]
#[entry(hash_sizes(IdRangesParams), threads = THREADS)]
#[entry(make_keys(UniqueParams), threads = THREADS)]
#[entry(scatter_unique(UniqueParams), threads = THREADS)]
struct UniqueKernel;

#[repr(C)]
#[derive(DeviceType)]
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
#[derive(DeviceType)]
struct IdRangesParams {
    features: DeviceFeatures,
    /// `[feature][split]`
    id_ranges: *mut IdRange,
    /// The blocks that share a feature.
    splits: usize,
    /// The two lists of [`Tables`], in the type of the ids.
    sizes: *mut c_void,
    table_offsets: *mut c_void,
    /// Lists that are copied after the ranges, as `i64`, so that the host waits once for all.
    first_copied: DeviceInts,
    second_copied: DeviceInts,
}

#[repr(C)]
#[derive(DeviceType)]
struct UniqueParams {
    features: DeviceFeatures,
    plans: *const FeaturePlan,
    /// Each id's key, and its position in the batch.
    pairs: Pairs,
    /// How many runs of equal keys start before each sorted key.
    ranks: *mut i32,
    unique: *mut c_void,
    lengths: *mut c_void,
    reverse: *mut i64,
    wide_keys: u32,
}

/// The id ranges of a few splits of each feature, and the parameters that refer to them.
fn find_id_ranges(
    stream: &Stream<'_>,
    features: &Features<'_>,
    copied: [DeviceInts; 2],
) -> Result<(Tensor, IdRangesParams)> {
    let splits = (features.indices.len().div_ceil(4096).min(1024) / features.count.max(1)).clamp(1, 128);
    // SAFETY: there is a pair for each block's turn and a word for each copied element, which it writes. The kernel clamps the offsets.
    unsafe {
        let found =
            stream.context().uninit(DType::I64, &[2 * features.count * splits + copied[0].len + copied[1].len])?;
        let params = IdRangesParams {
            features: features.device(),
            id_ranges: found.data(),
            splits,
            sizes: null_mut(),
            table_offsets: null_mut(),
            first_copied: copied[0],
            second_copied: copied[1],
        };
        stream.launch(UniqueKernel.find_id_ranges(), grid_stride_blocks(features.count * splits, 1), &params)?;
        Ok((found, params))
    }
}

pub(super) fn survey(
    op: &Operator<'_>,
    features: &Features<'_>,
    tables: &Ints<'_>,
    bases: &Ints<'_>,
) -> Result<Survey> {
    let (found, params) =
        Stream::run(op, |stream| find_id_ranges(stream, features, [tables.device(), bases.device()]))?;
    let join = |splits: &[i64]| {
        splits.chunks(2).map(|pair| IdRange { min: pair[0], max: pair[1] }).fold(IdRange::EMPTY, IdRange::union)
    };
    let mut words = op.to_vec::<i64>(&found)?;
    let bases = words.split_off(words.len() - bases.len());
    let tables = words.split_off(words.len() - tables.len());
    Ok(Survey { id_ranges: words.chunks(2 * params.splits).map(join).collect(), tables, bases })
}

pub(super) fn hash_sizes(op: &Operator<'_>, features: &Features<'_>) -> Result<Tables> {
    Stream::run(op, |stream| {
        let (_found, params) = find_id_ranges(stream, features, [DeviceInts::NONE; 2])?;
        let dtype = features.indices.dtype();
        // SAFETY: the kernel writes a size for each feature, and one more number.
        unsafe {
            let sizes = op.uninit(dtype, &[features.count])?;
            let table_offsets = op.uninit(dtype, &[features.count + 1])?;
            let params = IdRangesParams { sizes: sizes.data(), table_offsets: table_offsets.data(), ..params };
            stream.launch(UniqueKernel.hash_sizes(), grid_stride_blocks(features.count, THREADS as usize), &params)?;
            Ok(Tables { sizes, offsets: table_offsets })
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
    let blocks = grid_stride_blocks(ids.max(bags), 2 * THREADS as usize);
    // SAFETY: the scratch memory has a key and a position for each id, and each kernel reads what an earlier one wrote.
    // There is a feature if there is an id, the positions are a permutation, and no rank is above the last.
    Stream::run(op, |stream| unsafe {
        let plans = stream.upload(plans)?;
        let scratch = stream.scratch(ids * (key_size + 4))?;
        let sorted = Pairs { keys: scratch.data(), values: scratch.data::<u8>().add(ids * key_size).cast() };
        let lengths = op.uninit(features.offsets.dtype(), &[bags])?;
        let reverse = op.uninit(DType::I64, &[ids])?;
        let sort = Sort::new(stream, sorted, ids, bits)?;
        let mut params = UniqueParams {
            features: features.device(),
            plans: plans.data(),
            pairs: sort.input(),
            ranks: null_mut(),
            unique: null_mut(),
            lengths: lengths.data(),
            reverse: reverse.data(),
            wide_keys: (bits > 32).into(),
        };
        stream.launch(UniqueKernel.make_keys(), blocks, &params)?;
        sort.run(stream)?;
        params.pairs = sorted;
        let ranks = rank_runs(op, stream, SortedKeys::new(sorted.keys, ids, bits > 32))?;
        let count = Ints::new(op, "indices", ranks.view())?.read(op, ids)? as usize;
        let unique = op.uninit(features.indices.dtype(), &[count])?;
        params.ranks = ranks.data();
        params.unique = unique.data();
        stream.launch(UniqueKernel.scatter_unique(), blocks, &params)?;
        Ok(Deduplicated { lengths, indices: unique, reverse_indices: reverse })
    })
}
