//! Deduplicating a batch: its distinct rows, and its indices into the lists of those.
//!
//! Copies of those rows, in the order of their ids, make small tables on which the usual kernels run. Lookups sort the
//! same way in those as in the whole tables, so every sum has the same order and the same bits.

use fbgemm_core::internal::validate::Dense;
use fbgemm_core::internal::{lists, lock};
use fbgemm_core::{Context, Device, Result, Tensor, View};
use fbgemm_tbe_common::internal::batch::{Checked, HostBatch};
use fbgemm_tbe_common::{Batch, Plan};
use std::sync::Mutex;

/// The distinct rows of a batch.
#[derive(Debug)]
pub struct Distinct {
    /// Those of each table, ascending.
    pub ids: Vec<Vec<i64>>,
    /// The batch's indices as positions in those lists, and its offsets in order, on the context's device.
    pub indices: Tensor,
    pub offsets: Tensor,
}

#[derive(Clone, Copy)]
struct Lookup {
    id: i64,
    /// Among the batch's indices.
    position: u32,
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

        let lookups: Vec<Mutex<Vec<Lookup>>> = plan.tables().iter().map(|_| Mutex::default()).collect();
        let tables = plan.feature_tables();
        batch.for_each_span(&host, &|span| {
            let mut found = lists::with_capacity(span.lookups.len())?;
            if any_id {
                batch.indices.for_each(span.lookups.clone(), |position, id| {
                    found.push(Lookup { id, position: position as u32 });
                });
            } else {
                batch.for_each_row(span, span.lookups.clone(), |position, row| {
                    if let Some(row) = row {
                        found.push(Lookup { id: row as i64, position: position as u32 });
                    }
                });
            }
            let mut of_table = lock(&lookups[tables[span.feature_index]]);
            lists::reserve(&mut of_table, found.len())?;
            of_table.append(&mut found);
            Ok(())
        })?;
        batch.bounds_errors.finish("tbe_forward", plan.bounds_check(), None)?;
        host.parallel_for(lookups.len(), &|table| lock(&lookups[table]).sort_unstable_by_key(|lookup| lookup.id));

        let mut renumbered = lists::filled(-1i32, checked.lookups)?;
        let mut ids = Vec::with_capacity(lookups.len());
        for of_table in lookups {
            let mut distinct = Vec::new();
            for equal in lock(&of_table).chunk_by(|a, b| a.id == b.id) {
                for lookup in equal {
                    renumbered[lookup.position as usize] = distinct.len() as i32;
                }
                lists::reserve(&mut distinct, 1)?;
                distinct.push(equal[0].id);
            }
            ids.push(distinct);
        }
        let offsets = batch.offsets().collect(0..checked.bags + 1, |offset| offset as i32)?;
        Ok(Self { ids, indices: context.copy(&renumbered)?, offsets: context.copy(&offsets)? })
    }
}

/// The context for the host's part of an operator.
pub fn host_context(context: &Context) -> Context {
    if context.device() == Device::Cpu { context.clone() } else { Context::cpu() }
}

/// The elements of a view on the context's device or on the CPU, on the CPU and contiguous.
pub fn on_host<'a>(context: &Context, view: View<'a>) -> Result<Dense<'a>> {
    if view.device() == Device::Cpu {
        return Dense::new(&host_context(context), view);
    }
    let mut copy = Context::cpu().zeros(view.dtype(), view.shape())?;
    context.copy_into(view, &mut copy)?;
    Ok(Dense::Copied(copy))
}
