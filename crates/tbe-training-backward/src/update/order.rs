//! The order in which an update's tiles run, which changes no result.
//!
//! Each hot row sweeps its feature's gradient from the first sample to the last. Where that gradient outgrows the cache,
//! tiles in the order of their rows would fetch it once for each such row, so they go in the order of their samples.

use super::Update;
use crate::kernels::ORDER;
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::{Grid, Pairs, Sort, Stream};
use fbgemm_tbe_common::Pooling;
use fbgemm_tbe_common::internal::saved::SavedParams;

/// A feature's gradient stays in the cache if it is smaller than this for each multiprocessor.
const CACHED_BYTES_PER_PROCESSOR: usize = 128 << 10;
const KEY_BITS: u32 = 18;

#[repr(C)]
struct Params {
    saved: SavedParams,
    input: Pairs,
    tile: u32,
    tiles: u32,
    shift: u32,
    largest: u32,
}

/// Memory that starts with the number of each block's tile, if another order than the tiles' own pays.
pub(super) fn tile_order(
    stream: &Stream<'_>,
    update: &Update<'_>,
    tile: usize,
    tiles: usize,
) -> Result<Option<Tensor>> {
    let plan = update.plan;
    let gradient = update.gradient.view();
    let layout = update.saved.layout();
    let of_feature = gradient.len() * gradient.dtype().size() / plan.feature_count();
    let is_reread = plan.pooling() != Pooling::None && layout.lookups * plan.max_dim() > 2 * gradient.len();
    if !is_reread || of_feature < CACHED_BYTES_PER_PROCESSOR * stream.info().num_sms {
        return Ok(None);
    }
    // SAFETY: the kernel writes a pair for each tile, and the sort puts them in the two halves of this memory.
    unsafe {
        let sorted = stream.scratch(8 * tiles)?;
        let result = Pairs { values: sorted.data(), keys: sorted.data::<u8>().wrapping_add(4 * tiles) };
        let sort = Sort::new(stream, result, tiles, KEY_BITS)?;
        let shift = (layout.sources >> KEY_BITS).checked_ilog2().map_or(0, |log| log + 1);
        let saved = update.saved.on_device();
        let input = sort.input();
        let largest = (1 << KEY_BITS) - 1;
        let params = Params { saved, input, tile: tile as u32, tiles: tiles as u32, shift, largest };
        stream.launch_untyped(ORDER.general(), "tbe_tile_keys", Grid::covering(tiles, 256, 256), &params)?;
        sort.run(stream).map(|()| Some(sorted))
    }
}
