//! The order in which an update's tiles run, which changes no result.
//!
//! Each hot row reads its feature's gradient from the first sample to the last. Where that gradient outgrows L2, tiles
//! in the order of their rows would fetch it once for each such row, so they go in the order of their samples.

use super::Update;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::{Pairs, Sort, Stream, grid_stride_blocks};
use fbgemm_tbe_common::Pooling;
use fbgemm_tbe_common::internal::saved::SavedParams;

const THREADS: u32 = 256;
/// A feature's gradient stays in L2 if it is smaller than this for each SM.
const CACHED_BYTES_PER_SM: usize = 128 << 10;
const KEY_BITS: u32 = 18;

#[derive(Kernel)]
#[kernel(file = "order.cu", constants(THREADS))]
#[entry(tbe_tile_keys(TileKeysParams), threads = THREADS)]
struct TileKeysKernel;

#[repr(C)]
#[derive(DeviceType)]
struct TileKeysParams {
    saved: SavedParams,
    keys: *mut u32,
    tile_ids: *mut u32,
    tile_size: u32,
    tiles: u32,
    /// What brings a position down to `KEY_BITS` bits.
    shift: u32,
    max_key: u32,
}

/// Memory that starts with the id of each block's tile, if another order than the tiles' own pays.
pub(super) fn tile_order(
    stream: &Stream<'_>,
    update: &Update<'_>,
    tile_size: usize,
    tiles: usize,
) -> Result<Option<Tensor>> {
    let plan = update.plan;
    let gradient = update.gradient.view();
    let layout = update.saved.layout();
    let feature_bytes = gradient.len() * gradient.dtype().size() / plan.feature_count();
    let is_reread = plan.pooling() != Pooling::None && layout.lookups * plan.max_dim() > 2 * gradient.len();
    if !is_reread || feature_bytes < CACHED_BYTES_PER_SM * stream.info().num_sms {
        return Ok(None);
    }
    // SAFETY: the kernel writes a pair for each tile, and the sort puts them in the two halves of this memory.
    unsafe {
        let sorted = stream.scratch(8 * tiles)?;
        let result = Pairs { values: sorted.data(), keys: sorted.data::<u8>().wrapping_add(4 * tiles) };
        let sort = Sort::new(stream, result, tiles, KEY_BITS)?;
        let params = TileKeysParams {
            saved: update.saved.on_device(),
            keys: sort.input().keys.cast(),
            tile_ids: sort.input().values,
            tile_size: tile_size as u32,
            tiles: tiles as u32,
            shift: (layout.gradient_rows >> KEY_BITS).checked_ilog2().map_or(0, |log| log + 1),
            max_key: (1 << KEY_BITS) - 1,
        };
        stream.launch(TileKeysKernel.tbe_tile_keys(), grid_stride_blocks(tiles, THREADS as usize), &params)?;
        sort.run(stream)?;
        Ok(Some(sorted))
    }
}
