//! The update on the CPU.
//!
//! Tasks take even shares of the sorted lookups, cut where the row changes, so one thread sums a row's gradients, in
//! the order of the batch. It sums a few rows' gradients into a buffer that stays in L1, then applies the rule to
//! those rows while it prefetches the next few. Memory latency is the limit.

use super::Update;
use crate::rules::{Place, Rule, Step};
use fbgemm_core::{Context, DType, Result};
use fbgemm_simd::{MAX_LANES, Task, Vector, dispatch, prefetch};
use fbgemm_tbe_common::internal::TableLayout;
use fbgemm_tbe_common::internal::pool::{Sums, Term};
use fbgemm_tbe_common::internal::saved::HostSaved;
use std::ops::Range;

const TASK_LOOKUPS: Range<usize> = 256..4096;
/// The rows that are summed and then updated together: about this many elements, within these bounds.
const ROUND_ELEMENTS: usize = 1024;
const ROUND_ROWS: Range<usize> = 1..16;
/// The most terms that are added one after another in F32. The error of such a chain grows with its length, so the
/// chains of a hot row are added in F64.
const CHAIN: u32 = 1024;

pub(super) fn run(context: &Context, update: &Update<'_>) -> Result<()> {
    let saved = update.saved.on_host()?;
    if saved.header.refused != 0 {
        return Ok(());
    }
    let (keys, lookups, tables) = (saved.keys, saved.picks.len(), update.plan.table_layouts());
    // SAFETY: the state was checked for this context, and `update` borrows it.
    let step = unsafe { Step::new(&update.state, &update.settings, update.plan.table_dtype(), saved.header.step) };
    // The first place from `at` on whose key is at least `key`.
    let first_from = |at: usize, end: usize, key: usize| keys.partition_point(at..end, |other| other < key);
    let row_start = |at: usize| if at == 0 { 0 } else { first_from(at, lookups, keys.get(at - 1).saturating_add(1)) };

    let grain = (lookups / (4 * context.threads())).clamp(TASK_LOOKUPS.start, TASK_LOOKUPS.end);
    context.parallel_ranges(lookups, grain, &|range| {
        let (mut start, end) = (row_start(range.start), row_start(range.end));
        while start < end && keys.get(start) < update.plan.rows() {
            let table = &tables[tables.partition_point(|table| table.first_row <= keys.get(start)) - 1];
            let stop = first_from(start + 1, end, table.first_row + table.rows);
            update_table(context, update, &step, &saved, table, start..stop);
            start = stop;
        }
    });
    // SAFETY: the pointer is null or to a seed and a counter, and the tasks have ended.
    if let Some([_, counter]) = unsafe { update.state.rounding.cast::<[u64; 2]>().as_mut() } {
        *counter = counter.wrapping_add(1);
    }
    Ok(())
}

/// Updates the rows of `lookups`, which hold all the lookups of those rows.
fn update_table(
    context: &Context,
    update: &Update<'_>,
    step: &Step<'_>,
    saved: &HostSaved<'_>,
    table: &TableLayout,
    lookups: Range<usize>,
) {
    let (gradient, dtype, dim) = (update.gradient.params(), update.gradient.view().dtype(), table.dim);
    let round = (ROUND_ELEMENTS / dim).clamp(ROUND_ROWS.start, ROUND_ROWS.end);
    // Vectors that straddle cache lines would make each load wait for the store before it.
    let mut sums = vec![0f32; round * dim + MAX_LANES];
    let buffer = sums.as_mut_ptr().map_addr(|address| address.next_multiple_of(4 * MAX_LANES));

    let count = lookups.len();
    let (mut terms, mut borders, mut places) =
        (Vec::with_capacity(count), Vec::with_capacity(count + 1), Vec::<Place>::with_capacity(count));
    for at in lookups {
        let key = saved.keys.get(at);
        let Some(row) = key.checked_sub(table.first_row).filter(|&row| row < table.rows) else { continue };
        if places.last().is_none_or(|place| place.key != key) {
            let element = table.start + row * dim;
            // SAFETY: the rows were checked for this device and this many lookups.
            let weights = unsafe { update.state.rows.row(element * step.dtype.size(), at) };
            places.push(Place { gradient: buffer, weights, dim, key, element });
            borders.push(terms.len() as u32);
        }
        let source = saved.sources.get(saved.picks[at] as usize);
        if let Some((start, source)) = source.and_then(|source| Some((gradient.locate(source.gradient, dim)?, source)))
        {
            terms.push(Term { row: gradient.data.wrapping_add(start * dtype.size()), scale: source.scale });
        }
    }
    borders.push(terms.len() as u32);

    places.iter().take(round).for_each(|place| fetch(update.rule, step, place));
    for first in (0..places.len()).step_by(round) {
        let end = places.len().min(first + round);
        // SAFETY: `locate` found every term inside the gradient, and the buffer has room for a round.
        unsafe { sum_rows(context, (&terms, dtype), &borders[first..=end], dim, buffer) };
        dispatch(context, Round { rule: update.rule, step, places: &places[first..], count: end - first });
    }
}

/// Writes the sum of the terms between each two borders.
///
/// # Safety
/// The terms must be live rows of this type and width, and `to` must have room for the sums and a vector more.
unsafe fn sum_rows(context: &Context, (terms, dtype): (&[Term], DType), borders: &[u32], dim: usize, to: *mut f32) {
    let sum = |borders: &[u32], to: *mut f32| {
        let sums =
            Sums { dim, terms, borders, mean: false, output: to.cast(), output_dtype: DType::F32, output_stride: dim };
        // SAFETY: the caller's promise.
        unsafe { sums.of_floats(context, dtype) }
    };
    if borders.windows(2).all(|row| row[1] - row[0] <= CHAIN) {
        return sum(borders, to);
    }
    let mut totals = vec![0f64; dim];
    for (row, to) in borders.windows(2).zip((0..).map(|row| to.wrapping_add(row * dim))) {
        if row[1] - row[0] <= CHAIN {
            sum(row, to);
            continue;
        }
        totals.fill(0.0);
        // SAFETY: the caller's promise, and each chain's sum is written before it is read.
        unsafe {
            for start in (row[0]..row[1]).step_by(CHAIN as usize) {
                sum(&[start, row[1].min(start + CHAIN)], to);
                totals.iter_mut().enumerate().for_each(|(at, total)| *total += f64::from(to.add(at).read()));
            }
            totals.iter().enumerate().for_each(|(at, &total)| to.add(at).write(total as f32));
        }
    }
}

#[inline(always)]
fn fetch(rule: Rule, step: &Step<'_>, place: &Place) {
    // The processor's own prefetcher follows a longer row.
    let dim = place.dim.min(512);
    prefetch(place.weights, dim * step.dtype.size());
    for slot in &step.state.momentum[..rule.element_states()] {
        prefetch(slot.wrapping_add(place.element).cast(), dim * 4);
    }
    if rule.has_row_state() {
        prefetch(step.state.momentum[rule.element_states()].wrapping_add(place.key).cast(), 1);
    }
}

/// Applies the rule to the first `count` places, whose sums lie one after another in the buffer.
struct Round<'a> {
    rule: Rule,
    step: &'a Step<'a>,
    places: &'a [Place],
    count: usize,
}

impl Task for Round<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        for (i, place) in self.places[..self.count].iter().enumerate() {
            if let Some(later) = self.places.get(i + self.count) {
                fetch(self.rule, self.step, later);
            }
            let place = Place { gradient: place.gradient.wrapping_add(i * place.dim), ..*place };
            // SAFETY: the row is inside its table, and keys are sorted, so no other task has it.
            unsafe { self.rule.apply::<V>(self.step, &place) };
        }
    }
}
