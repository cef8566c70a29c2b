//! The periodic work on the CPU.

use super::{Decay, PeriodicWork};
use crate::Slot;
use crate::optimizers::missed_decay;
use crate::progress::AVERAGED;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{Context, DType, Result, Tensor};
use fbgemm_simd::{Task, Vector, dispatch, load, store};
use fbgemm_tbe_common::Plan;
use fbgemm_tbe_common::internal::batch::HostBatch;

pub(super) fn advance(context: &Context, plan: &Plan, work: &PeriodicWork) -> Result<()> {
    // SAFETY: the step is one exclusively borrowed I64.
    let step = unsafe { &mut *work.step };
    // SAFETY: so is the counter, which work done ahead has.
    let counter = unsafe { work.state.progress.counter.as_mut() };
    let number = step.wrapping_add(1);
    if work.ahead == 0 {
        *step = number;
    }
    let flags = counter.filter(|_| work.ahead != 0).map(|counter| &mut counter.flags);
    let is_due = |interval: u64| interval != 0 && (number as u64).is_multiple_of(interval);

    if is_due(work.refresh_interval) {
        // SAFETY: there is an interval only if both slots have been checked.
        unsafe {
            let counts = std::slice::from_raw_parts(work.state.slot(Slot::RowCounter).tables.cast::<f32>(), work.rows);
            work.state.max_counter.write(counts.iter().copied().fold(0.0, f32::max) + 1.0);
        }
    }
    let is_averaged = flags.as_ref().is_some_and(|flags| **flags & AVERAGED != 0);
    if is_due(work.average_interval) && number >= work.average_from && !is_averaged {
        if let Some(flags) = flags {
            *flags |= AVERAGED;
        }
        let tables = Shared(work.state.rows.tables);
        let dtype = plan.table_dtype();
        let coefficient = work.coefficient;
        for table in plan.table_layouts() {
            context.parallel_ranges(table.rows, (1usize << 16).div_ceil(table.dim), &|rows| {
                let first = tables.at((table.start + rows.start * table.dim) * dtype.size());
                dispatch(context, Average { first, rows: rows.len(), dim: table.dim, dtype, coefficient });
            });
        }
    }
    Ok(())
}

/// Moves the last `dim / 2` columns of some rows toward the first.
struct Average {
    first: *mut u8,
    rows: usize,
    dim: usize,
    dtype: DType,
    coefficient: f32,
}

impl Task for Average {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        let half = self.dim / 2;
        let size = self.dtype.size();
        for row in 0..self.rows {
            for column in (0..half).step_by(V::LANES) {
                // SAFETY: both halves lie in a row of this task's own range of an exclusively borrowed table.
                unsafe {
                    let from = self.first.add((row * self.dim + column) * size);
                    let to = from.add((self.dim - half) * size);
                    let count = half - column;
                    let value: V = load(self.dtype, from, count);
                    let average: V = load(self.dtype, to, count);
                    store((value - average).mul_add(V::splat(self.coefficient), average), self.dtype, to, count);
                }
            }
        }
    }
}

pub(super) fn decay(context: &Context, decay: &Decay<'_>, result: &mut Tensor) -> Result<()> {
    let batch = HostBatch::new(context, decay.batch)?;
    let result = Shared(result.data::<f32>());
    let prev_iter = decay.prev_iter.as_slice::<f32>()?;
    let lr = decay.learning_rate.as_slice()?[0];
    let step = decay.step.as_slice::<i64>()?[0].wrapping_add(decay.ahead as i64);
    // SAFETY: the hyper-parameters were checked for this context, and `decay` borrows them.
    let settings = unsafe { decay.settings.current(decay.hyper) };
    batch.for_each_span(context, &|span| {
        batch.for_each_row(span, span.lookups.clone(), |at, row| {
            let Some(row) = row else { return };
            let factor = missed_decay(&settings, lr, step, prev_iter[span.feature.table.first_row + row]);
            // SAFETY: the result has an element per lookup, and each lookup is in one span.
            unsafe { result.at(at).write(batch.weights.map_or(factor, |weights| factor * weights[at])) };
        });
        Ok(())
    })
}
