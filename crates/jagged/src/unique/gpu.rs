//! Launches `unique.cu`. `cpu.rs` says what each function returns.

use super::{Features, Plan};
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
struct Extremes {
    features: DeviceFeatures,
    extremes: *mut i64,
    shares: usize,
    sizes: *mut u8,
    numbers: *mut u8,
}

#[repr(C)]
struct Unique {
    features: DeviceFeatures,
    plans: *const Plan,
    pairs: Pairs,
    ranks: *mut i32,
    unique: *mut u8,
    lengths: *mut u8,
    reverse: *mut i64,
    wide_keys: u32,
}

/// The extremes of a few shares of each feature, and the parameters that refer to them.
fn find_extremes(stream: &Stream<'_>, features: &Features<'_>) -> Result<(Tensor, Extremes)> {
    let shares = (features.indices.len().div_ceil(4096).min(1024) / features.count.max(1)).clamp(1, 128);
    // SAFETY: there is a pair for each block's turn, which it writes. The kernel clamps the offsets.
    unsafe {
        let found = stream.context().uninit(DType::I64, &[features.count, shares, 2])?;
        let params = Extremes {
            features: features.device(),
            extremes: found.data(),
            shares,
            sizes: null_mut(),
            numbers: null_mut(),
        };
        stream.launch_untyped(
            UNIQUE.general(),
            "find_extremes",
            Grid::covering(features.count * shares, 1, THREADS),
            &params,
        )?;
        Ok((found, params))
    }
}

pub(super) fn extremes(op: &Operator<'_>, features: &Features<'_>) -> Result<Vec<[i64; 2]>> {
    let (found, params) = Stream::run(op, |stream| find_extremes(stream, features))?;
    let join = |shares: &[i64]| {
        shares.chunks(2).fold([i64::MAX, i64::MIN], |all, own| [all[0].min(own[0]), all[1].max(own[1])])
    };
    Ok(op.to_vec::<i64>(&found)?.chunks(2 * params.shares).map(join).collect())
}

pub(super) fn hash_sizes(op: &Operator<'_>, features: &Features<'_>) -> Result<[Tensor; 2]> {
    Stream::run(op, |stream| {
        let (_found, params) = find_extremes(stream, features)?;
        let dtype = features.indices.dtype();
        // SAFETY: the kernel writes a size for each feature, and one more number.
        unsafe {
            let sizes = op.uninit(dtype, &[features.count])?;
            let numbers = op.uninit(dtype, &[features.count + 1])?;
            let params = Extremes { sizes: sizes.data(), numbers: numbers.data(), ..params };
            stream.launch_untyped(
                UNIQUE.general(),
                "hash_sizes",
                Grid::covering(features.count, 256, THREADS),
                &params,
            )?;
            Ok([sizes, numbers])
        }
    })
}

pub(super) fn unique(op: &Operator<'_>, features: &Features<'_>, plans: &[Plan], bits: u32) -> Result<[Tensor; 3]> {
    let ids = features.indices.len();
    let bags = features.count * features.batch;
    let key_size = if bits > 32 { 8 } else { 4 };
    let grid = Grid::covering(ids.max(bags), 512, THREADS);
    // SAFETY: the scratch memory has a key and a place for each id, and each kernel reads what an earlier one wrote.
    // There is a feature if there is an id, the places are a permutation, and no rank is above the last.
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
        (params.ranks, params.unique) = (ranks.data(), unique.data());
        stream.launch_untyped(UNIQUE.general(), "spread_unique", grid, &params)?;
        Ok([lengths, unique, reverse])
    })
}
