//! Replacing rows on the CPU. Everything is checked before anything is written.

use super::Updates;
use crate::RowType;
use fbgemm_core::{Result, View, ViewMut};
use fbgemm_segments::check::{index, within};
use fbgemm_segments::{Ints, Operator};

/// In the order of Python's `SparseType`.
const TYPES: [RowType; 7] =
    [RowType::F32, RowType::F16, RowType::Int8, RowType::Int4, RowType::Int2, RowType::BF16, RowType::FP8];
/// The numbers of Python's `EmbeddingLocation`.
const MANAGED: i64 = 1;
const MANAGED_CACHING: i64 = 2;

pub(super) fn place(
    _: &Operator<'_>,
    from: View<'_>,
    indices: Option<&Ints<'_>>,
    to: ViewMut<'_>,
    row_bytes: usize,
) -> Result<()> {
    let to = to.into_bytes()?;
    let used = from.shape()[1];
    let given = indices.map(Ints::host).transpose()?;
    let row = |at: usize| given.map_or(at as i64, |given| given.get(at));
    let kept = || (0..from.shape()[0]).filter(|&at| row(at) != -1);
    kept().try_for_each(|at| index("indices", at, row(at), to.len() / row_bytes).map(drop))?;
    let from = from.as_bytes()?;
    kept().for_each(|at| to[row(at) as usize * row_bytes..][..used].copy_from_slice(&from[at * used..][..used]));
    Ok(())
}

pub(super) fn described(_: &Operator<'_>, updates: Updates<'_>) -> Result<()> {
    let Updates { buffers, placements, starts, types, columns, bytes, tables, rows, offsets, lines, .. } = updates;
    let [own, managed, cache] = buffers.map(|buffer| buffer.map_or(Ok(&mut [][..]), ViewMut::into_bytes));
    let mut buffers = [own?, managed?, cache?];
    let types = types.view().as_bytes()?;
    let from = bytes.view().as_bytes()?;
    let [placement, start, column, table, row, offset] =
        [placements.host()?, starts.host()?, columns.host()?, tables.host()?, rows.host()?, offsets.host()?];
    let line = lines.as_ref().map(Ints::host).transpose()?;
    let buffer_of = |t: usize| usize::from([MANAGED, MANAGED_CACHING].contains(&placement.get(t)));

    let mut copies = Vec::new();
    for at in (0..rows.len()).filter(|&at| row.get(at) != -1) {
        let t = index(tables.name(), at, table.get(at), starts.len())?;
        let buffer = buffer_of(t);
        let row_type = TYPES[index("weights_tys", t, types[t].into(), TYPES.len())?];
        let left = within(columns.name(), t, column.get(t), 0, i32::MAX as usize)?;
        let dim = within(columns.name(), t + 1, column.get(t + 1), left + 1, i32::MAX as usize)? - left;
        let size = row_type.used_bytes(dim).next_multiple_of(updates.row_alignment);
        let first = within(starts.name(), t, start.get(t), 0, buffers[buffer].len())?;
        let later = (0..starts.len()).filter(|&other| buffer_of(other) == buffer && start.get(other) > first as i64);
        let end = later.fold(buffers[buffer].len(), |end, other| end.min(start.get(other) as usize));
        let to = first + size * index(rows.name(), at, row.get(at), (end - first) / size)?;
        let source = index(offsets.name(), at, offset.get(at), (from.len() + 1).saturating_sub(size))?;
        copies.push((buffer, to, source, size));
        if let Some(line) =
            line.map(|line| line.get(at)).filter(|&line| line != -1 && placement.get(t) == MANAGED_CACHING)
        {
            let [count, width] = updates.cache_shape;
            copies.push((
                2,
                width * index("lxu_cache_locations", at, line, if size <= width { count } else { 0 })?,
                source,
                size,
            ));
        }
    }
    copies
        .into_iter()
        .for_each(|(buffer, to, source, size)| buffers[buffer][to..][..size].copy_from_slice(&from[source..][..size]));
    Ok(())
}
