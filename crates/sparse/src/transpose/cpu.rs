//! One thread sorts the lookups by comparison.

use super::{FEATURES, Kind, Lookups, RUNS, Transposed};
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_segments::Operator;
use fbgemm_segments::check::{self, Rule};

pub(super) fn run(_: &Operator<'_>, lookups: &Lookups<'_>, result: &Transposed) -> Result<()> {
    let first_rows = lookups.first_rows.host()?;
    let indices = lookups.indices.host()?;
    let offsets = lookups.offsets.host()?;
    let map = lookups.map.as_ref().map(|map| map.host()).transpose()?;
    let features = first_rows.len() - 1;
    let highest = i64::MAX >> (63 - lookups.bits);
    let mut pairs = Vec::with_capacity(indices.len());
    for bag in 0..offsets.len() - 1 {
        let label = match map {
            Some(map) => map.get(bag) & 0xFFFF_FFFF,
            None if lookups.kind == Kind::Bag => {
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
                Kind::Bag => label,
                Kind::Position => at * features as i64 + label,
                Kind::PositionInBag => (at - offsets.get(bag)) * features as i64 + label,
            };
            pairs.push((first + index as i64, origin));
        }
    }
    fill(&result.rows, pairs.iter().map(|pair| pair.0), 0);
    pairs.sort_by_key(|pair| pair.0);
    let runs: Vec<_> = pairs.chunk_by(|a, b| a.0 == b.0).map(|run| (run[0].0, run.len() as i64)).collect();
    let room = result.run_lengths.shape()[0];
    if runs.len() > room {
        return Err(Rule::AtMost.broken(RUNS, 0, runs.len() as i64, room as i64));
    }
    fill(&result.sorted_rows, pairs.iter().map(|pair| pair.0), 0);
    fill(&result.origins, pairs.iter().map(|pair| pair.1), 0);
    fill(&result.distinct_rows, runs.iter().map(|run| run.0), 0);
    fill(&result.run_lengths, runs.iter().map(|run| run.1), 0);
    fill(&result.runs, std::iter::empty(), runs.len() as i64);
    fill(
        &result.run_offsets,
        runs.iter().scan(0, |sum, run| Some(std::mem::replace(sum, *sum + run.1))),
        pairs.len() as i64,
    );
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
