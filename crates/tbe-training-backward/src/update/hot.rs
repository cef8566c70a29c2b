//! The gradient of a row that has many lookups, on the CPU.
//!
//! The error of an F32 sum grows with its length, so such a row's terms are added in chains, and those in F64. The
//! chains of a row that would keep one thread busy for longer than the others are summed by all threads beforehand.

use super::Update;
use super::terms::Terms;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::lists;
use fbgemm_core::{Context, Result};
use fbgemm_tbe_common::internal::saved::{HostSaved, Keys};
use std::ops::Range;

/// The most terms that are added one after another in F32.
pub(super) const CHAIN: usize = 1024;
/// Terms are listed this many at a time. Prefetching starts afresh with each list.
const LIST: usize = 4 * CHAIN;

/// The lookups of the first row that has more than `limit`. Such a row cannot lie between two probes.
pub(super) fn first_row_above(keys: Keys<'_>, lookups: Range<usize>, limit: usize) -> Option<Range<usize>> {
    (lookups.start + limit..lookups.end).step_by(limit).find_map(|probe| {
        let key = keys.get(probe);
        let start = keys.partition_point(probe - limit..probe, |other| other < key);
        let is_above = start + limit < lookups.end && keys.get(start + limit) == key;
        is_above.then(|| start..keys.partition_point(probe..lookups.end, |other| other == key))
    })
}

/// A row's lookups, a list at a time.
fn lists_of(lookups: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    lookups.clone().step_by(LIST).map(move |first| first..lookups.end.min(first + LIST))
}

/// The bounds of each chain in a list of this length.
fn chains_of(len: usize) -> impl Iterator<Item = [u32; 2]> {
    (0..len).step_by(CHAIN).map(move |start| [start as u32, len.min(start + CHAIN) as u32])
}

/// The sums of the chains of the hottest rows.
pub(super) struct HotRows {
    /// The first lookup of each row, and where its chains' sums are.
    rows: Vec<(usize, Range<usize>)>,
    sums: Vec<f32>,
}

impl HotRows {
    pub(super) fn new(context: &Context, update: &Update<'_>, saved: &HostSaved<'_>) -> Result<Self> {
        let threads = context.threads();
        let end = saved.keys.partition_point(0..saved.positions.len(), |key| key < update.plan.rows());
        let limit = if threads > 1 { LIST.max(end / (4 * threads)) } else { end + 1 };
        let mut rows = Vec::new();
        let mut tasks = Vec::new();
        let mut start = 0;
        let mut len = 0;
        while let Some(lookups) = first_row_above(saved.keys, start..end, limit) {
            let dim = super::cpu::table_of(update.plan, saved.keys.get(lookups.start)).dim;
            let first_sum = len;
            for list in lists_of(lookups.clone()) {
                lists::reserve(&mut tasks, 1)?;
                tasks.push((list.clone(), dim, len));
                len += list.len().div_ceil(CHAIN) * dim;
            }
            rows.push((lookups.start, first_sum..len));
            start = lookups.end;
        }
        let mut sums = lists::filled(0.0, len)?;
        let all_sums = Shared(sums.as_mut_ptr());
        context.parallel_for(tasks.len(), &|task| {
            let (list, dim, first_sum) = tasks[task].clone();
            let terms = Terms::new(context, &update.gradient, saved, dim, list.clone());
            let listed = terms.of(list);
            for (i, chain) in chains_of(listed.len()).enumerate() {
                // SAFETY: each task has its own part of the sums, with room for its chains.
                unsafe { terms.sum(&listed, &chain, all_sums.at(first_sum + i * dim)) };
            }
        });
        Ok(Self { rows, sums })
    }

    /// Writes the gradient of the one row of `lookups`, which are all that it has.
    pub(super) fn sum(&self, terms: &Terms<'_>, lookups: Range<usize>, gradient: &mut [f32]) {
        assert_eq!(gradient.len(), terms.dim());
        let mut totals = vec![0f64; gradient.len()];
        let mut add = |chain: &[f32]| totals.iter_mut().zip(chain).for_each(|(total, &sum)| *total += f64::from(sum));
        if let Ok(row) = self.rows.binary_search_by_key(&lookups.start, |(start, _)| *start) {
            self.sums[self.rows[row].1.clone()].chunks(gradient.len()).for_each(add);
        } else {
            for listed in lists_of(lookups).map(|list| terms.of(list)) {
                for chain in chains_of(listed.len()) {
                    // SAFETY: the gradient has room for one sum.
                    unsafe { terms.sum(&listed, &chain, gradient.as_mut_ptr()) };
                    add(gradient);
                }
            }
        }
        gradient.iter_mut().zip(totals).for_each(|(value, total)| *value = total as f32);
    }
}
