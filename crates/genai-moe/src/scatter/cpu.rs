//! Sorts the indices, and gives each task whole runs of equal ones.

use super::PaddedSources;
use crate::indexed::IndexedRows;
use fbgemm_core::Result;
use fbgemm_core::internal::lists::{filled, with_capacity};
use fbgemm_core::internal::sort::sort_keys;
use fbgemm_segments::check::{index, within};
use fbgemm_segments::{Ints, Operator};
use fbgemm_simd::{narrow, widen};

const ELEMENTS_PER_TASK: usize = 1 << 16;

pub(super) fn padded_sources(op: &Operator<'_>, counts: &Ints<'_>, ranks: usize, rows: usize) -> Result<PaddedSources> {
    let mut sources = filled(0i64, rows)?;
    let mut total = 0;
    for expert in 0..counts.len() {
        let count = within(counts.name(), expert, counts.host()?.get(expert), 0, rows - total)?;
        let rank = expert / (counts.len() / ranks);
        (total..total + count).for_each(|at| sources[at] = (rank * rows + at) as i64);
        total += count;
    }
    Ok(PaddedSources { total: op.copy(&[total as i64])?, sources: op.copy(&sources)? })
}

/// # Safety
/// The rows must be live on the CPU, and nothing else may use the table.
pub(super) unsafe fn run(op: &Operator<'_>, rows: &IndexedRows<'_>, _any_order: bool) -> Result<()> {
    let indices = rows.indices.host()?;
    let sources = rows.sources.map(Ints::host).transpose()?;
    let mut keys = with_capacity(indices.len())?;
    for at in 0..rows.valid.among(indices.len())? {
        keys.push(index(rows.indices.name(), at, indices.get(at), rows.table_rows)? as u64);
    }
    let sorted = sort_keys(op, rows.indices.name(), &keys)?;
    let runs = sorted.runs(0..keys.len()).collect::<Vec<_>>();
    let pitch = rows.row_bytes();
    op.parallel_ranges(runs.len(), ELEMENTS_PER_TASK.div_ceil(rows.width.max(1)), &|range| {
        let mut sums = vec![0.0; rows.width];
        let mut terms = vec![0.0; rows.width];
        for run in &runs[range] {
            // SAFETY: the indices are checked, and no other run has this row.
            unsafe {
                let row = rows.table.add(sorted.keys[run.start] as usize * pitch);
                widen(op, rows.dtype, row, &mut sums);
                for &at in &sorted.positions[run.clone()] {
                    let source = sources.map_or(at as usize, |sources| sources.get(at as usize) as usize);
                    widen(op, rows.dtype, rows.gathered.add(source * pitch), &mut terms);
                    sums.iter_mut().zip(&terms).for_each(|(sum, term)| *sum += term);
                }
                narrow(op, &sums, rows.dtype, row);
            }
        }
    });
    Ok(())
}
