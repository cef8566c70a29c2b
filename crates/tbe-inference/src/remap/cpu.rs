//! Remapping on the CPU.

use super::{Map, NAME, hash};
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_segments::{HostInts, Ints, Operator, check};
use fbgemm_tbe_common::internal::batch::{Checked, HostBatch};
use std::ops::Range;

/// One table's part of a map.
struct Part<'a> {
    hashed: bool,
    entries: HostInts<'a>,
    own: Range<usize>,
}

impl Part<'_> {
    /// Indices from 0 to below this have a row, or were pruned.
    fn limit(&self) -> usize {
        if self.hashed || self.own.is_empty() { i64::MAX as usize } else { self.own.len() }
    }

    /// `index` is -1 or below the limit.
    #[inline]
    fn row(&self, index: i64, wide: bool) -> i64 {
        match self.hashed {
            _ if index == -1 || self.own.is_empty() => index,
            true => hash::find(self.entries, &self.own, index, wide).map_or(-1, |slot| self.entries.get(2 * slot + 1)),
            false => self.entries.get(self.own.start + index as usize),
        }
    }
}

fn parts<'a>(op: &Operator<'_>, map: &'a Map<'_>) -> Result<impl Fn(usize) -> Part<'a> + Sync> {
    check::offsets(op, &map.offsets, map.count)?;
    let hashed = map.hashed;
    let entries = map.entries.host()?;
    let offsets = map.offsets.host()?;
    Ok(move |table| Part { hashed, entries, own: offsets.get(table) as usize..offsets.get(table + 1) as usize })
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
    let part = parts(op, map)?;
    let limits = limits.map(Ints::host).transpose()?;
    let wide = rows.dtype() == DType::I64;
    let host = HostBatch::new(op, batch)?;
    // SAFETY: there is a row for each lookup.
    (0..host.stray_lookups()).for_each(|at| unsafe { store(rows, at, -1) });
    host.for_each_span(op, &|span| {
        let part = part(span.feature.table.first_row);
        let limit =
            part.limit().min(limits.map_or(usize::MAX, |limits| limits.get(span.feature_index).max(0) as usize));
        host.indices.for_each(span.lookups.clone(), |at, mut index| {
            if index as usize >= limit && index != -1 {
                host.repairs.index(span.feature_index, at, index, limit);
                index = if limit > 0 { 0 } else { -1 };
            }
            // SAFETY: there is a row for each lookup, and no other span has this one.
            unsafe { store(rows, at, part.row(index, wide)) };
        });
        Ok(())
    })?;
    host.repairs.finish(NAME, batch.plan.bounds_check(), None)
}

pub(super) fn rows(
    op: &Operator<'_>,
    map: &Map<'_>,
    tables: &Ints<'_>,
    indices: &Ints<'_>,
    rows: &Tensor,
) -> Result<()> {
    let part = parts(op, map)?;
    let [of_row, given] = [tables.host()?, indices.host()?];
    op.try_ranges(indices.len(), 1 << 14, &|range| {
        range.into_iter().try_for_each(|at| {
            let part = part(check::index(tables.name(), at, of_row.get(at), map.tables())?);
            let index = given.get(at);
            if index != -1 {
                check::index(indices.name(), at, index, part.limit())?;
            }
            // SAFETY: there is a row for each index, and no other range has this one.
            unsafe { store(rows, at, part.row(index, rows.dtype() == DType::I64)) };
            Ok(())
        })
    })
}
