//! Launches `bucketize.cu`.

use super::{Job, Outputs};
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::Stream;
use fbgemm_segments::check::gpu::{Checks, checks, name_id};
use fbgemm_segments::{DeviceInts, Ints, Operator, ScanKind, TILE_THREADS as THREADS, Tiles, cumsum, vector_bytes};
use std::ptr::null;

/// The buckets that have counters in shared memory.
const SHARED_BUCKETS: usize = 256;
const BLOCKS_PER_SM: usize = 4;

header!("route.cuh", types(DeviceFeatures));

#[derive(Kernel)]
#[kernel(file = "bucketize.cu", constants(THREADS, SHARED_BUCKETS, BLOCKS_PER_SM))]
#[entry(count_buckets(BucketizeParams), threads = THREADS)]
#[entry(fill_buckets(BucketizeParams), threads = THREADS)]
struct BucketizeKernel;

#[repr(C)]
#[derive(DeviceType)]
struct DeviceFeatures {
    block_sizes: DeviceInts,
    blocks: DeviceInts,
    first_bags: DeviceInts,
    borders: *const DeviceInts,
    keep_ids_of: *const u8,
    batch_size: usize,
    count: u32,
    buckets: u32,
    keep_ids: u32,
    bags_name: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct BucketizeParams {
    checks: Checks,
    tiles: Tiles,
    features: DeviceFeatures,
    ids: DeviceInts,
    expected: DeviceInts,
    outputs: Outputs,
    lengths: *mut u8,
    /// `[bucket][tile][warp]`
    counters: *mut u64,
    wide_lengths: u32,
    weight_vector_bytes: u32,
}

/// A list as plain words, which can be uploaded.
fn words_of(list: &Ints<'_>) -> [u64; 3] {
    // SAFETY: the struct is a pointer and three integers without padding, and `transmute` checks its size.
    unsafe { std::mem::transmute(list.device()) }
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let features = job.features;
    let outputs = job.outputs;
    Stream::run(op, |stream| {
        let borders: Vec<_> = features.borders.iter().map(words_of).collect();
        let borders = (!borders.is_empty()).then(|| stream.upload(&borders)).transpose()?;
        let tiles = Tiles::new(stream, job.offsets, job.bags, job.size, 1, BLOCKS_PER_SM);
        let shape = [features.buckets.saturating_mul(tiles.count() * (THREADS / stream.info().warp))];
        let counts = if features.buckets > SHARED_BUCKETS {
            op.zeros(DType::I64, &shape)?
        } else {
            // SAFETY: unless the first kernel adds to the counters, it writes them all.
            unsafe { op.uninit(DType::I64, &shape)? }
        };
        let mut params = BucketizeParams {
            checks: checks(op, stream),
            tiles,
            features: DeviceFeatures {
                block_sizes: DeviceInts::or_none(features.block_sizes.as_ref()),
                blocks: DeviceInts::or_none(features.blocks.as_ref()),
                first_bags: DeviceInts::or_none(features.first_bags.as_ref()),
                borders: borders.as_ref().map_or(null(), |borders| borders.data::<DeviceInts>().cast_const()),
                keep_ids_of: features.keep_ids_of.as_ref().map_or(null(), |flags| flags.view().as_ptr()),
                batch_size: job.bags / features.count,
                count: features.count as u32,
                buckets: features.buckets as u32,
                keep_ids: features.keep_ids.into(),
                bags_name: name_id("len(lengths)"),
            },
            ids: job.ids.device(),
            expected: DeviceInts::or_none(job.expected),
            outputs,
            lengths: job.lengths.data(),
            counters: counts.data(),
            wide_lengths: u32::from(job.lengths.dtype() == DType::I64),
            weight_vector_bytes: vector_bytes(&[outputs.weight_bytes, outputs.input_weights.addr()]) as u32,
        };
        // SAFETY: tiles give only ids and bags that exist, every route ends in a bucket, there is a counter for each
        // bucket and warp of a tile, and the second kernel checks each position that it writes.
        unsafe {
            stream.launch(BucketizeKernel.count_buckets(), tiles.blocks(), &params)?;
            let starts = cumsum(op, &Ints::owned(op, "counts", counts)?, 1, ScanKind::Exclusive, &shape)?;
            params.counters = starts.data();
            stream.launch(BucketizeKernel.fill_buckets(), tiles.blocks(), &params)
        }
    })
}
