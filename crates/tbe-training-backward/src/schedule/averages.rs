//! The moving average and the ensemble on the CPU. `averages.cuh` is the GPU's side.

use super::PeriodicWork;
use super::cpu::is_due;
use crate::Slot;
use fbgemm_core::Context;
use fbgemm_core::internal::random::mix;
use fbgemm_simd::{Task, Vector, dispatch};
use fbgemm_tbe_common::Plan;
use fbgemm_tbe_common::internal::TableLayout;
use fbgemm_tbe_common::internal::table_types::{decode_row, encode_row};
use std::ops::Range;

/// Does the work of the step with this number on all rows.
pub(super) fn average(context: &Context, plan: &Plan, work: &PeriodicWork, number: i64) {
    for table in plan.table_layouts() {
        context.parallel_ranges(table.rows, (1usize << 16).div_ceil(table.dim), &|rows| {
            dispatch(context, Averages { plan, work, number, table, rows });
        });
    }
}

/// One task's rows, which nothing else touches.
struct Averages<'a> {
    plan: &'a Plan,
    work: &'a PeriodicWork,
    number: i64,
    table: &'a TableLayout,
    rows: Range<usize>,
}

/// Moves each average this share of the way toward its value.
#[inline(always)]
fn move_toward(averages: &mut [f32], values: &[f32], share: f32) {
    for (average, value) in averages.iter_mut().zip(values) {
        *average += (value - *average) * share;
    }
}

impl Task for Averages<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        if self.work.swap_interval == 0 { self.moving_average::<V>() } else { self.ensemble::<V>() }
    }
}

impl Averages<'_> {
    /// Moves the last `dim / 2` columns of each row toward the first. Rows of bytes are rounded as by an update, since a
    /// small move would otherwise never take them anywhere.
    #[inline(always)]
    fn moving_average<V: Vector>(self) {
        let Self { plan, work, table, .. } = self;
        let dtype = work.table_dtype;
        let is_stochastic = dtype.size() == 1 && work.state.stochastic_rounding != 0;
        // SAFETY: the state was checked for this device and this plan, and `work` borrows it.
        let seed = unsafe { work.state.progress.rounding_seed() }.filter(|_| is_stochastic);
        // SAFETY: as above.
        let weights = unsafe { work.state.rows.table(plan, table, dtype, true) };
        let mut values = vec![0.0; table.dim];
        for row in self.rows {
            // The complement keeps this noise apart from that of the step's update.
            let key = seed.map(|seed| mix(!seed, (table.first_row + row) as u64) as u32);
            // SAFETY: the row is in its table's buffer, and is this task's own.
            unsafe { decode_row::<V>(dtype, weights.in_buffer(row), &mut values) };
            let (first, averages) = values.split_at_mut(table.dim.div_ceil(2));
            move_toward(averages, first, work.coefficient);
            // SAFETY: as above.
            unsafe { encode_row::<V>(dtype, &values, key, weights.in_buffer(row)) };
        }
    }

    #[inline(always)]
    fn ensemble<V: Vector>(self) {
        let Self { plan, work, number, table, .. } = self;
        let moves = is_due(work.average_interval, number);
        let swaps = is_due(work.swap_interval, number);
        let kept = if number <= work.start_step { 0.0 } else { work.coefficient };
        let average_dtype = work.average_dtype;
        // SAFETY: the state was checked for this device and this plan, and an ensemble's has that slot.
        let weights = unsafe { work.state.rows.table(plan, table, work.table_dtype, true) };
        // SAFETY: as above.
        let state = unsafe { work.state.slot(Slot::Momentum2).table(plan, table, average_dtype, true) };
        let mut values = vec![0.0; table.dim];
        let mut averages = vec![0.0; table.dim];
        for row in self.rows {
            // SAFETY: the row and its average are in their tables' buffers, and are this task's own.
            unsafe {
                if moves {
                    decode_row::<V>(work.table_dtype, weights.in_buffer(row), &mut values);
                    decode_row::<V>(average_dtype, state.in_buffer(row), &mut averages);
                    move_toward(&mut values, &averages, kept);
                    encode_row::<V>(average_dtype, &values, None, state.in_buffer(row));
                }
                if swaps {
                    decode_row::<V>(average_dtype, state.in_buffer(row), &mut averages);
                    encode_row::<V>(work.table_dtype, &averages, None, weights.in_buffer(row));
                }
                if moves && work.resets != 0 {
                    state.in_buffer(row).write_bytes(0, table.dim * average_dtype.size());
                }
            }
        }
    }
}
