//! Listing the distinct rows on the CPU.

use super::{Distinct, row_bytes};
use fbgemm_core::{Context, Result};
use fbgemm_tbe_common::{Plan, Saved};

pub(super) fn distinct(context: &Context, plan: &Plan, saved: &Saved<'_>) -> Result<Distinct> {
    let keys = saved.on_host()?.keys;
    let lookups = saved.layout().lookups;
    let starts = |at: usize| keys.get(at) < plan.rows() && (at == 0 || keys.get(at - 1) != keys.get(at));
    let mut distinct = Distinct::zeros(context, plan, saved, (0..lookups).filter(|&at| starts(at)).count())?;
    let values = distinct.values.data::<u8>().expose_provenance();
    let rows = distinct.rows.view_mut().into_slice::<i64>()?;
    let mut seen = 0usize;
    for (at, address) in distinct.addresses.view_mut().into_slice::<i64>()?.iter_mut().enumerate() {
        if starts(at) {
            rows[seen] = keys.get(at) as i64;
            seen += 1;
        }
        *address = (values + seen.saturating_sub(1) * row_bytes(plan)) as i64;
    }
    Ok(distinct)
}
