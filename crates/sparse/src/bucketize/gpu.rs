//! Launches `bucketize.cu`.

use super::{Deal, Outputs};
use crate::kernels::BUCKETIZE;
use crate::launch::THREADS;
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_gpu::{FaultSink, Stream};
use fbgemm_segments::check::gpu::{checks, name_id};
use fbgemm_segments::{DeviceInts, Ints, Operator, ScanKind, Tiles, cumsum, vector_bytes};

/// As in `bucketize.cu`.
const SHARED_BUCKETS: usize = 256;
const BLOCKS_PER_SM: usize = 4;

#[repr(C)]
struct Features {
    block_sizes: DeviceInts,
    blocks: DeviceInts,
    first_bags: DeviceInts,
    borders: *mut DeviceInts,
    keep_ids_of: *const u8,
    batch_size: usize,
    count: u32,
    buckets: u32,
    keep_ids: u32,
    bags_name: u32,
}

#[repr(C)]
struct Params {
    checks: FaultSink,
    tiles: Tiles,
    features: Features,
    ids: DeviceInts,
    expected: DeviceInts,
    outputs: Outputs,
    lengths: *mut u8,
    counters: *mut u64,
    wide_lengths: u32,
    weight_unit: u32,
}

pub(super) fn run(op: &Operator<'_>, deal: &Deal<'_>) -> Result<()> {
    let features = deal.features;
    let outputs = deal.outputs;
    Stream::run(op, |stream| {
        let words = |list: DeviceInts| {
            [list.data.addr() as u64, list.len as u64, u64::from(list.name) << 32 | u64::from(list.wide)]
        };
        let borders: Vec<_> = features.borders.iter().map(|list| words(list.device())).collect();
        let borders = (!borders.is_empty()).then(|| stream.upload(&borders)).transpose()?;
        let (tiles, grid) = Tiles::new(stream, deal.offsets, deal.bags, deal.size, 1, BLOCKS_PER_SM);
        let shape = [features.buckets.saturating_mul(tiles.count() * (THREADS / stream.info().warp))];
        let counts = if features.buckets > SHARED_BUCKETS {
            op.zeros(DType::I64, &shape)?
        } else {
            // SAFETY: unless the first kernel adds to the counters, it writes them all.
            unsafe { op.uninit(DType::I64, &shape)? }
        };
        let mut params = Params {
            checks: checks(op, stream),
            tiles,
            features: Features {
                block_sizes: DeviceInts::or_none(features.block_sizes.as_ref()),
                blocks: DeviceInts::or_none(features.blocks.as_ref()),
                first_bags: DeviceInts::or_none(features.first_bags.as_ref()),
                borders: borders.as_ref().map_or(std::ptr::null_mut(), Tensor::data),
                keep_ids_of: features.keep_ids_of.as_ref().map_or(std::ptr::null(), |flags| flags.view().as_ptr()),
                batch_size: deal.bags / features.count,
                count: features.count as u32,
                buckets: features.buckets as u32,
                keep_ids: features.keep_ids.into(),
                bags_name: name_id("len(lengths)"),
            },
            ids: deal.ids.device(),
            expected: DeviceInts::or_none(deal.expected),
            outputs,
            lengths: deal.lengths.data(),
            counters: counts.data(),
            wide_lengths: u32::from(deal.lengths.dtype() == DType::I64),
            weight_unit: vector_bytes(&[outputs.weight_bytes, outputs.given_weights.addr()]) as u32,
        };
        // SAFETY: tiles give only ids and bags that exist, every route ends in a bucket, there is a counter for each
        // bucket and warp of a tile, and the second kernel checks each place that it writes.
        unsafe {
            stream.launch_untyped(BUCKETIZE.general(), "count_buckets", grid, &params)?;
            let starts = cumsum(op, &Ints::owned(op, "counts", counts)?, 1, ScanKind::Exclusive, &shape)?;
            params.counters = starts.data();
            stream.launch_untyped(BUCKETIZE.general(), "fill_buckets", grid, &params)
        }
    })
}
