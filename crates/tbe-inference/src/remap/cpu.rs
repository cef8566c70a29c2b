//! Remapping on the CPU.

use super::{Map, NAME, hash};
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_segments::{HostInts, Ints, Operator, check};
use fbgemm_tbe_common::internal::batch::{Checked, HostBatch};
use std::ops::Range;

/// One table's part of a map.
struct TableMap<'a> {
    hashed: bool,
    entries: HostInts<'a>,
    range: Range<usize>,
}

impl TableMap<'_> {
    /// Indices from 0 to below this have a row, or were pruned.
    fn limit(&self) -> usize {
        if self.hashed || self.range.is_empty() { i64::MAX as usize } else { self.range.len() }
    }

    /// `index` is -1 or below the limit.
    #[inline]
    fn row(&self, index: i64, wide: bool) -> i64 {
        match self.hashed {
            _ if index == -1 || self.range.is_empty() => index,
            true => {
                hash::find(self.entries, &self.range, index, wide).map_or(-1, |slot| self.entries.get(2 * slot + 1))
            }
            false => self.entries.get(self.range.start + index as usize),
        }
    }
}

fn table_maps<'a>(op: &Operator<'_>, map: &'a Map<'_>) -> Result<impl Fn(usize) -> TableMap<'a> + Sync> {
    check::offsets(op, &map.offsets, map.count)?;
    let hashed = map.hashed;
    let entries = map.entries.host()?;
    let offsets = map.offsets.host()?;
    Ok(move |table| TableMap { hashed, entries, range: offsets.get(table) as usize..offsets.get(table + 1) as usize })
}

/// A row that the type cannot hold stays one that no table has.
///
/// # Safety
/// `at` must be inside the tensor, and no other thread may have it.
#[inline]
unsafe fn store(rows: &Tensor, at: usize, row: i64) {
    // SAFETY: the caller's promise.
    unsafe {
        match rows.dtype() {
            DType::I64 => rows.data::<i64>().add(at).write(row),
            _ => rows.data::<i32>().add(at).write(row.try_into().unwrap_or(i32::MIN)),
        }
    }
}

pub(super) fn lookups(
    op: &Operator<'_>,
    map: &Map<'_>,
    batch: &Checked<'_>,
    limits: Option<&Ints<'_>>,
    rows: &Tensor,
) -> Result<()> {
    let map_of = table_maps(op, map)?;
    let limits = limits.map(Ints::host).transpose()?;
    let wide = rows.dtype() == DType::I64;
    let host = HostBatch::new(op, batch)?;
    // SAFETY: there is a row for each lookup.
    host.stray_lookups().into_iter().flatten().for_each(|at| unsafe { store(rows, at, -1) });
    host.for_each_span(op, &|span| {
        let table_map = map_of(span.feature.table.first_row);
        let limit =
            table_map.limit().min(limits.map_or(usize::MAX, |limits| limits.get(span.feature_index).max(0) as usize));
        host.indices.for_each(span.lookups.clone(), |at, mut index| {
            if index as usize >= limit && index != -1 {
                host.bounds_errors.index(span.feature_index, at, index, limit);
                index = if limit > 0 { 0 } else { -1 };
            }
            // SAFETY: there is a row for each lookup, and no other span has this one.
            unsafe { store(rows, at, table_map.row(index, wide)) };
        });
        Ok(())
    })?;
    host.bounds_errors.finish(NAME, batch.plan.bounds_check(), None)
}

pub(super) fn rows(
    op: &Operator<'_>,
    map: &Map<'_>,
    tables: &Ints<'_>,
    indices: &Ints<'_>,
    rows: &Tensor,
) -> Result<()> {
    let map_of = table_maps(op, map)?;
    let host_tables = tables.host()?;
    let host_indices = indices.host()?;
    op.try_ranges(indices.len(), 1 << 14, &|range| {
        range.into_iter().try_for_each(|at| {
            let table_map = map_of(check::index(tables.name(), at, host_tables.get(at), map.tables())?);
            let index = host_indices.get(at);
            if index != -1 {
                check::index(indices.name(), at, index, table_map.limit())?;
            }
            // SAFETY: there is a row for each index, and no other range has this one.
            unsafe { store(rows, at, table_map.row(index, rows.dtype() == DType::I64)) };
            Ok(())
        })
    })
}
