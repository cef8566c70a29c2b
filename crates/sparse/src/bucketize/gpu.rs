//! Launches `bucketize.cu`.

use super::{Job, Outputs};
use crate::launch::THREADS;
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks, name_id};
use fbgemm_segments::{DeviceInts, Ints, Operator, ScanKind, cumsum, vector_bytes};
use std::ptr::{null, null_mut};

/// The buckets that have counters in shared memory.
const SHARED_BUCKETS: usize = THREADS;
/// The ids that a block puts in order.
const PART: usize = 8 * THREADS;
/// The buckets whose counts a thread has at once.
const OCTET: usize = 8;
/// The size of what the first kernel tells the others about a part.
const RECORD_WORDS: usize = 6;
/// The size of a part's ranks for one octet.
const RANK_WORDS: usize = PART / 8;

header!("route.cuh", types(DeviceFeatures));

#[derive(Kernel)]
#[kernel(file = "bucketize.cu", constants(THREADS, SHARED_BUCKETS, PART, OCTET, RECORD_WORDS, RANK_WORDS))]
#[entry(prepare_buckets(BucketizeParams), threads = THREADS)]
#[entry(rank_buckets(BucketizeParams), threads = THREADS)]
#[entry(write_lengths(BucketizeParams), threads = THREADS)]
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
    features: DeviceFeatures,
    ids: DeviceInts,
    expected: DeviceInts,
    outputs: Outputs,
    lengths: *mut u8,
    /// `[bucket][part]`: the ids that go there, and after the prefix sum where the first of them goes.
    counters: *mut u64,
    part_records: *mut u64,
    /// `[part][octet]`. It is null if the lengths are counted instead.
    ranks: *mut u64,
    /// Of the bags, with the closing one. After bad lengths they can exceed the ids.
    offsets: *const u64,
    bags: usize,
    parts: usize,
    octets: u32,
    /// At least those of an octet.
    bucket_bits: u32,
    size_name: u32,
    wide_lengths: u32,
    weight_vector_bytes: u32,
}

/// A list as plain words, which can be uploaded.
fn words_of(list: &Ints<'_>) -> [u64; 3] {
    // SAFETY: the struct is a pointer and three integers without padding, and `transmute` checks its size.
    unsafe { std::mem::transmute(list.device()) }
}

/// The size of all ranks, or none if they would outgrow both 64-bit ids and twice the new lengths.
fn rank_words(job: &Job<'_>, parts: usize, octets: usize) -> usize {
    let words = parts.saturating_mul(octets * RANK_WORDS);
    if words <= job.lengths.view().len().max(parts * PART) { words } else { 0 }
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let features = job.features;
    let outputs = job.outputs;
    Stream::run(op, |stream| {
        let borders: Vec<_> = features.borders.iter().map(words_of).collect();
        let borders = (!borders.is_empty()).then(|| stream.upload(&borders)).transpose()?;
        let parts = job.ids.len().div_ceil(PART);
        let octets = features.buckets.div_ceil(OCTET);
        let rank_words = rank_words(job, parts, octets);
        let record_words = parts * RECORD_WORDS;
        let counters = features.buckets.saturating_mul(parts);
        // SAFETY: each kernel reads only what an earlier one wrote.
        let scratch = unsafe { op.uninit(DType::I64, &[counters.saturating_add(rank_words + record_words)])? };
        let counts = Ints::new(op, "counts", scratch.view().narrow(0, rank_words + record_words, counters)?)?;
        let mut params = BucketizeParams {
            checks: checks(op, stream),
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
            counters: scratch.data::<u64>().wrapping_add(rank_words + record_words),
            part_records: scratch.data::<u64>().wrapping_add(rank_words),
            ranks: if rank_words > 0 { scratch.data() } else { null_mut() },
            offsets: job.offsets.view().as_ptr().cast(),
            bags: job.bags,
            parts,
            octets: octets as u32,
            bucket_bits: (octets * OCTET).next_power_of_two().ilog2(),
            size_name: name_id(job.size.name),
            wide_lengths: u32::from(job.lengths.dtype() == DType::I64),
            weight_vector_bytes: vector_bytes(&[outputs.weight_bytes, outputs.input_weights.addr()]) as u32,
        };
        // SAFETY: the kernels clamp the offsets, which are `i64`, to the ids. Every route ends in a bucket, there is a
        // counter for each bucket and part, and the last kernel checks each position that it writes. Each kernel waits
        // for the one before it.
        let launch = |entry, blocks, params: &BucketizeParams| unsafe { stream.launch_pdl(entry, blocks, 0, params) };
        let cleared = if rank_words > 0 { 0 } else { counters / 4 };
        let threads = features.count.max(parts * stream.info().warp).max(cleared);
        launch(BucketizeKernel.prepare_buckets(), grid_stride_blocks(threads, THREADS), &params)?;
        if rank_words > 0 {
            launch(BucketizeKernel.rank_buckets(), parts, &params)?;
        } else {
            // SAFETY: that is the tensor's size.
            unsafe { stream.zero(params.lengths, job.lengths.view().len() * job.lengths.dtype().size())? };
            launch(BucketizeKernel.count_buckets(), parts, &params)?;
        }
        let starts = cumsum(op, &counts, 1, ScanKind::Exclusive, &[counters])?;
        params.counters = starts.data();
        if rank_words > 0 {
            launch(
                BucketizeKernel.write_lengths(),
                grid_stride_blocks(job.bags.div_ceil(THREADS) * octets, 1),
                &params,
            )?;
        }
        launch(BucketizeKernel.fill_buckets(), parts.max(1), &params)
    })
}
