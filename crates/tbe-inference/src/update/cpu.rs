//! Replacing rows on the CPU. Everything is checked before anything is written.

use super::Updates;
use crate::numbers::{MANAGED, MANAGED_CACHING, SPARSE_TYPES};
use fbgemm_core::{Result, View, ViewMut};
use fbgemm_segments::check::{index, within};
use fbgemm_segments::{Ints, Operator};
use std::ops::Range;

pub(super) fn scatter(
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

/// Where one new row goes.
struct RowCopy {
    is_managed: bool,
    /// Where it starts in its table's buffer.
    table_start: usize,
    cache_start: Option<usize>,
    /// Its bytes among those of all new rows.
    source: Range<usize>,
}

pub(super) fn described(_: &Operator<'_>, mut updates: Updates<'_>) -> Result<()> {
    let dev_weights = bytes_or_none(updates.dev_weights.take())?;
    let uvm_weights = bytes_or_none(updates.uvm_weights.take())?;
    let cache = bytes_or_none(updates.cache.take())?;
    let copies = plan_copies(&updates, dev_weights.len(), uvm_weights.len())?;
    let from = updates.bytes.view().as_bytes()?;
    for copy in copies {
        let row = &from[copy.source];
        let buffer = if copy.is_managed { &mut *uvm_weights } else { &mut *dev_weights };
        buffer[copy.table_start..][..row.len()].copy_from_slice(row);
        if let Some(start) = copy.cache_start {
            cache[start..][..row.len()].copy_from_slice(row);
        }
    }
    Ok(())
}

fn bytes_or_none(buffer: Option<ViewMut<'_>>) -> Result<&mut [u8]> {
    buffer.map_or(Ok(&mut []), ViewMut::into_bytes)
}

/// Checks every value against the sizes of the buffers.
fn plan_copies(updates: &Updates<'_>, dev_bytes: usize, uvm_bytes: usize) -> Result<Vec<RowCopy>> {
    let types = updates.types.view().as_bytes()?;
    let placements = updates.placements.host()?;
    let starts = updates.starts.host()?;
    let columns = updates.columns.host()?;
    let tables = updates.tables.host()?;
    let rows = updates.rows.host()?;
    let offsets = updates.offsets.host()?;
    let lines = updates.lines.as_ref().map(Ints::host).transpose()?;
    let in_uvm = |t: usize| [MANAGED, MANAGED_CACHING].contains(&placements.get(t));

    let mut copies = Vec::new();
    for at in (0..rows.len()).filter(|&at| rows.get(at) != -1) {
        let t = index(updates.tables.name(), at, tables.get(at), starts.len())?;
        let is_managed = in_uvm(t);
        let buffer_bytes = if is_managed { uvm_bytes } else { dev_bytes };
        let row_type = SPARSE_TYPES[index("weights_tys", t, types[t].into(), SPARSE_TYPES.len())?];
        let left = within(updates.columns.name(), t, columns.get(t), 0, i32::MAX as usize)?;
        let right = within(updates.columns.name(), t + 1, columns.get(t + 1), left + 1, i32::MAX as usize)?;
        let row_bytes = row_type.used_bytes(right - left).next_multiple_of(updates.row_alignment);
        let first = within(updates.starts.name(), t, starts.get(t), 0, buffer_bytes)?;
        let later = (0..starts.len()).filter(|&other| in_uvm(other) == is_managed && starts.get(other) > first as i64);
        let end = later.fold(buffer_bytes, |end, other| end.min(starts.get(other) as usize));
        let row = index(updates.rows.name(), at, rows.get(at), (end - first) / row_bytes)?;
        let sources = (updates.bytes.view().len() + 1).saturating_sub(row_bytes);
        let source = index(updates.offsets.name(), at, offsets.get(at), sources)?;

        let line = lines.map_or(-1, |lines| lines.get(at));
        let mut cache_start = None;
        if line != -1 && placements.get(t) == MANAGED_CACHING {
            let usable_lines = if row_bytes <= updates.line_bytes { updates.cache_lines } else { 0 };
            cache_start = Some(updates.line_bytes * index("lxu_cache_locations", at, line, usable_lines)?);
        }
        let table_start = first + row * row_bytes;
        copies.push(RowCopy { is_managed, table_start, cache_start, source: source..source + row_bytes });
    }
    Ok(copies)
}
