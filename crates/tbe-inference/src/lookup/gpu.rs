//! The launchers of the lookup. `pool.cuh` explains the terms.

use super::{Call, NAME};
use crate::Plan;
use crate::kernels::{GATHER, POOL, RECHECK};
use bytemuck::{Pod, Zeroable};
use fbgemm_codegen::AT_RUN_TIME;
use fbgemm_core::{Context, DType, Result, Tensor};
use fbgemm_gpu::Stream;
use fbgemm_quantize::Minifloat;
use fbgemm_tbe_common::Pooling;
use fbgemm_tbe_common::internal::batch::{BatchParams, Checked, DeviceBatch};
use fbgemm_tbe_common::internal::pool::Spread;
use fbgemm_tbe_common::internal::{Audit, Resolver};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Split {
    start: usize,
    row_bytes: u32,
    row_type: u32,
    first_slot: u32,
    lanes: u32,
}

/// `Inference` in `lookup.cuh`.
#[repr(C)]
struct Params {
    batch: BatchParams,
    rows: Resolver,
    audit: Audit,
    output: *mut u8,
    splits: *const u32,
    slot_features: *const u32,
    fp8: Minifloat,
    spread: Spread,
    output_type: u32,
    aligned: u32,
    sharing: u32,
}

/// What the host needs to know of a plan's table of splits, which ends with the feature of each slot.
struct Summary {
    slots: usize,
    row_type: u32,
    aligned: u32,
}

fn splits(plan: &Plan) -> (Vec<u32>, Summary) {
    let mut splits = Vec::new();
    let mut slot_features = Vec::new();
    let mut aligned = true;
    for (f, layout) in plan.features.iter().enumerate() {
        let row_type = layout.table.row_type;
        let dim = layout.table.dim;
        let piece = (2 * row_type.bits()).min(16);
        let codes = dim * row_type.bits() / 8;
        let [row_bytes, first_slot, lanes] =
            [layout.row_bytes, slot_features.len(), codes.div_ceil(piece)].map(|n| n as u32);
        splits.push(Split { start: layout.start, row_bytes, row_type: row_type as u32, first_slot, lanes });
        slot_features.extend(std::iter::repeat_n(f as u32, lanes as usize));
        aligned &= (layout.start | layout.row_bytes).is_multiple_of(piece);
    }
    let row_type = splits.iter().map(|split| split.row_type).reduce(|a, b| if a == b { a } else { AT_RUN_TIME });
    let whole_runs = plan.features.iter().all(|layout| layout.table.dim.is_multiple_of(8));
    let aligned = u32::from(aligned) * if whole_runs { 3 } else { 1 };
    let summary = Summary { slots: slot_features.len(), row_type: row_type.unwrap_or(AT_RUN_TIME), aligned };
    ([bytemuck::cast_slice(&splits), &slot_features[..]].concat(), summary)
}

/// Whether rows are narrow, and bags long and probably uneven. The kernel then decides for each feature.
fn shares_bags(slots: usize, batch: &Checked<'_>) -> bool {
    slots <= 8 * batch.plan.feature_count()
        && batch.lookups >= 12 * batch.bags
        && !batch.lookups.is_multiple_of(batch.bags)
}

pub(super) fn run(context: &Context, call: Call<'_>, output: &Tensor) -> Result<()> {
    Stream::run(context, |stream| {
        let plan = call.plan;
        let batch = &call.batch;
        let rows = call.rows;
        let device = DeviceBatch::new(stream, batch)?;
        if rows.is_addressed() {
            device.inspect(stream)?;
        }
        let (table, summary) = plan.shapes.constants().get(stream, "quantized splits", || splits(plan))?;
        let aligned = if rows.tables.addr().is_multiple_of(16) { summary.aligned } else { 0 };
        let params = Params {
            batch: device.params,
            rows,
            audit: Audit::new(stream, NAME, plan.bounds_check(), call.warning),
            output: output.data(),
            splits: table,
            slot_features: table.wrapping_add(plan.feature_count() * size_of::<Split>() / 4),
            fp8: plan.fp8,
            spread: Spread::new(summary.slots, batch, stream.info())?,
            output_type: output.dtype() as u32,
            aligned,
            sharing: shares_bags(summary.slots, batch).into(),
        };
        let weighted = batch.weights.is_some();
        let wide_indices = batch.indices.view().dtype() == DType::I64;
        let constants = [
            summary.row_type,
            params.output_type,
            params.aligned,
            rows.is_addressed().into(),
            weighted.into(),
            wide_indices.into(),
            params.sharing,
        ];
        let (kernel, entry) = match plan.pooling() {
            Pooling::None => (GATHER.with(&constants[..5]), "quantized_gather"),
            _ => (POOL.with(&constants), "quantized_pool"),
        };
        // SAFETY: the kernels wait first, and clamp every offset and index. The output has the shape that the batch was
        // checked for.
        unsafe {
            stream.launch_pdl_untyped(kernel, entry, params.spread.grid(batch, stream.info()), 0, &params)?;
            stream.launch_pdl_untyped(RECHECK.general(), "quantized_recheck", device.recheck_grid(stream), 0, &params)
        }
    })
}
