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
use fbgemm_tbe_common::internal::pool::{BagPartition, GATHER_THREADS, POOL_THREADS, RowLanes};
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
    /// Whether groups take whole bags, without looking at their lengths.
    #[constant(general = false)]
    even: bool,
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
        even: false,
    };
    vec![kernel(RowType::Int8), kernel(RowType::Int4)]
}

/// A feature's table.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable, DeviceType)]
pub(super) struct FeatureRows {
    start: usize,
    row_bytes: u32,
    /// A [`RowType`].
    row_type: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct InferenceParams {
    batch: BatchParams,
    rows: Resolver,
    report: BoundsReport,
    output: *mut u8,
    feature_rows: *const FeatureRows,
    fp8: Minifloat,
    partition: BagPartition,
    output_dtype: DType,
    alignment: Alignment,
}

/// What the host needs to know of the features.
#[derive(Clone, Copy)]
pub(super) struct Summary {
    /// The size of the widest type's values.
    pub(super) max_bits: usize,
    /// That of all rows, if they have one.
    pub(super) row_type: Option<RowType>,
    /// If the buffer of all tables is aligned.
    pub(super) alignment: Alignment,
}

/// The bytes that one lane loads of a row whose values have this size.
fn fragment_bytes(bits: usize) -> usize {
    (2 * bits).min(16)
}

fn describe_features(plan: &Plan) -> (Vec<FeatureRows>, Summary) {
    let mut feature_rows = Vec::new();
    let mut max_bits = 0;
    let mut whole_fragments = true;
    for layout in &plan.features {
        let row_type = layout.table.row_type;
        feature_rows.push(FeatureRows {
            start: layout.start,
            row_bytes: layout.row_bytes as u32,
            row_type: row_type as u32,
        });
        max_bits = max_bits.max(row_type.bits());
        whole_fragments &= (layout.start | layout.row_bytes).is_multiple_of(fragment_bytes(row_type.bits()));
    }
    let first_type = plan.features[0].table.row_type;
    let row_type = plan.features.iter().all(|layout| layout.table.row_type == first_type).then_some(first_type);
    let alignment = match whole_fragments {
        true if plan.features.iter().all(|layout| layout.table.dim.is_multiple_of(8)) => Alignment::RowsAndOutput,
        true => Alignment::Rows,
        false => Alignment::None,
    };
    (feature_rows, Summary { max_bits, row_type, alignment })
}

/// This takes from the shapes only what a description by tensors also gives.
fn row_lanes(shapes: &fbgemm_tbe_common::Plan, summary: Summary) -> RowLanes {
    let lanes_of = |dim: usize| (dim * summary.max_bits).div_ceil(8 * fragment_bytes(summary.max_bits));
    let is_common = summary.row_type.is_some() && shapes.output_width() == shapes.feature_count() * shapes.max_dim();
    RowLanes { total: lanes_of(shapes.output_width()), common: is_common.then(|| lanes_of(shapes.max_dim())) }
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
    let even = params.partition.is_even();
    PoolKernel { row_type, output_type, alignment, addressed, weighted, wide_indices, even }.quantized_pool()
}

/// The tables as the lookup's kernels get them.
pub(super) struct DeviceTables {
    pub(super) rows: Resolver,
    pub(super) feature_rows: *const FeatureRows,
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
        fp8: tables.fp8,
        partition: BagPartition::new(row_lanes(batch.plan, summary), batch, stream.info()),
        output_dtype: output.dtype(),
        alignment: summary.alignment,
    };
    let entry = choose_kernel(batch, &params, summary.row_type);
    // SAFETY: the caller's promise. The kernels call `grid_dependency_wait` first, and clamp every offset and index.
    unsafe {
        stream.launch_pdl(entry, params.partition.blocks(batch), 0, &params)?;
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
        let (feature_rows, summary) =
            plan.shapes.constants().get(stream, "feature rows", || describe_features(plan))?;
        let alignment = if call.aligned { summary.alignment } else { Alignment::None };
        let tables =
            DeviceTables { rows: call.rows, feature_rows, fp8: plan.fp8, summary: Summary { alignment, ..*summary } };
        let report = BoundsReport::new(stream, NAME, plan.bounds_check(), call.warning);
        // SAFETY: the rows and the output were checked against the plan and the batch.
        unsafe { launch(stream, &tables, &call.batch, &device, report, output) }
    })
}
