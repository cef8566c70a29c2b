//! The periodic work on the CPU.

use super::averages::average;
use super::{Decay, PeriodicWork};
use crate::Slot;
use crate::optimizers::missed_decay;
use crate::progress::AVERAGED;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{Context, Result, Tensor};
use fbgemm_tbe_common::Plan;
use fbgemm_tbe_common::internal::batch::HostBatch;

/// Whether work with this interval is due at a step.
pub(super) fn is_due(interval: u64, number: i64) -> bool {
    interval != 0 && (number as u64).is_multiple_of(interval)
}

/// The number of the step that the work is for, and whether its average is due. That step must not have been counted.
fn coming_step(work: &PeriodicWork) -> (i64, bool) {
    // SAFETY: the step is one borrowed I64.
    let number = unsafe { work.step.read() }.wrapping_add(1);
    // SAFETY: so is the counter, which work done ahead has.
    let is_done = work.ahead != 0 && unsafe { work.state.progress.counter.read() }.flags & AVERAGED != 0;
    let has_started = work.swap_interval != 0 || number >= work.start_step;
    (number, has_started && !is_done && (is_due(work.average_interval, number) || is_due(work.swap_interval, number)))
}

pub(super) fn find_if_due(_: &Context, work: &PeriodicWork, result: &mut Tensor) -> Result<()> {
    let (_, is_average_due) = coming_step(work);
    result.view_mut().into_slice::<i32>()?[0] = is_average_due.into();
    Ok(())
}

pub(super) fn advance(context: &Context, plan: &Plan, work: &PeriodicWork) -> Result<()> {
    let (number, is_average_due) = coming_step(work);
    if work.ahead == 0 {
        // SAFETY: the step is one exclusively borrowed I64.
        unsafe { work.step.write(number) };
    }
    if is_due(work.refresh_interval, number) {
        // SAFETY: there is an interval only if both slots have been checked.
        unsafe {
            let counts = std::slice::from_raw_parts(work.state.slot(Slot::RowCounter).tables.cast::<f32>(), work.rows);
            work.state.max_counter.write(counts.iter().copied().fold(0.0, f32::max) + 1.0);
        }
    }
    if is_average_due {
        average(context, plan, work, number);
        if work.ahead != 0 {
            // SAFETY: work done ahead has an exclusively borrowed counter.
            unsafe { (*work.state.progress.counter).flags |= AVERAGED };
        }
    }
    Ok(())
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
