//! The launchers of the lookup.

use super::tuning::Splits;
use super::{Call, NAME};
use crate::kernels::{GATHER, POOL, RECHECK};
use fbgemm_core::{Context, DType, Result};
use fbgemm_gpu::Stream;
use fbgemm_tbe_common::internal::batch::{BatchParams, Checked, DeviceBatch};
use fbgemm_tbe_common::internal::pool::Spread;
use fbgemm_tbe_common::internal::saved::{Opening, PendingSave};
use fbgemm_tbe_common::internal::{Audit, Resolver};
use fbgemm_tbe_common::{Pooling, Saved};

/// Below this many lookups the host is the limit, and a second stream only adds calls.
const OVERLAP_FROM: usize = 1 << 21;
/// The sort's blocks per multiprocessor while it runs beside the lookup.
const SORT_SHARE: usize = 2;

/// `Forward` in `lookup.cuh`.
#[repr(C)]
struct Params {
    batch: BatchParams,
    rows: Resolver,
    audit: Audit,
    opening: Opening,
    output: *mut u8,
    splits: *const u32,
    slot_features: *const u32,
    spread: Spread,
    table_type: u32,
    output_type: u32,
    aligned: u32,
}

pub(crate) fn run(context: &Context, call: Call<'_>) -> Result<Option<Saved<'static>>> {
    Stream::run(context, |stream| {
        let batch = call.batch;
        let plan = call.batch.plan;
        let device = DeviceBatch::new(stream, batch)?;
        if call.rows.is_addressed() {
            device.inspect(stream)?;
        }
        let pending = call.save.then(|| PendingSave::new(stream, batch, &device, call.step)).transpose()?;
        let (table, splits) = plan.constants().get(stream, "splits", || Splits::new(plan))?;
        let mut params = Params {
            batch: device.params,
            rows: call.rows,
            audit: Audit::new(stream, NAME, plan.bounds_check(), call.warning),
            opening: Opening::NONE,
            output: call.output.data(),
            splits: table,
            slot_features: table.wrapping_add(splits.slot_features_at),
            spread: Spread::new(splits.slots, batch, stream.info())?,
            table_type: plan.table_dtype() as u32,
            output_type: plan.output_dtype() as u32,
            aligned: call.rows.is_aligned(plan).into(),
        };
        params.batch.weights = call.weights.map_or(std::ptr::null(), |weights| weights.as_ptr());

        // SAFETY: the call's arguments are still borrowed, the lookup's kernel looks at every offset, and `overlap` joins
        // its streams.
        unsafe {
            match &pending {
                None => launch(stream, batch, &device, &splits, &params, || Ok(()))?,
                Some(pending) if batch.lookups < OVERLAP_FROM => {
                    params.opening = pending.opening();
                    launch(stream, batch, &device, &splits, &params, || pending.follow(stream))?
                }
                Some(pending) => {
                    let look_up = || launch(stream, batch, &device, &splits, &params, || Ok(()));
                    stream.overlap(SORT_SHARE, |side| pending.launch(side), look_up)?
                }
            }
            Ok(pending.map(|pending| pending.finish()))
        }
    })
}

/// Launches the lookup, then `between`, and then the kernel that takes the lookup's findings.
fn launch(
    stream: &Stream<'_>,
    batch: &Checked<'_>,
    device: &DeviceBatch,
    splits: &Splits,
    params: &Params,
    between: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let table = params.table_type;
    let output = params.output_type;
    let aligned = params.aligned;
    let addressed = params.rows.is_addressed().into();
    let weighted = (!params.batch.weights.is_null()).into();
    let wide_indices = (batch.indices.view().dtype() == DType::I64).into();
    let constants = [table, output, aligned, addressed, weighted, wide_indices, splits.run_lengths];
    let (kernel, entry) = match batch.plan.pooling() {
        Pooling::None => (GATHER.with(&constants[..5]), "tbe_gather"),
        _ => (POOL.with(&constants), "tbe_pool"),
    };
    // SAFETY: the kernels clamp every offset and index, and the output has the shape that the batch was checked for.
    unsafe {
        stream.launch_untyped(kernel, entry, params.spread.grid(batch, stream.info()), params)?;
        between()?;
        stream.launch_untyped(RECHECK.general(), "tbe_recheck", device.recheck_grid(stream), params)
    }
}
