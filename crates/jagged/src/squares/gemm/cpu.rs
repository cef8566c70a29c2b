//! A task takes a band of the result's rows for one segment.

use super::{Job, Part, Unknown};
use fbgemm_core::Result;
use fbgemm_segments::Operator;
use fbgemm_segments::check::Violation;
use fbgemm_simd::gemm::{Gemm, Matrix};
use std::ops::Range;

/// The most rows of a band.
const BAND: usize = 256;

/// The rows and columns of one checked matrix that take part, and where they are in the three tensors.
struct Band {
    start: usize,
    pitch: usize,
    first_row: usize,
    first_column: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

fn bands(op: &Operator<'_>, job: &Job<'_>) -> Result<Vec<Band>> {
    let elements = job.packed.offsets.checked(op)?;
    let all_rows = job.by_rows.offsets.checked(op)?;
    let all_columns = job.by_columns.offsets.checked(op)?;
    let mut bands = Vec::new();
    for segment in 0..elements.segments() {
        let Range { start, end } = elements.range(segment);
        let rows = all_rows.range(segment);
        let columns = all_columns.range(segment);
        let due = rows.len().saturating_mul(columns.len()).saturating_add(start).min(i64::MAX as usize);
        if end != due {
            return Err(Violation::Exactly.error(job.packed.offsets.list.name(), segment + 1, end as i64, due as i64));
        }
        let height = rows.len().min(job.max_length);
        let width = columns.len().min(job.max_length);
        if height == 0 || width == 0 || job.width() == 0 {
            continue;
        }
        let by_columns = job.unknown == Unknown::ByColumns;
        let extent = if by_columns { width } else { height };
        bands.extend((0..extent).step_by(BAND).map(|first| {
            let part = first..extent.min(first + BAND);
            Band {
                start,
                pitch: columns.len(),
                first_row: rows.start,
                first_column: columns.start,
                rows: if by_columns { 0..height } else { part.clone() },
                columns: if by_columns { part } else { 0..width },
            }
        }));
    }
    Ok(bands)
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let bands = bands(op, job)?;
    let dtype = job.packed.view.dtype();
    let width = job.width();
    let at = |part: &Part<'_>, element: usize| part.view.as_ptr().wrapping_add(element * dtype.size());
    op.parallel_for(bands.len(), &|task| {
        let Band { start, pitch, first_row, first_column, ref rows, ref columns } = bands[task];
        let jagged = |part, first: usize, range: &Range<usize>| {
            Matrix::row_major(at(part, (first + range.start) * width), dtype, range.len(), width, width)
        };
        let corner = at(&job.packed, start + rows.start * pitch + columns.start);
        let packed = Matrix::row_major(corner, dtype, rows.len(), columns.len(), pitch);
        let by_rows = jagged(&job.by_rows, first_row, rows);
        let by_columns = jagged(&job.by_columns, first_column, columns);
        let (a, b, c) = match job.unknown {
            Unknown::Packed => (by_rows, by_columns.transposed(), packed),
            Unknown::ByRows => (packed, by_columns, by_rows),
            Unknown::ByColumns => (packed.transposed(), by_rows, by_columns),
        };
        let mut buffer = Vec::new();
        let accumulators = c.as_f32(&mut buffer);
        // SAFETY: checked segments lie inside their tensors, and bands are disjoint parts of the new result.
        unsafe {
            Gemm::default().multiply(op, a, b, accumulators, false);
            accumulators.store(op, c);
        }
    });
    Ok(())
}
