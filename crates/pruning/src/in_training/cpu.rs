//! Pruning during training on the CPU.

use super::Feature;
use fbgemm_core::{DType, Result, Tensor, ViewMut};
use fbgemm_segments::{Ints, Operator, check};

pub(super) fn init(_: &Operator<'_>, addresses: ViewMut<'_>, rows: usize) -> Result<()> {
    addresses
        .into_slice::<i64>()?
        .iter_mut()
        .enumerate()
        .for_each(|(id, row)| *row = if id < rows { id as i64 } else { 0 });
    Ok(())
}

pub(super) fn reassign(
    op: &Operator<'_>,
    addresses: ViewMut<'_>,
    utilities: ViewMut<'_>,
    [first, stride, count, rank]: [usize; 4],
    decay: f32,
) -> Result<Tensor> {
    let addresses = addresses.into_slice::<i64>()?;
    let utilities = utilities.into_slice::<f32>()?;
    utilities.iter_mut().for_each(|utility| *utility *= decay);
    let mut sample: Vec<_> = (0..count).map(|i| utilities[first + i * stride].max(0.0).abs()).collect();
    let threshold = if count > 0 { *sample.select_nth_unstable_by(rank, f32::total_cmp).1 } else { 0.0 };
    let those = |above: bool| {
        (0..addresses.len()).filter(|&id| (utilities[id] > threshold, addresses[id] == 0) == (above, above)).collect()
    };
    let (losers, winners): (Vec<_>, Vec<_>) = (those(false), those(true));
    let moved = losers.into_iter().zip(winners).map(|(loser, winner)| {
        addresses.swap(loser, winner);
        addresses[winner]
    });
    op.copy(&moved.collect::<Vec<_>>())
}

/// The position of each index of these features, and its place among all `ids`.
fn places(indices: &Ints<'_>, features: &[Feature], offsets: &Ints<'_>, ids: usize) -> Result<Vec<(usize, usize)>> {
    let name = offsets.name();
    let indices = indices.host()?;
    let offsets = offsets.host()?;
    let mut places = Vec::new();
    for Feature { table, indices: range } in features {
        let start = check::within(name, *table, offsets.get(*table), 0, ids)?;
        let end = check::within(name, table + 1, offsets.get(table + 1), start, ids)?;
        for at in range.clone() {
            places.push((at, start + check::index("values", at, indices.get(at), end - start)?));
        }
    }
    Ok(places)
}

pub(super) fn remap(
    _: &Operator<'_>,
    indices: &Ints<'_>,
    features: &[Feature],
    [addresses, offsets]: [&Ints<'_>; 2],
    rows: &mut Tensor,
) -> Result<()> {
    let places = places(indices, features, offsets, addresses.len())?.into_iter();
    let addresses = addresses.host()?;
    if rows.dtype() == DType::I64 {
        let rows = rows.view_mut().into_slice::<i64>()?;
        places.for_each(|(at, id)| rows[at] = addresses.get(id));
    } else {
        let rows = rows.view_mut().into_slice::<i32>()?;
        places.for_each(|(at, id)| rows[at] = addresses.get(id) as i32);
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
    let mut ids: Vec<_> = places(indices, features, offsets, utilities.len())?.into_iter().map(|(_, id)| id).collect();
    ids.sort_unstable();
    ids.chunk_by(|a, b| a == b).for_each(|run| utilities[run[0]] += run.len() as f32);
    Ok(())
}
