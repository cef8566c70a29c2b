//! The launchers of the lookup. `pool.cuh` explains the terms.

use super::{Call, NAME};
use crate::{Plan, RowType};
use bytemuck::{Pod, Zeroable};
use fbgemm_codegen::{DeviceType, Entry, Kernel, header};
use fbgemm_core::{Context, DType, Result, Tensor};
use fbgemm_gpu::Stream;
use fbgemm_quantize::Minifloat;
use fbgemm_tbe_common::Pooling;
use fbgemm_tbe_common::internal::batch::{BatchParams, Checked, DeviceBatch};
use fbgemm_tbe_common::internal::pool::{BagPartition, GATHER_THREADS, POOL_THREADS};
use fbgemm_tbe_common::internal::{BoundsReport, Resolver};

header!("lookup.cuh");
header!("gather.cuh");
header!("pool.cuh");

/// What allows vector accesses. Kernels test the bits.
#[repr(u32)]
#[derive(Clone, Copy, DeviceType)]
pub(super) enum Alignment {
    None = 0,
    /// Rows, with their padding, are whole fragments.
    Rows = 1,
    /// Also, all embedding dims are multiples of eight.
    RowsAndOutput = 3,
}

#[derive(Kernel)]
#[kernel(file = "pool.cu", constants(THREADS = POOL_THREADS), common = common)]
#[entry(quantized_pool(InferenceParams), threads = POOL_THREADS)]
struct PoolKernel {
    /// That of all rows, if they have one.
    row_type: Option<RowType>,
    #[constant(tested = [DType::F16])]
    output_type: Option<DType>,
    #[constant(tested = [Alignment::RowsAndOutput])]
    alignment: Option<Alignment>,
    /// Whether rows are reached by a list of addresses.
    #[constant(tested = [false])]
    addressed: Option<bool>,
    #[constant(tested = [true])]
    weighted: Option<bool>,
    /// Whether indices have 64 bits.
    #[constant(tested = [false])]
    wide_indices: Option<bool>,
    /// Whether groups of lanes may share bags, which makes the loop a fifth slower.
    #[constant(general = true)]
    sharing: bool,
}

/// Its constants are as in [`PoolKernel`].
#[derive(Kernel)]
#[kernel(file = "gather.cu", constants(THREADS = GATHER_THREADS))]
#[entry(quantized_gather(InferenceParams), threads = GATHER_THREADS)]
struct GatherKernel {
    row_type: Option<RowType>,
    #[constant(tested = [DType::F16])]
    output_type: Option<DType>,
    #[constant(tested = [Alignment::RowsAndOutput])]
    alignment: Option<Alignment>,
    #[constant(tested = [false])]
    addressed: Option<bool>,
    #[constant(tested = [true])]
    weighted: Option<bool>,
}

#[derive(Kernel)]
#[kernel(file = "recheck.cu", constants(THREADS = DeviceBatch::THREADS))]
#[entry(quantized_recheck(InferenceParams), threads = DeviceBatch::THREADS)]
struct RecheckKernel;

/// Aligned rows of 8 and 4 bits, with any output, weights and indices.
fn common() -> Vec<PoolKernel> {
    let kernel = |row_type| PoolKernel {
        row_type: Some(row_type),
        output_type: None,
        alignment: Some(Alignment::RowsAndOutput),
        addressed: Some(false),
        weighted: None,
        wide_indices: None,
        sharing: true,
    };
    vec![kernel(RowType::Int8), kernel(RowType::Int4)]
}

/// A feature's table, and the lanes that each of its rows takes.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable, DeviceType)]
pub(super) struct FeatureRows {
    start: usize,
    row_bytes: u32,
    /// A [`RowType`].
    row_type: u32,
    first_slot: u32,
    lanes: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct InferenceParams {
    batch: BatchParams,
    rows: Resolver,
    report: BoundsReport,
    output: *mut u8,
    feature_rows: *const FeatureRows,
    slot_features: *const u32,
    fp8: Minifloat,
    partition: BagPartition,
    output_dtype: DType,
    alignment: Alignment,
    sharing: u32,
}

/// What the host needs to know of the features.
#[derive(Clone, Copy)]
pub(super) struct Summary {
    pub(super) slots: usize,
    /// The slots without those that return at once.
    pub(super) busy_slots: usize,
    /// That of all rows, if they have one.
    pub(super) row_type: Option<RowType>,
    /// If the buffer of all tables is aligned.
    pub(super) alignment: Alignment,
}

/// The bytes of a row that one lane loads.
pub(super) fn fragment_bytes(row_type: RowType) -> usize {
    (2 * row_type.bits()).min(16)
}

/// The words of a [`FeatureRows`] for each feature, followed by the feature of each slot.
fn describe_features(plan: &Plan) -> (Vec<u32>, Summary) {
    let mut feature_rows = Vec::new();
    let mut slot_features = Vec::new();
    let mut whole_fragments = true;
    for (index, layout) in plan.features.iter().enumerate() {
        let row_type = layout.table.row_type;
        let fragment_bytes = fragment_bytes(row_type);
        let lanes = (layout.table.dim * row_type.bits() / 8).div_ceil(fragment_bytes);
        feature_rows.push(FeatureRows {
            start: layout.start,
            row_bytes: layout.row_bytes as u32,
            row_type: row_type as u32,
            first_slot: slot_features.len() as u32,
            lanes: lanes as u32,
        });
        slot_features.extend(std::iter::repeat_n(index as u32, lanes));
        whole_fragments &= (layout.start | layout.row_bytes).is_multiple_of(fragment_bytes);
    }
    let first_type = plan.features[0].table.row_type;
    let row_type = plan.features.iter().all(|layout| layout.table.row_type == first_type).then_some(first_type);
    let alignment = match whole_fragments {
        true if plan.features.iter().all(|layout| layout.table.dim.is_multiple_of(8)) => Alignment::RowsAndOutput,
        true => Alignment::Rows,
        false => Alignment::None,
    };
    let words = [bytemuck::cast_slice(&feature_rows), &slot_features[..]].concat();
    (words, Summary { slots: slot_features.len(), busy_slots: slot_features.len(), row_type, alignment })
}

/// Whether rows are narrow, and bags long and probably uneven. The kernel then decides for each feature.
fn shares_bags(slots: usize, batch: &Checked<'_>) -> bool {
    slots <= 8 * batch.plan.feature_count()
        && batch.lookups >= 12 * batch.bags
        && !batch.lookups.is_multiple_of(batch.bags)
}

fn choose_kernel(batch: &Checked<'_>, params: &InferenceParams, row_type: Option<RowType>) -> Entry<InferenceParams> {
    let output_type = Some(params.output_dtype);
    let alignment = Some(params.alignment);
    let addressed = Some(params.rows.is_addressed());
    let weighted = Some(batch.weights.is_some());
    if batch.plan.pooling() == Pooling::None {
        return GatherKernel { row_type, output_type, alignment, addressed, weighted }.quantized_gather();
    }
    let wide_indices = Some(batch.indices.view().dtype() == DType::I64);
    let sharing = params.sharing != 0;
    PoolKernel { row_type, output_type, alignment, addressed, weighted, wide_indices, sharing }.quantized_pool()
}

/// The tables as the lookup's kernels get them.
pub(super) struct DeviceTables {
    pub(super) rows: Resolver,
    pub(super) feature_rows: *const FeatureRows,
    pub(super) slot_features: *const u32,
    pub(super) fp8: Minifloat,
    pub(super) summary: Summary,
}

/// # Safety
/// The tables must describe readable rows, and the output must have the shape that the batch was checked for. If rows
/// are reached by their addresses, the batch's offsets must have been inspected.
pub(super) unsafe fn launch(
    stream: &Stream<'_>,
    tables: &DeviceTables,
    batch: &Checked<'_>,
    device: &DeviceBatch,
    report: BoundsReport,
    output: &Tensor,
) -> Result<()> {
    let summary = tables.summary;
    let params = InferenceParams {
        batch: device.params,
        rows: tables.rows,
        report,
        output: output.data(),
        feature_rows: tables.feature_rows,
        slot_features: tables.slot_features,
        fp8: tables.fp8,
        partition: BagPartition::new(summary.slots, batch, stream.info())?,
        output_dtype: output.dtype(),
        alignment: summary.alignment,
        sharing: shares_bags(summary.busy_slots, batch).into(),
    };
    let entry = choose_kernel(batch, &params, summary.row_type);
    // SAFETY: the caller's promise. The kernels call `grid_dependency_wait` first, and clamp every offset and index.
    unsafe {
        stream.launch_pdl(entry, params.partition.blocks(batch, stream.info()), 0, &params)?;
        stream.launch_pdl(RecheckKernel.quantized_recheck(), device.recheck_blocks(stream), 0, &params)
    }
}

pub(super) fn run(context: &Context, call: Call<'_>, output: &Tensor) -> Result<()> {
    Stream::run(context, |stream| {
        let plan = call.plan;
        let device = DeviceBatch::new(stream, &call.batch)?;
        if call.rows.is_addressed() {
            device.inspect(stream)?;
        }
        let (words, summary) = plan.shapes.constants().get(stream, "feature rows", || describe_features(plan))?;
        let feature_rows = words.cast::<FeatureRows>();
        let alignment = if call.aligned { summary.alignment } else { Alignment::None };
        let tables = DeviceTables {
            rows: call.rows,
            feature_rows,
            slot_features: feature_rows.wrapping_add(plan.feature_count()).cast(),
            fp8: plan.fp8,
            summary: Summary { alignment, ..*summary },
        };
        let report = BoundsReport::new(stream, NAME, plan.bounds_check(), call.warning);
        // SAFETY: the rows and the output were checked against the plan and the batch.
        unsafe { launch(stream, &tables, &call.batch, &device, report, output) }
    })
}
