//! The launcher of `update.cu`.

use super::order::tile_order;
use super::{NAME, Update};
use crate::gradient::GradientParams;
use crate::optimizers::{OptimizerKind, Settings};
use crate::progress::describe_skipped;
use crate::state::StatePointers;
use crate::{Optimizer, Slot};
use fbgemm_codegen::{DeviceType, FLOATS, Kernel, Target, header};
use fbgemm_core::internal::backend::ALIGNMENT;
use fbgemm_core::{Context, DType, Result};
use fbgemm_gpu::{FaultSink, Scratch, Stream};
use fbgemm_tbe_common::Plan;
use fbgemm_tbe_common::internal::TableLayout;
use fbgemm_tbe_common::internal::saved::SavedParams;

header!("update.cuh");
header!("reduce.cuh", constants(THREADS, MAX_TILE_SIZE, UP_TO_512, UP_TO_1024));
header!("fixup.cuh", constants(FIXUP_GROUPS, FIXUP_LANES, FIXUP_BLOCKS_PER_SM, MAX_FIXUP_TILES));

const THREADS: u32 = 128;
const MAX_TILE_SIZE: usize = 256;
/// A block of the second kernel has this many groups of this many lanes, and looks after this many tiles at most.
const FIXUP_GROUPS: usize = 16;
const FIXUP_LANES: usize = 32;
const MAX_FIXUP_TILES: usize = 256;
const FIXUP_BLOCKS_PER_SM: usize = 2;

/// The ranges of embedding dims that have code of their own. Each begins where the one before ends.
const UP_TO_512: u32 = 1;
const UP_TO_1024: u32 = 2;
const ANY_DIM: u32 = 4;

#[derive(Kernel)]
#[kernel(file = "update.cu", common = common)]
#[entry(tbe_update(UpdateParams), threads = THREADS)]
#[entry(tbe_fixup(UpdateParams), threads = FIXUP_GROUPS * FIXUP_LANES)]
struct UpdateKernel {
    /// A bit for each slot that is BF16.
    #[constant(tested = [0])]
    narrow_slots: Option<u32>,
    #[constant(tested = FLOATS)]
    table_type: Option<DType>,
    #[constant(tested = FLOATS)]
    gradient_type: Option<DType>,
    optimizer: Option<OptimizerKind>,
    /// Whether none of the optimizer's options is in use.
    #[constant(general = false)]
    plain: bool,
    /// Whether every four elements allow a vector access.
    aligned: Option<bool>,
    /// Whether the weights or a slot are not in one buffer.
    addressed: Option<bool>,
    /// Whether keys may have 64 bits.
    #[constant(general = true)]
    wide_keys: bool,
    /// Those that occur, or-ed together.
    #[constant(tested = [UP_TO_512, UP_TO_1024, UP_TO_512 | ANY_DIM], general = ANY_DIM)]
    dim_ranges: u32,
    /// The embedding dim of all tables, or zero if they differ or it is not known.
    #[constant(tested = [0, 128], general = 0)]
    dim: u32,
}

/// SGD, row-wise Adagrad and Adam on each table type with F32 gradients, for multiples of four up to 512, and for an
/// embedding dim of 128.
fn common() -> Vec<UpdateKernel> {
    let mut kernels = Vec::new();
    for table_type in FLOATS {
        for optimizer in [OptimizerKind::Sgd, OptimizerKind::RowwiseAdagrad, OptimizerKind::Adam] {
            kernels.extend([0, 128].map(|dim| UpdateKernel {
                narrow_slots: Some(0),
                table_type: Some(table_type),
                gradient_type: Some(DType::F32),
                optimizer: Some(optimizer),
                plain: true,
                aligned: Some(true),
                addressed: Some(false),
                wide_keys: false,
                dim_ranges: UP_TO_512,
                dim,
            }));
        }
    }
    kernels
}

/// What the blocks of the second kernel add up. The first kernel clears it.
#[repr(C)]
#[derive(DeviceType)]
struct UpdateTotals {
    finished_blocks: u32,
    skipped_rows: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct UpdateParams {
    saved: SavedParams,
    gradient: GradientParams,
    state: StatePointers,
    settings: Settings,
    tables: *const TableLayout,
    /// For each tile, the partial sum of the row that it starts inside.
    heads: *mut f32,
    /// For each tile, the partial sum of the row that it starts and does not end.
    tails: *mut f32,
    /// For each tile, the rows that the first kernel has left as they were.
    skipped: *mut u32,
    totals: *mut UpdateTotals,
    sink: FaultSink,
    /// See `order.rs`. May be null.
    tile_order: *const u32,
    table_count: u32,
    tile_size: u32,
    tiles: u32,
    partial_stride: u32,
    table_dtype: DType,
    gradient_dtype: DType,
    optimizer_kind: OptimizerKind,
    is_aligned: u32,
}

/// The lookups per block. Smaller tiles fill the GPU sooner, and larger ones leave fewer partial sums. This fixes
/// the order of sums, so it depends on neither the GPU nor the tables' rows.
fn tile_size(plan: &Plan, lookups: usize) -> usize {
    // Tiles of long rows are slow, so the GPU idles for longer under the last ones. With more columns than this, the
    // partial sums of small tiles would take more memory than the sort.
    let has_slow_tiles = plan.max_dim() * plan.table_dtype().size() >= 512 && plan.max_dim() <= 128;
    let small_below = if has_slow_tiles { 1 << 22 } else { 1 << 19 };
    if lookups < small_below { MAX_TILE_SIZE / 2 } else { MAX_TILE_SIZE }
}

/// As many as run at once, if that leaves each neither too few tiles nor too many. No result depends on this.
fn fixup_blocks(stream: &Stream<'_>, tiles: usize) -> usize {
    (FIXUP_BLOCKS_PER_SM * stream.info().num_sms).clamp(tiles.div_ceil(MAX_FIXUP_TILES), tiles.div_ceil(FIXUP_GROUPS))
}

fn dim_ranges(plan: &Plan) -> u32 {
    let range_of = |dim| match dim {
        ..=512 => UP_TO_512,
        513..=1024 => UP_TO_1024,
        _ => ANY_DIM,
    };
    plan.tables().iter().fold(0, |ranges, table| ranges | range_of(table.dim))
}

/// Zero if the tables' dims differ.
fn common_dim(plan: &Plan) -> u32 {
    if plan.tables().iter().all(|table| table.dim == plan.max_dim()) { plan.max_dim() as u32 } else { 0 }
}

fn choose_kernel(update: &Update<'_>) -> UpdateKernel {
    let plan = update.plan;
    let state = &update.state;
    let gradient = update.gradient.params();
    let aligned = update.aligned
        && plan.dims_are_multiples_of_four()
        && gradient.stride.is_multiple_of(4)
        && gradient.data.addr().is_multiple_of(ALIGNMENT);
    let plain = state.row_ids.is_null()
        && !state.slot(Slot::PrevIter).exists()
        && !state.slot(Slot::RowCounter).exists()
        && !update.settings.shrinks_rows();
    let flat = state.rows.is_flat() && state.slots.iter().all(|slot| slot.is_flat());
    UpdateKernel {
        narrow_slots: Some(state.narrow_slots),
        table_type: Some(update.dtype),
        gradient_type: Some(update.gradient.dtype()),
        optimizer: Some(update.kind),
        plain,
        aligned: Some(aligned),
        addressed: Some(!flat),
        wide_keys: update.saved.layout().has_wide_keys(),
        dim_ranges: dim_ranges(plan),
        dim: common_dim(plan),
    }
}

/// The variant that `choose_kernel` will give, if the tensors are aligned and the gradient has the output's type.
fn expected_kernel(plan: &Plan, optimizer: &Optimizer, addressed: bool) -> UpdateKernel {
    let counts_rows = [Slot::PrevIter, Slot::RowCounter].into_iter().any(|slot| optimizer.extent(slot).is_some());
    UpdateKernel {
        narrow_slots: Some(optimizer.narrow_slots()),
        table_type: Some(plan.table_dtype()),
        gradient_type: Some(plan.output_dtype()),
        optimizer: Some(OptimizerKind::of(optimizer)),
        plain: !counts_rows && !Settings::new(optimizer).shrinks_rows(),
        aligned: Some(plan.dims_are_multiples_of_four()),
        addressed: Some(addressed),
        wide_keys: u32::try_from(plan.rows()).is_err(),
        dim_ranges: dim_ranges(plan),
        dim: common_dim(plan),
    }
}

pub(super) fn compile_beside<T>(
    context: &Context,
    plan: &Plan,
    optimizer: &Optimizer,
    addressed: bool,
    forward: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let stream = Stream::open(context)?;
    // Tests on the emulator would only lose by a wrong guess.
    let guesses = !matches!(stream.info().target, Target::Emulator(_));
    let variant = guesses.then(|| expected_kernel(plan, optimizer, addressed).tbe_update().variant);
    stream.compile_beside(variant, forward)
}

pub(super) fn run(context: &Context, update: &Update<'_>) -> Result<()> {
    Stream::run(context, |stream| {
        let plan = update.plan;
        let kernel = choose_kernel(update);
        let tables = plan.device_layouts(stream)?;
        let tile_size = tile_size(plan, update.saved.layout().lookups);
        let tiles = update.saved.layout().lookups.div_ceil(tile_size).max(1);
        let partial_stride = plan.max_dim().next_multiple_of(4);
        let scratch = Scratch::new(stream, ALIGNMENT + 4 * tiles * (2 * partial_stride + 1))?;
        let heads = scratch.data::<f32>().wrapping_byte_add(ALIGNMENT);
        let order = tile_order(stream, update, tile_size, tiles)?;
        let params = UpdateParams {
            saved: update.saved.on_device(),
            gradient: update.gradient.params(),
            state: update.state,
            settings: update.settings,
            tables,
            heads,
            tails: heads.wrapping_add(tiles * partial_stride),
            skipped: heads.wrapping_add(2 * tiles * partial_stride).cast(),
            totals: scratch.data(),
            sink: stream.fault_sink(NAME, describe_skipped, false),
            tile_order: order.as_ref().map_or(std::ptr::null(), |order| order.data()),
            table_count: plan.tables().len() as u32,
            tile_size: tile_size as u32,
            tiles: tiles as u32,
            partial_stride: partial_stride as u32,
            table_dtype: update.dtype,
            gradient_dtype: update.gradient.dtype(),
            optimizer_kind: update.kind,
            is_aligned: (kernel.aligned == Some(true)).into(),
        };
        // SAFETY: the kernels check each key, position and gradient row against the lengths here, the state has the
        // plan's sizes, and the scratch memory has two partial sums and a count per tile. The second kernel waits
        // for the first before it reads what that writes.
        unsafe {
            stream.launch(kernel.tbe_update(), tiles, &params)?;
            stream.launch_pdl(kernel.tbe_fixup(), fixup_blocks(stream, tiles), 0, &params)
        }
    })
}
