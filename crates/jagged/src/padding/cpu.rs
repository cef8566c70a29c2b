//! Tasks take equal shares of the result's rows, and move each segment's part of them in one piece.

use super::{Job, Operation};
use crate::offsets::CheckedOffsets;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{Result, View};
use fbgemm_segments::Operator;
use fbgemm_simd::combine;
use std::ops::Range;

/// The bytes that a task writes.
const TASK_BYTES: usize = 1 << 18;

/// Nested offsets, checked, and the length that each level is padded to.
struct Tree<'a> {
    levels: Vec<CheckedOffsets<'a>>,
    max_lengths: &'a [usize],
}

impl<'a> Tree<'a> {
    fn new(op: &Operator<'_>, job: &Job<'a>) -> Result<Self> {
        let levels = job.levels.iter().map(|level| level.checked(op)).collect::<Result<_>>()?;
        Ok(Self { levels, max_lengths: job.max_lengths })
    }

    /// The rows of `level` that belong in one of its slots.
    #[inline]
    fn rows_in(&self, level: usize, slot: usize) -> Range<usize> {
        if level == 0 { self.levels[0].range(slot) } else { self.nested_rows_in(level, slot) }
    }

    fn nested_rows_in(&self, level: usize, slot: usize) -> Range<usize> {
        let length = self.max_lengths[level - 1];
        self.rows_in(level - 1, slot / length).nth(slot % length).map_or(0..0, |at| self.levels[level].range(at))
    }

    /// The slot of a segment of `level`, if it has one.
    #[inline]
    fn slot_of(&self, level: usize, segment: usize) -> Option<usize> {
        if level == 0 { Some(segment) } else { self.nested_slot_of(level - 1, segment) }
    }

    fn nested_slot_of(&self, above: usize, segment: usize) -> Option<usize> {
        let offsets = self.levels[above];
        let length = self.max_lengths[above];
        let parent = offsets.span().contains(&segment).then(|| offsets.segment_at(segment))?;
        let position = segment - offsets.start(parent);
        if position >= length {
            return None;
        }
        Some(self.slot_of(above, parent)? * length + position)
    }
}

/// The address of an operand, or null.
fn address(view: Option<&View<'_>>) -> Shared<u8> {
    Shared(view.map_or(std::ptr::null_mut(), |view| view.as_ptr().cast_mut()))
}

/// # Safety
/// `to` must be valid for `bytes`, which are whole elements of the filler's type.
#[inline]
unsafe fn fill(to: *mut u8, bytes: usize, filler: u64) {
    let pattern = filler.to_ne_bytes();
    // SAFETY: the caller's promise.
    unsafe {
        if filler == u64::from_ne_bytes([pattern[0]; 8]) {
            return to.write_bytes(pattern[0], bytes);
        }
        for word in 0..bytes / 8 {
            to.cast::<u64>().add(word).write_unaligned(filler);
        }
        for byte in bytes / 8 * 8..bytes {
            to.add(byte).write(pattern[byte % 8]);
        }
    }
}

pub(super) fn pad(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let tree = Tree::new(op, job)?;
    let last = job.levels.len() - 1;
    let row_bytes = job.row_bytes;
    let dtype = job.result.dtype();
    if job.result.view().is_empty() {
        return Ok(());
    }
    let values = address(job.values.as_ref());
    let addend = address(job.dense.first());
    let result = Shared(job.result.data::<u8>());
    let length = job.max_lengths[last];
    let has_values = job.values.is_some();
    let add = job.operation == Operation::Add;
    let filler = job.filler;
    let rows = job.result.shape()[..last + 2].iter().product();
    op.parallel_ranges(rows, TASK_BYTES.div_ceil(row_bytes), &|task_rows| {
        for slot in task_rows.start / length..task_rows.end.div_ceil(length) {
            let segment_rows = tree.rows_in(last, slot);
            let first = slot * length;
            let start = task_rows.start.max(first);
            let end = task_rows.end.min(first + length);
            let middle = (first + segment_rows.len().min(length)).clamp(start, end);
            let from = values.at((segment_rows.start + start - first) * row_bytes);
            let to = result.at(start * row_bytes);
            let bytes = (middle - start) * row_bytes;
            let rest = (end - middle) * row_bytes;
            let other = addend.at(start * row_bytes);
            // SAFETY: checked offsets lie inside the values, and shares are disjoint rows of the result, whose shape
            // and type the addend has. The operator has checked that the type has arithmetic.
            unsafe {
                if add {
                    combine(op, dtype, false, [from, other], to, bytes / dtype.size());
                    to.add(bytes).copy_from_nonoverlapping(other.add(bytes), rest);
                    continue;
                } else if !has_values {
                    to.write_bytes(1, bytes);
                } else if bytes > 0 {
                    to.copy_from_nonoverlapping(from, bytes);
                }
                fill(to.add(bytes), rest, filler);
            }
        }
    });
    Ok(())
}

pub(super) fn unpad(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let tree = Tree::new(op, job)?;
    let last = job.levels.len() - 1;
    let row_bytes = job.row_bytes;
    let dtype = job.result.dtype();
    if job.result.view().is_empty() {
        return Ok(());
    }
    let values = address(job.values.as_ref());
    let dense = address(job.dense.first());
    let second = address(job.dense.get(1));
    let result = Shared(job.result.data::<u8>());
    let offsets = tree.levels[last];
    let length = job.max_lengths[last];
    let operation = job.operation;
    // Writes rows that have no room in the padded form.
    let write_cut_rows = |rows: Range<usize>| {
        let at = rows.start * row_bytes;
        let bytes = rows.len() * row_bytes;
        // SAFETY: the rows are this task's, and the values have the result's shape.
        unsafe {
            match operation {
                _ if bytes == 0 => {}
                Operation::Copy | Operation::Multiply => result.at(at).write_bytes(0, bytes),
                _ => result.at(at).copy_from_nonoverlapping(values.at(at), bytes),
            }
        }
    };
    op.parallel_ranges(job.levels[last].rows, TASK_BYTES.div_ceil(row_bytes), &|task_rows| {
        let mut done = task_rows.start;
        for segment in
            (offsets.segment_at(done)..offsets.segments()).take_while(|&at| offsets.start(at) < task_rows.end)
        {
            let Some(slot) = tree.slot_of(last, segment) else { continue };
            let segment_rows = offsets.range(segment);
            let start = segment_rows.start.max(task_rows.start);
            let end = (segment_rows.start + segment_rows.len().min(length)).min(task_rows.end);
            if start >= end {
                continue;
            }
            write_cut_rows(done..start);
            let source = (slot * length + start - segment_rows.start) * row_bytes;
            let at = start * row_bytes;
            let to = result.at(at);
            let bytes = (end - start) * row_bytes;
            // SAFETY: the rows are this task's, and lie inside their slot. The operator has checked the operands'
            // shapes, and that their type has arithmetic.
            unsafe {
                if operation == Operation::Copy {
                    to.copy_from_nonoverlapping(dense.at(source), bytes);
                } else {
                    let multiply = operation == Operation::Multiply;
                    let count = bytes / dtype.size();
                    combine(op, dtype, multiply, [values.at(at), dense.at(source)], to, count);
                    if operation == Operation::AddTwo {
                        combine(op, dtype, false, [to, second.at(source)], to, count);
                    }
                }
            }
            done = end;
        }
        write_cut_rows(done..task_rows.end);
    });
    Ok(())
}
