//! The update on the CPU.
//!
//! Tasks take even shares of the sorted lookups, cut where the row changes, so one thread sums a row's gradients, in
//! the order of the batch. It sums a few rows' gradients into a buffer that stays in L1, then applies the optimizer to
//! those rows while it prefetches the next few. Memory latency is the limit.
//!
//! A task's lists do not grow with the batch, so that no lack of memory can stop an update half way.

use super::hot::{CHAIN, HotRows, first_row_above};
use super::staging::Staging;
use super::terms::Terms;
use super::{NAME, Update};
use crate::optimizers::{OptimizerKind, RowRef, Step};
use crate::progress::{AVERAGED, describe_skipped};
use crate::state::ROW_SLOTS;
use fbgemm_core::{Context, DType, Result};
use fbgemm_simd::{MAX_LANES, Task, Vector, dispatch, load, prefetch};
use fbgemm_tbe_common::Plan;
use fbgemm_tbe_common::internal::saved::HostSaved;
use fbgemm_tbe_common::internal::{TableLayout, TableRows};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

const TASK_LOOKUPS: Range<usize> = 256..16384;
/// A task lists about this many at a time.
const PIECE_LOOKUPS: usize = 2048;
/// The rows that are summed and then updated together: about this many elements, within these bounds.
const ROUND_ELEMENTS: usize = 1024;
const ROUND_ROWS: Range<usize> = 1..16;

pub(super) fn run(context: &Context, update: &Update<'_>) -> Result<()> {
    let saved = update.saved.on_host()?;
    if saved.header.refused != 0 {
        return Ok(());
    }
    let progress = update.state.progress;
    // SAFETY: the state was checked for this context, and `update` borrows it.
    let settings = unsafe { update.settings.current(progress.hyper) };
    // SAFETY: as above.
    let number = unsafe { progress.step.as_ref() }.map_or(saved.header.step, |steps| steps.wrapping_add(1));
    let dtype = if update.dtype == DType::U8 { DType::F32 } else { update.dtype };
    // SAFETY: the state was checked for this context, and `update` borrows it.
    let step = unsafe { Step::new(&update.state, &settings, dtype, number) };

    let keys = saved.keys;
    let lookups = saved.positions.len();
    let hot_rows = HotRows::new(context, update, &saved)?;
    // The first position from `at` on whose key is at least `key`.
    let first_from = |at: usize, end: usize, key: usize| keys.partition_point(at..end, |other| other < key);
    let row_start = |at: usize| if at == 0 { 0 } else { first_from(at, lookups, keys.get(at - 1).saturating_add(1)) };
    let tally = Tally::default();
    let grain = (lookups / (4 * context.threads())).clamp(TASK_LOOKUPS.start, TASK_LOOKUPS.end);
    context.parallel_ranges(lookups, grain, &|range| {
        let mut start = row_start(range.start);
        let end = row_start(range.end);
        while start < end && keys.get(start) < update.plan.rows() {
            let table = table_of(update.plan, keys.get(start));
            let stop = first_from(start + 1, end, table.first_row + table.rows);
            TableUpdate::new(context, update, &step, &saved, &hot_rows, table, start..stop).run(start..stop, &tally);
            start = stop;
        }
    });
    finish(update, tally);
    Ok(())
}

/// The table that has the row with this key.
pub(super) fn table_of(plan: &Plan, key: usize) -> &TableLayout {
    let tables = plan.table_layouts();
    &tables[tables.partition_point(|table| table.first_row <= key) - 1]
}

/// The rows of an update, and those of them whose gradient is not finite.
#[derive(Default)]
struct Tally {
    rows: AtomicUsize,
    skipped: AtomicUsize,
}

impl Tally {
    fn add(&self, rows: usize, skipped: usize) {
        self.rows.fetch_add(rows, Ordering::Relaxed);
        self.skipped.fetch_add(skipped, Ordering::Relaxed);
    }
}

/// Reports the skipped rows, and counts the step unless every row was skipped.
fn finish(update: &Update<'_>, tally: Tally) {
    let progress = update.state.progress;
    let skipped = tally.skipped.into_inner();
    if skipped > 0 {
        log::warn!("{}", describe_skipped([skipped as i64, 0, 0, 0]).during(NAME));
        // SAFETY: the pointer is null or was checked for this context, `update` borrows it, and the tasks have ended.
        if let Some(total) = unsafe { progress.skipped.as_mut() } {
            *total = total.wrapping_add(skipped as i64);
        }
        if skipped == tally.rows.into_inner() {
            return;
        }
    }
    // SAFETY: as above.
    let Some(counter) = (unsafe { progress.counter.as_mut() }) else { return };
    counter.updates = counter.updates.wrapping_add(update.state.stochastic_rounding);
    // SAFETY: as above.
    if let Some(step) = unsafe { progress.step.as_mut() } {
        *step = step.wrapping_add(1);
        counter.flags &= !AVERAGED;
    }
}

/// One task's work on one table.
struct TableUpdate<'a> {
    context: &'a Context,
    update: &'a Update<'a>,
    step: &'a Step<'a>,
    saved: &'a HostSaved<'a>,
    hot_rows: &'a HotRows,
    table: &'a TableLayout,
    terms: Terms<'a>,
    weights: TableRows,
    slots: [TableRows; ROW_SLOTS],
}

impl<'a> TableUpdate<'a> {
    fn new(
        context: &'a Context,
        update: &'a Update<'a>,
        step: &'a Step<'a>,
        saved: &'a HostSaved<'a>,
        hot_rows: &'a HotRows,
        table: &'a TableLayout,
        lookups: Range<usize>,
    ) -> Self {
        let plan = update.plan;
        let state = &update.state;
        // SAFETY: the weights and the slots were checked for this device and this plan.
        let weights = unsafe { state.rows.table(plan, table, update.dtype, true) };
        let slots = std::array::from_fn(|slot| match state.slots[slot].exists() {
            // SAFETY: as above.
            true => unsafe {
                state.slots[slot].table(plan, table, state.slot_dtype(slot), slot < update.kind.element_states())
            },
            false => TableRows::NONE,
        });
        let terms = Terms::new(context, &update.gradient, saved, table.dim, lookups);
        Self { context, update, step, saved, hot_rows, table, terms, weights, slots }
    }

    /// Updates the rows of `lookups`, which hold all the lookups of those rows.
    fn run(&self, lookups: Range<usize>, tally: &Tally) {
        // Vectors that straddle cache lines would make each load wait for the store before it.
        let mut sums = vec![0f32; self.rows_per_round() * self.table.dim + MAX_LANES];
        let buffer = sums.as_mut_ptr().map_addr(|address| address.next_multiple_of(4 * MAX_LANES));
        let staging = &mut Staging::new(self.update, self.table.dim, self.rows_per_round());
        let keys = self.saved.keys;
        let mut start = lookups.start;
        // SAFETY: the buffer has room for a round, and belongs to this call.
        unsafe {
            while start < lookups.end {
                let last_key = keys.get(lookups.end.min(start + PIECE_LOOKUPS) - 1);
                let end = keys.partition_point(start..lookups.end, |key| key <= last_key);
                while let Some(hot) = first_row_above(keys, start..end, CHAIN) {
                    self.update_rows(start..hot.start, buffer, staging, tally);
                    start = hot.end;
                    self.update_hot_row(hot, buffer, staging, tally);
                }
                self.update_rows(start..end, buffer, staging, tally);
                start = end;
            }
        }
    }

    fn rows_per_round(&self) -> usize {
        (ROUND_ELEMENTS / self.table.dim).clamp(ROUND_ROWS.start, ROUND_ROWS.end)
    }

    /// Updates rows that have at most a chain of lookups each.
    ///
    /// # Safety
    /// `buffer` must have room for a round, and nothing else may use it.
    unsafe fn update_rows(
        &self,
        lookups: Range<usize>,
        buffer: *mut f32,
        staging: &mut Option<Staging>,
        tally: &Tally,
    ) {
        let terms = self.terms.of(lookups.clone());
        let offsets = self.saved.keys.run_offsets(lookups.clone());
        let starts = &offsets[..offsets.len() - 1];
        let rows: Vec<_> = starts.iter().map(|&start| self.row_ref(lookups.start + start as usize, buffer)).collect();

        let round = self.rows_per_round();
        let mut skipped = 0;
        rows.iter().take(round).for_each(|row| self.prefetch(staging, row));
        for first in (0..rows.len()).step_by(round) {
            let end = rows.len().min(first + round);
            // SAFETY: the buffer has room for a round, which these rows are of.
            unsafe { self.terms.sum(&terms, &offsets[first..=end], buffer) };
            // SAFETY: the rows are this task's, and have their sums in the buffer.
            skipped += unsafe { self.apply(staging, &rows[first..], end - first) };
        }
        tally.add(rows.len(), skipped);
    }

    /// Updates the one row of `lookups`.
    ///
    /// # Safety
    /// `buffer` must have room for a row, and nothing else may use it.
    unsafe fn update_hot_row(
        &self,
        lookups: Range<usize>,
        buffer: *mut f32,
        staging: &mut Option<Staging>,
        tally: &Tally,
    ) {
        let row = self.row_ref(lookups.start, buffer);
        self.prefetch(staging, &row);
        // SAFETY: the caller's promise.
        self.hot_rows.sum(&self.terms, lookups, unsafe { std::slice::from_raw_parts_mut(buffer, self.table.dim) });
        // SAFETY: the row is this task's, and has its sum in the buffer.
        tally.add(1, unsafe { self.apply(staging, &[row], 1) });
    }

    fn prefetch(&self, staging: &Option<Staging>, row: &RowRef) {
        match staging {
            Some(staging) => staging.prefetch(row),
            None => prefetch_row(self.update.kind, self.step, row),
        }
    }

    /// Runs a [`Round`], and returns the number of rows that it has skipped.
    ///
    /// # Safety
    /// The rows must come from `row_ref`, and the first `count`, at most a round, must have their sums in the buffer.
    unsafe fn apply(&self, staging: &mut Option<Staging>, rows: &[RowRef], count: usize) -> usize {
        let round =
            |rows: &[RowRef]| dispatch(self.context, Round { kind: self.update.kind, step: self.step, rows, count });
        let skipped = match staging {
            // SAFETY: the caller's promise, and the staging was made for this update and this table.
            Some(staging) => unsafe { staging.around(self.context, self.step, rows, count, round) },
            None => round(rows),
        };
        skipped.count_ones() as usize
    }

    /// The row that the sorted lookup `at` has.
    #[inline(always)]
    fn row_ref(&self, at: usize, gradient: *const f32) -> RowRef {
        let key = self.saved.keys.get(at);
        let row = key - self.table.first_row;
        // SAFETY: keys are sorted, and the first and last of this table's are its rows. The weights and the slots were
        // checked for this device and this many lookups.
        let weights = unsafe { self.weights.row(row, at) };
        // SAFETY: as above.
        let slots = self.slots.map(|slot| unsafe { slot.row(row, at) }.cast());
        RowRef { gradient, weights, slots, dim: self.table.dim, key }
    }
}

#[inline(always)]
fn prefetch_row(kind: OptimizerKind, step: &Step<'_>, row: &RowRef) {
    // The processor's own prefetcher follows a longer row.
    let dim = row.dim.min(512);
    prefetch(row.weights, dim * step.dtype.size());
    for slot in &row.slots[..kind.element_states()] {
        prefetch(slot.cast(), dim * 4);
    }
    if kind.has_row_state() {
        prefetch(row.slots[kind.element_states()].cast(), 1);
    }
}

/// Whether all of these values are finite.
///
/// # Safety
/// They must be readable.
#[inline(always)]
unsafe fn are_finite<V: Vector>(values: *const f32, len: usize) -> bool {
    // Zero times a finite number is zero, and times any other NaN. Four sums keep the additions independent.
    let zero = V::splat(0.0);
    let mut probes = [zero; 4];
    let mut at = 0;
    // SAFETY: the caller's promise.
    unsafe {
        while at + 4 * V::LANES <= len {
            for probe in &mut probes {
                *probe = V::load_f32(values.add(at)).mul_add(zero, *probe);
                at += V::LANES;
            }
        }
        while at < len {
            probes[0] = load::<V>(DType::F32, values.add(at).cast(), len - at).mul_add(zero, probes[0]);
            at += V::LANES;
        }
    }
    (probes[0] + probes[1] + (probes[2] + probes[3])).sum() == 0.0
}

/// Applies the optimizer to the first `count` rows, whose sums lie one after another in the buffer. The result has
/// a bit for each row that was skipped.
struct Round<'a> {
    kind: OptimizerKind,
    step: &'a Step<'a>,
    rows: &'a [RowRef],
    count: usize,
}

impl Task for Round<'_> {
    type Output = u32;

    #[inline(always)]
    fn run<V: Vector>(self) -> u32 {
        let RowRef { gradient: sums, dim, .. } = self.rows[0];
        // SAFETY: the buffer has a sum for each row of the round.
        let all_pass = self.kind == OptimizerKind::StoreGradient || unsafe { are_finite::<V>(sums, self.count * dim) };
        let mut skipped = 0;
        for (i, row) in self.rows[..self.count].iter().enumerate() {
            if let Some(later) = self.rows.get(i + self.count) {
                prefetch_row(self.kind, self.step, later);
            }
            let row = RowRef { gradient: sums.wrapping_add(i * dim), ..*row };
            // SAFETY: as above.
            if !all_pass && !unsafe { are_finite::<V>(row.gradient, dim) } {
                skipped |= 1 << i;
                continue;
            }
            // SAFETY: the row is inside its table, and keys are sorted, so no other task has it.
            unsafe { self.kind.apply::<V>(self.step, &row) };
        }
        skipped
    }
}
