//! Gathering splits the indices among tasks. Adding groups them by row with a counting sort, and splits the rows.

use super::Lookup;
use crate::{Operator, check};
use fbgemm_core::internal::lists::filled;
use fbgemm_core::{DType, Result};
use fbgemm_simd::{Task, Vector, dispatch, load, prefetch, store};
use std::ops::Range;

/// The bytes that a task moves.
const TASK_BYTES: usize = 1 << 17;
/// How many rows ahead to prefetch, and at most how much of each.
const PREFETCH_DISTANCE: usize = 8;
const PREFETCH_BYTES: usize = 256;

/// Cuts `len` rows of each lookup into tasks, and runs all of those side by side.
fn run_tasks(
    op: &Operator<'_>,
    lookups: &[Lookup<'_>],
    len: impl Fn(&Lookup<'_>) -> usize,
    task: &(dyn Fn(usize, Range<usize>) -> Result<()> + Sync),
) -> Result<()> {
    let mut tasks = Vec::new();
    let mut bytes = 0usize;
    for (table_index, lookup) in lookups.iter().enumerate() {
        let len = len(lookup);
        let row = lookup.width * lookup.dtype.size() + 16;
        let grain = (TASK_BYTES / row).max(1);
        tasks.extend((0..len).step_by(grain).map(|start| (table_index, start..len.min(start + grain))));
        bytes = bytes.saturating_add(len.max(lookup.count).saturating_mul(row));
    }
    let grain = if bytes < TASK_BYTES { tasks.len().max(1) } else { 1 };
    op.try_ranges(tasks.len(), grain, &|range| {
        tasks[range].iter().try_for_each(|(table_index, rows)| task(*table_index, rows.clone()))
    })
}

/// # Safety
/// As for `gather_all`.
pub(super) unsafe fn gather(op: &Operator<'_>, lookups: &[Lookup<'_>]) -> Result<()> {
    run_tasks(op, lookups, |lookup| lookup.count, &|table_index, range| {
        let lookup = &lookups[table_index];
        // SAFETY: the caller's promise, and tasks have disjoint ranges.
        unsafe {
            match lookup.width * lookup.dtype.size() {
                4 => gather_rows(lookup, range, 4),
                8 => gather_rows(lookup, range, 8),
                bytes => gather_rows(lookup, range, bytes),
            }
        }
    })
}

#[inline(always)]
unsafe fn gather_rows(lookup: &Lookup<'_>, range: Range<usize>, bytes: usize) -> Result<()> {
    let indices = lookup.indices.host()?;
    let stride = lookup.stride * lookup.dtype.size();
    for at in range {
        if bytes > 8 && at + PREFETCH_DISTANCE < lookup.count {
            let ahead = (indices.get(lookup.first + at + PREFETCH_DISTANCE) as usize).wrapping_mul(bytes);
            prefetch(lookup.table.wrapping_add(ahead), bytes.min(PREFETCH_BYTES));
        }
        let row = check::index(lookup.indices.name(), lookup.first + at, indices.get(lookup.first + at), lookup.rows)?;
        let from = lookup.table.wrapping_add(row * bytes);
        let to = lookup.gathered.wrapping_add(at * stride);
        // SAFETY: the row is in the table, and callers pass a range of the gathered rows that is theirs alone.
        unsafe { to.copy_from_nonoverlapping(from, bytes) };
    }
    Ok(())
}

/// The positions of a lookup's indices, in order of row, and where each row's start.
#[derive(Default)]
struct Groups {
    positions: Vec<usize>,
    starts: Vec<usize>,
}

fn group(lookup: &Lookup<'_>) -> Result<Groups> {
    let indices = lookup.indices.host()?;
    let name = lookup.indices.name();
    let row = |at: usize| check::index(name, lookup.first + at, indices.get(lookup.first + at), lookup.rows);
    if lookup.width == 0 {
        for at in 0..lookup.count {
            row(at)?;
        }
        return Ok(Groups::default());
    }
    // Shifted by two while counting and by one while placing, each entry ends as its row's start.
    let mut groups = Groups { positions: filled(0, lookup.count)?, starts: filled(0, lookup.rows + 2)? };
    for at in 0..lookup.count {
        groups.starts[row(at)? + 2] += 1;
    }
    for row in 2..lookup.rows + 2 {
        groups.starts[row] += groups.starts[row - 1];
    }
    for at in 0..lookup.count {
        let next = &mut groups.starts[row(at)? + 1];
        groups.positions[*next] = at;
        *next += 1;
    }
    Ok(groups)
}

/// # Safety
/// As for `scatter_add_all`.
pub(super) unsafe fn scatter_add(op: &Operator<'_>, lookups: &[Lookup<'_>]) -> Result<()> {
    let groups = lookups.iter().map(group).collect::<Result<Vec<_>>>()?;
    run_tasks(op, lookups, |lookup| if lookup.width == 0 { 0 } else { lookup.rows }, &|table_index, rows| {
        dispatch(op, Sums { lookup: &lookups[table_index], groups: &groups[table_index], rows });
        Ok(())
    })
}

/// Made only by `scatter_add`, whose caller vouches for the lookup. No other task has these rows.
struct Sums<'a> {
    lookup: &'a Lookup<'a>,
    groups: &'a Groups,
    rows: Range<usize>,
}

impl Task for Sums<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        /// Vectors that are summed side by side.
        const STRIP: usize = 4;
        let Lookup { dtype, width, table, gathered, stride, .. } = *self.lookup;
        let size = dtype.size();
        let Groups { positions, starts } = self.groups;
        for row in self.rows {
            let group = &positions[starts[row]..starts[row + 1]];
            let to = table.wrapping_add(row * width * size);
            let from = |at: usize, column: usize| gathered.wrapping_add((at * stride + column) * size);
            for &at in positions.iter().skip(starts[row] + PREFETCH_DISTANCE).take(group.len().min(PREFETCH_DISTANCE)) {
                prefetch(from(at, 0), (width * size).min(PREFETCH_BYTES));
            }
            // SAFETY: `group` holds numbers of gathered rows, and no access goes beyond column `width`.
            unsafe {
                if group.is_empty() {
                    to.write_bytes(0, width * size);
                } else if dtype == DType::F64 {
                    for column in 0..width {
                        let terms = group.iter().map(|&at| from(at, column).cast::<f64>().read());
                        to.cast::<f64>().add(column).write(terms.sum());
                    }
                } else {
                    for first in (0..width).step_by(STRIP * V::LANES) {
                        let mut sums = [V::splat(0.0); STRIP];
                        let columns = (first..width).step_by(V::LANES);
                        for &at in group {
                            for (sum, column) in sums.iter_mut().zip(columns.clone()) {
                                *sum = *sum + load(dtype, from(at, column), width - column);
                            }
                        }
                        for (&sum, column) in sums.iter().zip(columns) {
                            store(sum, dtype, to.add(column * size), width - column);
                        }
                    }
                }
            }
        }
    }
}
