//! Pruning during training on the CPU.

use super::{Feature, Sampling};
use fbgemm_core::{DType, Result, Tensor, ViewMut};
use fbgemm_segments::{Ints, Operator, check};

pub(super) fn init(_: &Operator<'_>, addresses: ViewMut<'_>, rows: usize) -> Result<()> {
    for (id, row) in addresses.into_slice::<i64>()?.iter_mut().enumerate() {
        *row = if id < rows { id as i64 } else { 0 };
    }
    Ok(())
}

pub(super) fn reassign(
    op: &Operator<'_>,
    addresses: ViewMut<'_>,
    utilities: ViewMut<'_>,
    sampling: Sampling,
    decay: f32,
) -> Result<Tensor> {
    let addresses = addresses.into_slice::<i64>()?;
    let utilities = utilities.into_slice::<f32>()?;
    utilities.iter_mut().for_each(|utility| *utility *= decay);
    let Sampling { first, stride, count, rank } = sampling;
    let mut sample: Vec<_> = (0..count).map(|i| utilities[first + i * stride].max(0.0).abs()).collect();
    let threshold = if count > 0 { *sample.select_nth_unstable_by(rank, f32::total_cmp).1 } else { 0.0 };
    let is_above = |id: usize| utilities[id] > threshold;
    let losers: Vec<_> = (0..addresses.len()).filter(|&id| addresses[id] != 0 && !is_above(id)).collect();
    let winners: Vec<_> = (0..addresses.len()).filter(|&id| addresses[id] == 0 && is_above(id)).collect();
    let mut moved = Vec::new();
    for (loser, winner) in losers.into_iter().zip(winners) {
        addresses.swap(loser, winner);
        moved.push(addresses[winner]);
    }
    op.copy(&moved)
}

/// The position of each index of these features, and its linear index among all `ids`.
fn linearize(indices: &Ints<'_>, features: &[Feature], offsets: &Ints<'_>, ids: usize) -> Result<Vec<(usize, usize)>> {
    let name = offsets.name();
    let indices = indices.host()?;
    let offsets = offsets.host()?;
    let mut lookups = Vec::new();
    for Feature { table, indices: range } in features {
        let start = check::within(name, *table, offsets.get(*table), 0, ids)?;
        let end = check::within(name, table + 1, offsets.get(table + 1), start, ids)?;
        for position in range.clone() {
            lookups.push((position, start + check::index("values", position, indices.get(position), end - start)?));
        }
    }
    Ok(lookups)
}

pub(super) fn remap(
    _: &Operator<'_>,
    indices: &Ints<'_>,
    features: &[Feature],
    addresses: &Ints<'_>,
    offsets: &Ints<'_>,
    rows: &mut Tensor,
) -> Result<()> {
    let lookups = linearize(indices, features, offsets, addresses.len())?.into_iter();
    let addresses = addresses.host()?;
    if rows.dtype() == DType::I64 {
        let rows = rows.view_mut().into_slice::<i64>()?;
        lookups.for_each(|(position, id)| rows[position] = addresses.get(id));
    } else {
        let rows = rows.view_mut().into_slice::<i32>()?;
        lookups.for_each(|(position, id)| rows[position] = addresses.get(id) as i32);
    }
    Ok(())
}

pub(super) fn count(
    _: &Operator<'_>,
    indices: &Ints<'_>,
    features: &[Feature],
    offsets: &Ints<'_>,
    utilities: ViewMut<'_>,
) -> Result<()> {
    let utilities = utilities.into_slice::<f32>()?;
    let mut ids: Vec<_> =
        linearize(indices, features, offsets, utilities.len())?.into_iter().map(|(_, id)| id).collect();
    ids.sort_unstable();
    ids.chunk_by(|a, b| a == b).for_each(|run| utilities[run[0]] += run.len() as f32);
    Ok(())
}
