//! A task takes a feature, or numbers the distinct ids of a table.

use super::{Deduplicated, FeaturePlan, Features, IdRange, Survey, Tables};
use crate::lists::cpu::list;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::lists;
use fbgemm_core::internal::sort::sort_keys;
use fbgemm_core::{DType, Result};
use fbgemm_segments::{HostInts, Ints, Operator};
use std::ops::Range;
use std::sync::OnceLock;

/// Below this many ids, waking a thread costs more than it saves.
const FEW_IDS: usize = 1 << 12;

/// What `each` gives for the numbers below `count`.
fn map<T: Send + Sync>(
    op: &Operator<'_>,
    features: &Features<'_>,
    count: usize,
    each: impl Fn(usize) -> T + Sync,
) -> Vec<T> {
    let results: Vec<_> = (0..count).map(|_| OnceLock::new()).collect();
    let grain = if features.indices.len() < FEW_IDS { count.max(1) } else { 1 };
    op.parallel_ranges(count, grain, &|range| range.for_each(|at| _ = results[at].set(each(at))));
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

/// The positions of the ids of some features.
fn positions(offsets: HostInts<'_>, batch: usize, features: Range<usize>) -> Range<usize> {
    offsets.get(features.start * batch) as usize..offsets.get(features.end * batch) as usize
}

/// The range of each feature's ids.
pub(super) fn survey(
    op: &Operator<'_>,
    features: &Features<'_>,
    tables: &Ints<'_>,
    bases: &Ints<'_>,
) -> Result<Survey> {
    Ok(Survey { id_ranges: id_ranges(op, features)?, tables: tables.to_vec(op)?, bases: bases.to_vec(op)? })
}

fn id_ranges(op: &Operator<'_>, features: &Features<'_>) -> Result<Vec<IdRange>> {
    let offsets = features.offsets.host()?;
    let ids = features.indices.host()?;
    Ok(map(op, features, features.count, |feature| {
        let ids = positions(offsets, features.batch, feature..feature + 1).map(|at| ids.get(at));
        ids.map(|id| IdRange { min: id, max: id }).fold(IdRange::EMPTY, IdRange::union)
    }))
}

pub(super) fn hash_sizes(op: &Operator<'_>, features: &Features<'_>) -> Result<Tables> {
    let id_ranges = id_ranges(op, features)?;
    let dtype = features.indices.dtype();
    let sizes = list(op, dtype, features.count, |at| Ok(id_ranges[at].max.max(-1).wrapping_add(1)))?;
    let offsets = list(op, dtype, features.count + 1, |at| Ok(at as i64))?;
    Ok(Tables { sizes, offsets })
}

pub(super) fn unique(
    op: &Operator<'_>,
    features: &Features<'_>,
    plans: &[FeaturePlan],
    _bits: u32,
) -> Result<Deduplicated> {
    let offsets = features.offsets.host()?;
    let ids = features.indices.host()?;
    let batch = features.batch;
    let mut keys = lists::with_capacity(ids.len())?;
    for (feature, plan) in plans.iter().enumerate() {
        let key = |at: usize| (ids.get(at) as u64).wrapping_add(plan.shift);
        keys.extend(positions(offsets, batch, feature..feature + 1).map(key));
    }
    let sorted = sort_keys(op, "indices", &keys)?;
    // A table's runs of equal keys, under its first feature. Its keys fill the same range after the sort as before.
    let runs = |first: usize| {
        let end = if plans[first].first == first { plans[first].end } else { first };
        sorted.runs(positions(offsets, batch, first..end))
    };
    let counts = map(op, features, features.count, |first| runs(first).count());
    let mut starts = vec![0];
    for count in &counts {
        starts.push(starts[starts.len() - 1] + count);
    }

    // SAFETY: the tables' runs name every position once.
    let reverse = unsafe { op.uninit(DType::I64, &[ids.len()])? };
    let to = Shared(reverse.data::<i64>());
    let distinct = map(op, features, features.count, |first| {
        let mut distinct = Vec::with_capacity(counts[first]);
        for (run, rank) in runs(first).zip(starts[first]..) {
            let positions = &sorted.positions[run];
            for &at in positions {
                // SAFETY: each position is that of an id, and is in one run only.
                unsafe { to.at(at as usize).write(rank as i64) };
            }
            distinct.push(ids.get(positions[0] as usize));
        }
        distinct
    });
    let distinct = distinct.concat();
    let lengths = list(op, features.offsets.dtype(), features.count * batch, |bag| {
        let FeaturePlan { first, end, .. } = plans[bag / batch];
        let count = counts[first];
        let bags = (end - first) * batch;
        Ok((count / bags + usize::from(bag - first * batch < count % bags)) as i64)
    })?;
    let indices = list(op, features.indices.dtype(), distinct.len(), |at| Ok(distinct[at]))?;
    Ok(Deduplicated { lengths, indices, reverse_indices: reverse })
}
