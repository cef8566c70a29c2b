//! A task takes a share of the joined rows, and copies the part of each segment that lies in it.

use super::{Job, Side};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{DType, Result};
use fbgemm_segments::Operator;

/// The bytes that a task copies.
const TASK_BYTES: usize = 1 << 18;

/// A side's checked offsets.
fn starts(op: &Operator<'_>, side: &Side<'_>, segments: usize) -> Result<Vec<usize>> {
    let offsets = side.offsets.as_ref().map(|offsets| offsets.checked(op)).transpose()?;
    Ok((0..=segments).map(|at| offsets.map_or(at * side.length, |offsets| offsets.start(at))).collect())
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let &Job { sides, row_bytes, .. } = job;
    let segments = sides.segments;
    let part_starts = [starts(op, &sides.each[0], segments)?, starts(op, &sides.each[1], segments)?];
    let joined_starts: Vec<_> = part_starts[0].iter().zip(&part_starts[1]).map(|(left, right)| left + right).collect();
    let parts = job.parts.map(Shared);
    let joined = Shared(job.joined);
    let is_split = job.offsets.is_none();

    let zero_outside = |to: &Shared<u8>, starts: &[usize], rows: usize| {
        for outside in [0..starts[0], starts[segments]..rows] {
            // SAFETY: the tensor is new, and checked offsets lie within its rows.
            unsafe { to.at(outside.start * row_bytes).write_bytes(0, outside.len() * row_bytes) };
        }
    };
    if let Some(offsets) = job.offsets {
        zero_outside(&joined, &joined_starts, sides.rows());
        for (at, &start) in joined_starts.iter().enumerate() {
            // SAFETY: the new offsets have an element for each start.
            unsafe {
                match offsets.dtype() {
                    DType::I32 => offsets.data::<i32>().add(at).write(start as i32),
                    _ => offsets.data::<i64>().add(at).write(start as i64),
                }
            }
        }
    } else {
        (0..2).for_each(|side| zero_outside(&parts[side], &part_starts[side], sides.each[side].rows));
    }
    if row_bytes == 0 {
        return Ok(());
    }

    op.parallel_ranges(sides.rows(), TASK_BYTES.div_ceil(row_bytes), &|rows| {
        let first = joined_starts[1..].partition_point(|&end| end <= rows.start);
        for segment in (first..segments).take_while(|&segment| joined_starts[segment] < rows.end) {
            for side in 0..2 {
                // The other side's rows that come before these in the joined tensor.
                let shift = part_starts[1 - side][segment + side];
                let start = rows.start.max(part_starts[side][segment] + shift);
                let end = rows.end.min(part_starts[side][segment + 1] + shift);
                if start >= end {
                    continue;
                }
                let in_part = parts[side].at((start - shift) * row_bytes);
                let in_joined = joined.at(start * row_bytes);
                let (from, to) = if is_split { (in_joined, in_part) } else { (in_part, in_joined) };
                // SAFETY: checked segments lie inside their tensors and are disjoint, as the tasks' rows are.
                unsafe { to.copy_from_nonoverlapping(from, (end - start) * row_bytes) };
            }
        }
    });
    Ok(())
}
