//! One thread linearizes the indices, and all sort them.

use super::{FEATURES, Lookups, OriginKind, RUNS, Transposed};
use fbgemm_core::internal::lists::with_capacity;
use fbgemm_core::internal::sort::sort_keys;
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_segments::Operator;
use fbgemm_segments::check::{self, Violation};

pub(super) fn run(op: &Operator<'_>, lookups: &Lookups<'_>, result: &Transposed) -> Result<()> {
    let first_rows = lookups.first_rows.host()?;
    let indices = lookups.indices.host()?;
    let offsets = lookups.offsets.host()?;
    let map = lookups.map.as_ref().map(|map| map.host()).transpose()?;
    let features = first_rows.len() - 1;
    let highest = i64::MAX >> (63 - lookups.bits);
    let mut rows = with_capacity(indices.len())?;
    let mut origins = with_capacity(indices.len())?;
    for bag in 0..offsets.len() - 1 {
        let label = match map {
            Some(map) => map.get(bag) & 0xFFFF_FFFF,
            None if lookups.kind == OriginKind::Bag => {
                (((bag / lookups.samples) << lookups.sample_bits) | (bag % lookups.samples)) as i64
            }
            None => (bag / lookups.samples) as i64,
        };
        for at in offsets.get(bag)..offsets.get(bag + 1) {
            let feature = check::index(FEATURES, bag, label >> lookups.sample_bits, features)?;
            let first =
                check::within("hash_size_cumsum", feature, first_rows.get(feature), 0, highest as usize)? as i64;
            let index = check::within("indices", at as usize, indices.get(at as usize), 0, (highest - first) as usize)?;
            let origin = match lookups.kind {
                OriginKind::Bag => label,
                OriginKind::Position => at * features as i64 + label,
                OriginKind::PositionInBag => (at - offsets.get(bag)) * features as i64 + label,
            };
            rows.push(first as u64 + index as u64);
            origins.push(origin);
        }
    }
    let sorted = sort_keys(op, "indices", &rows)?;
    let runs: Vec<_> = sorted.runs(0..rows.len()).collect();
    let room = result.run_lengths.shape()[0];
    if runs.len() > room {
        return Err(Violation::AtMost.error(RUNS, 0, runs.len() as i64, room as i64));
    }
    fill(&result.rows, rows.iter().map(|&row| row as i64), 0);
    fill(&result.sorted_rows, sorted.keys.iter().map(|&row| row as i64), 0);
    fill(&result.origins, sorted.positions.iter().map(|&at| origins[at as usize]), 0);
    fill(&result.distinct_rows, runs.iter().map(|run| sorted.keys[run.start] as i64), 0);
    fill(&result.run_lengths, runs.iter().map(|run| run.len() as i64), 0);
    fill(&result.runs, std::iter::empty(), runs.len() as i64);
    fill(&result.run_offsets, runs.iter().map(|run| run.start as i64), rows.len() as i64);
    Ok(())
}

/// Writes all of a new list of `i32` or `i64`: these numbers, and then `rest`.
fn fill(list: &Tensor, numbers: impl Iterator<Item = i64>, rest: i64) {
    for (at, number) in (0..list.shape()[0]).zip(numbers.chain(std::iter::repeat(rest))) {
        // SAFETY: the list has this element, and nothing else uses it yet.
        unsafe {
            match list.dtype() {
                DType::I64 => list.data::<i64>().add(at).write(number),
                _ => list.data::<i32>().add(at).write(number as i32),
            }
        }
    }
}
