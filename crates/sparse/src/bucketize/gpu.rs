//! Launches `bucketize.cu`.

use super::{Job, Outputs};
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks, name_id};
use fbgemm_segments::{DeviceInts, Ints, Operator, ScanKind, TILE_THREADS as THREADS, Tiles, cumsum, vector_bytes};
use std::ptr::null;

/// The buckets that have counters in shared memory.
const SHARED_BUCKETS: usize = THREADS;
/// The new lengths that a tile counts in shared memory.
const SHARED_LENGTHS: usize = 4096;
/// The ids that a block puts in order.
const PART: usize = 8 * THREADS;
/// The size of what one kernel tells the next about a feature or a part.
const RECORD_WORDS: usize = 3;

header!("route.cuh", types(DeviceFeatures));

#[derive(Kernel)]
#[kernel(file = "bucketize.cu", constants(THREADS, SHARED_BUCKETS, SHARED_LENGTHS, PART, RECORD_WORDS))]
#[entry(prepare_buckets(BucketizeParams), threads = THREADS)]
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
    /// `[bucket][part]`: the ids that go there, and after the prefix sum where the first of them goes.
    counters: *mut u64,
    feature_records: *mut u64,
    part_records: *mut u64,
    /// Whether any chunk of bags is longer than a tile.
    has_spills: *mut u64,
    parts: usize,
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
        let has_few_buckets = features.buckets <= SHARED_BUCKETS;
        let tile_bags = if has_few_buckets { SHARED_LENGTHS / features.buckets } else { usize::MAX };
        let tiles = Tiles::new(stream, job.offsets, job.bags, job.size, 1, tile_bags);
        let parts = job.ids.len().div_ceil(PART);
        let counters = features.buckets.saturating_mul(parts);
        let feature_words = features.count * RECORD_WORDS;
        let part_words = parts * RECORD_WORDS;
        // SAFETY: each kernel reads only what an earlier one wrote.
        let scratch = unsafe { op.uninit(DType::I64, &[counters.saturating_add(feature_words + part_words + 1)])? };
        let after_counters = |words: usize| scratch.data::<u64>().wrapping_add(counters + words);
        let counts = Ints::new(op, "counts", scratch.view().narrow(0, 0, counters)?)?;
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
            counters: scratch.data(),
            feature_records: after_counters(0),
            part_records: after_counters(feature_words),
            has_spills: after_counters(feature_words + part_words),
            parts,
            wide_lengths: u32::from(job.lengths.dtype() == DType::I64),
            weight_vector_bytes: vector_bytes(&[outputs.weight_bytes, outputs.input_weights.addr()]) as u32,
        };
        // SAFETY: tiles give only ids and bags that exist, every route ends in a bucket, there is a counter for each
        // bucket and part, and the last kernel checks each position that it writes. Every new length is either zeroed
        // here or stored by the tile at the start of its chunk.
        unsafe {
            if !has_few_buckets {
                stream.zero(params.lengths, job.lengths.view().len() * job.lengths.dtype().size())?;
            }
            let blocks = grid_stride_blocks(features.count.max(counters / 4), THREADS);
            stream.launch(BucketizeKernel.prepare_buckets(), blocks, &params)?;
            for tiles in tiles.starts_and_spills() {
                params.tiles = tiles;
                stream.launch(BucketizeKernel.count_buckets(), tiles.blocks(), &params)?;
            }
            let starts = cumsum(op, &counts, 1, ScanKind::Exclusive, &[counters])?;
            params.counters = starts.data();
            stream.launch(BucketizeKernel.fill_buckets(), grid_stride_blocks(parts, 1), &params)
        }
    })
}
