//! The lookup on the CPU.

use super::{Call, NAME};
use fbgemm_core::{Context, Result};
use fbgemm_tbe_common::Saved;
use fbgemm_tbe_common::internal::batch::HostBatch;
use fbgemm_tbe_common::internal::pool::HostLookup;

pub(crate) fn run(context: &Context, call: Call<'_>) -> Result<Option<Saved<'static>>> {
    let batch = HostBatch::new(context, call.batch)?;
    let plan = call.batch.plan;
    let weights = call.weights.map(|weights| weights.as_slice()).transpose()?;
    let dtype = plan.table_dtype();
    // SAFETY: the rows and the output were checked against the plan and the batch.
    unsafe {
        let table = |feature: usize| call.rows.table(plan, &plan.features()[feature].table, dtype, true);
        let lookup = HostLookup { batch: &batch, weights, output: call.output };
        lookup.run(context, &table, &|_, sums| sums.of_type(context, dtype))?;
    }
    batch.bounds_errors.finish(NAME, plan.bounds_check(), call.warning)?;

    let step = call.step.map(|step| step.as_slice::<i64>()).transpose()?.map_or(1, |step| step[0]);
    call.save.then(|| Saved::from_host_batch(context, &batch, step)).transpose()
}
