//! A batch in terms of its own distinct rows.
//!
//! Copies of those rows, in the order of their ids, make small tables on which the usual kernels run. Lookups sort the
//! same way in those as in the whole tables, so every sum has the same order and the same bits.

use fbgemm_core::internal::lists;
use fbgemm_core::internal::validate::Dense;
use fbgemm_core::{Context, Device, Result, Tensor, View};
use fbgemm_tbe_common::internal::batch::{Checked, HostBatch};
use fbgemm_tbe_common::{Batch, Plan};
use std::sync::{Mutex, PoisonError};

/// The distinct rows of a batch.
#[derive(Debug)]
pub struct Distinct {
    /// Those of each table, ascending.
    pub ids: Vec<Vec<i64>>,
    /// The batch's indices as places in those lists, and its offsets in order, on the context's device.
    pub indices: Tensor,
    pub offsets: Tensor,
}

impl Distinct {
    /// With `any_id`, every index is a row. Otherwise the plan's bounds rules hold. This waits for a GPU.
    pub fn new(context: &Context, plan: &Plan, batch: &Batch<'_>, any_id: bool) -> Result<Self> {
        Checked::new(context, plan, batch)?;
        let indices = batch.indices();
        let offsets = batch.offsets();
        let sizes = batch.batch_sizes();
        let host = host_context(context);
        let indices = on_host(context, indices)?;
        let offsets = on_host(context, offsets)?;
        let checked = Checked::new(&host, plan, &Batch::from_parts(indices.view(), offsets.view(), None, sizes))?;
        let batch = HostBatch::new(&host, &checked)?;

        // Each table's lookups, as ids and positions.
        let lookups = plan.tables().iter().map(|_| Mutex::default()).collect::<Vec<_>>();
        let tables = plan.feature_tables();
        batch.for_each_span(&host, &|span| {
            let mut found = lists::with_capacity(span.lookups.len())?;
            if any_id {
                batch.indices.for_each(span.lookups.clone(), |at, id| found.push((id, at as u32)));
            } else {
                batch.for_each_row(span, span.lookups.clone(), |at, row| {
                    found.extend(row.map(|row| (row as i64, at as u32)))
                });
            }
            let mut of_table = lock::<Vec<(i64, u32)>>(&lookups[tables[span.feature_index]]);
            lists::reserve(&mut of_table, found.len()).map(|()| of_table.append(&mut found))
        })?;
        batch.bounds_errors.finish("tbe_forward", plan.bounds_check(), None)?;
        host.parallel_for(lookups.len(), &|table| lock(&lookups[table]).sort_unstable_by_key(|&(id, _)| id));

        let mut places = lists::filled(-1i32, checked.lookups)?;
        let number = |lookups: Mutex<Vec<(i64, u32)>>| {
            let lookups = lookups.into_inner().unwrap_or_else(PoisonError::into_inner);
            let mut ids = Vec::new();
            for run in lookups.chunk_by(|a, b| a.0 == b.0) {
                run.iter().for_each(|&(_, at)| places[at as usize] = ids.len() as i32);
                lists::reserve(&mut ids, 1)?;
                ids.push(run[0].0);
            }
            Ok(ids)
        };
        let ids = lookups.into_iter().map(number).collect::<Result<_>>()?;
        let offsets = batch.offsets().collect(0..checked.bags + 1, |offset| offset as i32)?;
        Ok(Self { ids, indices: context.copy(&places)?, offsets: context.copy(&offsets)? })
    }
}

fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The context for the host's part of an operator.
pub fn host_context(context: &Context) -> Context {
    if context.device() == Device::Cpu { context.clone() } else { Context::cpu() }
}

/// The elements of a view on the context's device or on the CPU, on the CPU and without gaps.
pub fn on_host<'a>(context: &Context, view: View<'a>) -> Result<Dense<'a>> {
    if view.device() == Device::Cpu {
        return Dense::new(&host_context(context), view);
    }
    let mut copy = Context::cpu().zeros(view.dtype(), view.shape())?;
    context.copy_into(view, &mut copy).map(|()| Dense::Copied(copy))
}
