//! Tasks take equal shares of the result's rows, and move each segment's part of them in one piece.

use super::{Job, Operation};
use crate::offsets::Checked;
use fbgemm_core::Result;
use fbgemm_core::internal::backend::Shared;
use fbgemm_segments::Operator;
use fbgemm_simd::combine;
use std::ops::Range;

/// The bytes that a task writes.
const SHARE: usize = 1 << 18;

struct Tree<'a> {
    levels: Vec<Checked<'a>>,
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
        let place = Some(segment - offsets.start(parent)).filter(|place| *place < length)?;
        Some(self.slot_of(above, parent)? * length + place)
    }
}

/// The addresses of the values and of the padded operands.
fn inputs(job: &Job<'_>) -> [Shared<u8>; 3] {
    [job.values.as_ref(), job.dense.first(), job.dense.get(1)]
        .map(|view| Shared(view.map_or(std::ptr::null_mut(), |view| view.as_ptr().cast_mut())))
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
        (0..bytes / 8).for_each(|word| to.cast::<u64>().add(word).write_unaligned(filler));
        (bytes / 8 * 8..bytes).for_each(|byte| to.add(byte).write(pattern[byte % 8]));
    }
}

pub(super) fn pad(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let tree = Tree::new(op, job)?;
    let last = job.levels.len() - 1;
    let width = job.width;
    let dtype = job.result.dtype();
    if job.result.view().is_empty() {
        return Ok(());
    }
    let [values, addend, _] = inputs(job);
    let result = Shared(job.result.data::<u8>());
    let length = job.max_lengths[last];
    let has_values = job.values.is_some();
    let add = job.operation == Operation::Add;
    let filler = job.filler;
    let rows = job.result.shape()[..last + 2].iter().product();
    op.parallel_ranges(rows, SHARE.div_ceil(width), &|share| {
        for slot in share.start / length..share.end.div_ceil(length) {
            let own = tree.rows_in(last, slot);
            let first = slot * length;
            let start = share.start.max(first);
            let end = share.end.min(first + length);
            let middle = (first + own.len().min(length)).clamp(start, end);
            let from = values.at((own.start + start - first) * width);
            let to = result.at(start * width);
            let bytes = (middle - start) * width;
            let rest = (end - middle) * width;
            let other = addend.at(start * width);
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
    let width = job.width;
    let dtype = job.result.dtype();
    if job.result.view().is_empty() {
        return Ok(());
    }
    let [values, dense, second] = inputs(job);
    let result = Shared(job.result.data::<u8>());
    let offsets = tree.levels[last];
    let length = job.max_lengths[last];
    let operation = job.operation;
    // Writes rows that have no place in the padded form.
    let lacking = |rows: Range<usize>| {
        let at = rows.start * width;
        let bytes = rows.len() * width;
        // SAFETY: the rows are this task's, and the values have the result's shape.
        unsafe {
            match operation {
                _ if bytes == 0 => {}
                Operation::Copy | Operation::Multiply => result.at(at).write_bytes(0, bytes),
                _ => result.at(at).copy_from_nonoverlapping(values.at(at), bytes),
            }
        }
    };
    op.parallel_ranges(job.levels[last].rows, SHARE.div_ceil(width), &|share| {
        let mut done = share.start;
        for segment in (offsets.segment_at(done)..offsets.segments()).take_while(|&at| offsets.start(at) < share.end) {
            let (own, Some(slot)) = (offsets.range(segment), tree.slot_of(last, segment)) else { continue };
            let start = own.start.max(share.start);
            let end = (own.start + own.len().min(length)).min(share.end);
            if start >= end {
                continue;
            }
            lacking(done..start);
            let source = (slot * length + start - own.start) * width;
            let at = start * width;
            let to = result.at(at);
            let bytes = (end - start) * width;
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
        lacking(done..share.end);
    });
    Ok(())
}
