//! The launchers of the lookup.

mod tuning;

use crate::kernels::{GATHER, POOL, RECHECK};
use crate::{Call, NAME};
use fbgemm_core::{Context, DType, Error, Result};
use fbgemm_gpu::{FaultSite, Grid, Queue};
use fbgemm_tbe_common::batch::{BatchParams, Checked, DeviceBatch};
use fbgemm_tbe_common::saved::{Opening, PendingSave};
use fbgemm_tbe_common::{Audit, Pooling, Resolver, Saved, describe_fault};
use tuning::Splits;

const POOL_THREADS: u32 = 64;
const GATHER_THREADS: u32 = 128;
/// Below this many lookups the host is the limit, and a second stream only adds calls.
const OVERLAP_FROM: usize = 1 << 21;
/// The sort's blocks per multiprocessor while it runs beside the lookup.
const SORT_SHARE: usize = 2;

static SITE: FaultSite = FaultSite { operator: NAME, describe: describe_fault };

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
    slots: u32,
    stripes: u32,
    bags_per_group: u32,
    table_type: u32,
    output_type: u32,
    aligned: u32,
}

pub(crate) fn run(context: &Context, call: Call<'_>) -> Result<Option<Saved<'static>>> {
    Queue::run(context, |queue| {
        let (batch, plan) = (call.batch, call.batch.plan);
        let device = DeviceBatch::new(queue, batch)?;
        if call.rows.is_addressed() {
            device.inspect(queue)?;
        }
        let pending = call.save.then(|| PendingSave::new(queue, batch, &device, call.step)).transpose()?;
        let (table, splits) = plan.constants().get(queue, "splits", || Splits::new(plan))?;
        let bags_per_group = splits.bags_per_group(batch, queue.info());
        let mut params = Params {
            batch: device.params,
            rows: call.rows,
            audit: Audit::new(queue, &SITE, plan.bounds_check(), call.warning),
            opening: Opening::NONE,
            output: call.output.data(),
            splits: table,
            slot_features: table.wrapping_add(splits.slot_features_at),
            slots: splits.slots as u32,
            stripes: batch.batch_size.div_ceil(queue.info().warp * bags_per_group) as u32,
            bags_per_group: bags_per_group as u32,
            table_type: plan.table_dtype() as u32,
            output_type: plan.output_dtype() as u32,
            aligned: call.rows.is_aligned(plan).into(),
        };
        params.batch.weights = call.weights.map_or(std::ptr::null(), |weights| weights.as_ptr());

        // SAFETY: the call's arguments are still borrowed, the lookup's kernel looks at every offset, and `overlap` joins
        // its streams.
        unsafe {
            match &pending {
                None => launch(queue, batch, &splits, &params, || Ok(()))?,
                Some(pending) if batch.lookups < OVERLAP_FROM => {
                    params.opening = pending.opening();
                    launch(queue, batch, &splits, &params, || pending.follow(queue))?
                }
                Some(pending) => {
                    let look_up = || launch(queue, batch, &splits, &params, || Ok(()));
                    queue.overlap(SORT_SHARE, |side| pending.launch(side), look_up)?
                }
            }
            Ok(pending.map(|pending| pending.finish()))
        }
    })
}

/// Launches the lookup, then `between`, and then the kernel that takes the lookup's findings.
fn launch(
    queue: &Queue<'_>,
    batch: &Checked<'_>,
    splits: &Splits,
    params: &Params,
    between: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (table, output, aligned) = (params.table_type, params.output_type, params.aligned);
    let (addressed, weighted) = (params.rows.is_addressed().into(), (!params.batch.weights.is_null()).into());
    let (kernel, entry, grid) = if batch.plan.pooling() == Pooling::None {
        let grid = Grid::covering(batch.lookups.max(batch.bags / 4), GATHER_THREADS as usize, GATHER_THREADS);
        (GATHER.with(&[table, output, aligned, addressed, weighted]), "tbe_gather", grid)
    } else {
        let wide_indices = (batch.indices.view().dtype() == DType::I64).into();
        let warps = splits.slots.saturating_mul(batch.ranks).saturating_mul(params.stripes as usize);
        if warps > i32::MAX as usize {
            let found = format_args!("{} for {} ranks", batch.batch_size, batch.ranks);
            return Err(Error::invalid("batch size", "small enough for 2^31 warps", found));
        }
        let grid = Grid::covering(warps, POOL_THREADS as usize / queue.info().warp, POOL_THREADS);
        (POOL.with(&[table, output, aligned, addressed, weighted, wide_indices, splits.run_lengths]), "tbe_pool", grid)
    };
    let threads = DeviceBatch::THREADS;
    let recheck =
        Grid::covering(batch.lookups.max(batch.bags), threads as usize, threads).at_most(queue.info().processors);
    // SAFETY: the kernels clamp every offset and index, and the output has the shape that the batch was checked for.
    unsafe {
        queue.launch(kernel, entry, grid, params)?;
        between()?;
        queue.launch(RECHECK.general(), "tbe_recheck", recheck, params)
    }
}
