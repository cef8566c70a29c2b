//! The launcher of `update.cu`.

use super::order::tile_order;
use super::{NAME, Update};
use crate::Slot;
use crate::gradient::GradientParams;
use crate::kernels::UPDATE;
use crate::progress::describe_skipped;
use crate::rules::Settings;
use crate::state::Pointers;
use fbgemm_core::internal::backend::ALIGNMENT;
use fbgemm_core::{Context, Result};
use fbgemm_gpu::{FaultSink, Grid, Stream};
use fbgemm_tbe_common::Plan;
use fbgemm_tbe_common::internal::TableLayout;
use fbgemm_tbe_common::internal::saved::SavedParams;

const THREADS: u32 = 128;
const TEAMS: usize = 16;

/// `Update` in `update.cuh`.
#[repr(C)]
struct Params {
    saved: SavedParams,
    gradient: GradientParams,
    state: Pointers,
    settings: Settings,
    tables: *const TableLayout,
    heads: *mut f32,
    tails: *mut f32,
    skipped: *mut u32,
    totals: *mut u8,
    sink: FaultSink,
    tile_order: *const u32,
    table_count: u32,
    tile: u32,
    tiles: u32,
    partial_stride: u32,
    table_type: u32,
    gradient_type: u32,
    rule: u32,
    aligned: u32,
}

/// The lookups per block. Smaller tiles fill the GPU sooner, and larger ones leave fewer partial sums. This fixes
/// the order of sums, so it depends on the batch alone and not on the GPU.
fn tile_size(lookups: usize) -> usize {
    if lookups < 1 << 19 { 128 } else { 256 }
}

/// The constants `SHAPES` and `WIDTH`.
fn shapes(plan: &Plan) -> [u32; 2] {
    let dims = plan.tables().iter().map(|table| table.dim);
    let widest = plan.max_dim();
    let shapes = dims.clone().fold(0, |shapes, dim| shapes | dim.div_ceil(512).next_power_of_two().min(4));
    [shapes as u32, if dims.min() == Some(widest) { widest as u32 } else { 0 }]
}

pub(super) fn run(context: &Context, update: &Update<'_>) -> Result<()> {
    Stream::run(context, |stream| {
        let plan = update.plan;
        let state = update.state;
        let gradient = update.gradient.params();
        let tables = plan.device_layouts(stream)?;
        let shapes = shapes(plan);
        let tile = tile_size(update.saved.layout().lookups);
        let tiles = update.saved.layout().lookups.div_ceil(tile).max(1);
        let partial_stride = plan.max_dim().next_multiple_of(4);
        // SAFETY: only kernels see the scratch memory.
        let scratch = unsafe { stream.scratch(ALIGNMENT + 4 * tiles * (2 * partial_stride + 1))? };
        let heads = scratch.data::<f32>().wrapping_byte_add(ALIGNMENT);
        let order = tile_order(stream, update, tile, tiles)?;

        let aligned = state.rows.is_aligned(plan)
            && state.slots[..update.rule.element_states()].iter().all(|slot| slot.is_aligned(plan))
            && gradient.stride.is_multiple_of(4)
            && gradient.data.addr().is_multiple_of(ALIGNMENT);
        let params = Params {
            saved: update.saved.on_device(),
            gradient,
            state,
            settings: update.settings,
            tables,
            heads,
            tails: heads.wrapping_add(tiles * partial_stride),
            skipped: heads.wrapping_add(2 * tiles * partial_stride).cast(),
            totals: scratch.data(),
            sink: stream.fault_sink(NAME, describe_skipped, false),
            tile_order: order.as_ref().map_or(std::ptr::null(), |order| order.data()),
            table_count: plan.tables().len() as u32,
            tile: tile as u32,
            tiles: tiles as u32,
            partial_stride: partial_stride as u32,
            table_type: plan.table_dtype() as u32,
            gradient_type: update.gradient.dtype() as u32,
            rule: update.rule as u32,
            aligned: aligned.into(),
        };
        let plain = state.row_ids.is_null()
            && !state.slot(Slot::PrevIter).exists()
            && !state.slot(Slot::RowCounter).exists()
            && !update.settings.shrinks_rows();
        let flat = state.rows.is_flat() && state.slots.iter().all(|slot| slot.is_flat());
        let kernel = UPDATE.with(&[
            params.table_type,
            params.gradient_type,
            params.rule,
            plain.into(),
            params.aligned,
            (!flat).into(),
            shapes[0],
            shapes[1],
        ]);
        // SAFETY: the kernels check each key, pick and source against the lengths here, the state has the plan's
        // sizes, and the scratch memory has two partial sums and a count per tile.
        unsafe {
            stream.launch_untyped(kernel, "tbe_update", Grid { blocks: tiles, threads: THREADS }, &params)?;
            stream.launch_untyped(
                kernel,
                "tbe_join",
                Grid { blocks: tiles.div_ceil(TEAMS), threads: 32 * TEAMS as u32 },
                &params,
            )
        }
    })
}
