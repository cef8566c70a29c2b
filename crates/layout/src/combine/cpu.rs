//! A task takes some whole batches.

use super::Job;
use super::batches::{Batch, CLOSED, ListFault, ListKind, WIDE_BAGS, WIDE_INDICES};
use fbgemm_core::Result;
use fbgemm_segments::{HostInts, Int, Operator, each_int};
use std::mem::MaybeUninit;
use std::slice;

/// The words that a task should write.
const TASK_WORDS: usize = 1 << 16;

/// One batch's lists, and where its indices go.
struct HostBatch<'a> {
    number: usize,
    indices: HostInts<'a>,
    /// With the closing offset, if there is one.
    bags: HostInts<'a>,
    weights: &'a [f32],
    /// These many indices go to `start`, and the rest to `padding_start`.
    used: usize,
    start: usize,
    padding_start: usize,
}

/// # Safety
/// The list must have `len` elements of that width, which outlive the result.
unsafe fn ints<'a>(data: *const u8, is_wide: bool, len: usize) -> HostInts<'a> {
    // SAFETY: the caller's promise.
    unsafe {
        if is_wide {
            HostInts::I64(slice::from_raw_parts(data.cast(), len))
        } else {
            HostInts::I32(slice::from_raw_parts(data.cast(), len))
        }
    }
}

fn bags_of(batch: &Batch) -> HostInts<'_> {
    let len = batch.bag_count as usize + usize::from(batch.flags & CLOSED != 0);
    // SAFETY: a batch describes its lists.
    unsafe { ints(batch.bags, batch.flags & WIDE_BAGS != 0, len) }
}

/// The indices that stay with their batch. A closing offset that is out of range is reported with the others.
fn used_indices(job: &Job, batch: &Batch) -> usize {
    if job.moves_padding == 0 || batch.flags & CLOSED == 0 {
        return batch.index_count as usize;
    }
    bags_of(batch).get(batch.bag_count as usize).clamp(0, batch.index_count.into()) as usize
}

pub(super) fn run(op: &Operator<'_>, batches: &[Batch], job: &Job) -> Result<()> {
    let mut starts = Vec::with_capacity(batches.len() + 1);
    starts.push(0);
    for batch in batches {
        starts.push(starts[starts.len() - 1] + used_indices(job, batch));
    }
    let all_used = starts[batches.len()];
    let tasks = (job.index_count + job.bag_count) / TASK_WORDS + 1;
    op.try_ranges(batches.len(), batches.len().div_ceil(tasks), &|numbers| {
        for number in numbers {
            let batch = &batches[number];
            let count = batch.index_count as usize;
            let bag_slots = batches.get(number + 1).map_or(job.bag_count, |next| next.first_bag as usize);
            // SAFETY: a batch describes its lists, and has its own ranges of the results.
            unsafe {
                let host = HostBatch {
                    number,
                    indices: ints(batch.indices, batch.flags & WIDE_INDICES != 0, count),
                    bags: bags_of(batch),
                    weights: if batch.weights.is_null() { &[] } else { slice::from_raw_parts(batch.weights, count) },
                    used: starts[number + 1] - starts[number],
                    start: starts[number],
                    padding_start: all_used + batch.first_index as usize - starts[number],
                };
                each_int!(host.indices, |indices| host.copy_indices(indices, host.ranges(job.indices)))?;
                let to = range(job.bags, batch.first_bag as usize, bag_slots - batch.first_bag as usize);
                each_int!(host.bags, |bags| host.copy_bags(job.kind, bags, batch.bag_count as usize, to))?;
                if !job.weights.is_null() {
                    host.copy_weights(host.ranges(job.weights));
                }
            }
        }
        Ok(())
    })
}

/// # Safety
/// The result must have these elements, and nothing else may use them.
unsafe fn range<'a, T>(result: *mut T, start: usize, len: usize) -> &'a mut [MaybeUninit<T>] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts_mut(result.add(start).cast(), len) }
}

impl HostBatch<'_> {
    /// Where the used indices go, and where the others do.
    ///
    /// # Safety
    /// The result must have an element for each index of every batch.
    unsafe fn ranges<'a, T>(&self, result: *mut T) -> [&'a mut [MaybeUninit<T>]; 2] {
        let padding = self.indices.len() - self.used;
        // SAFETY: the caller's promise. The ranges of all batches are disjoint.
        unsafe { [range(result, self.start, self.used), range(result, self.padding_start, padding)] }
    }

    fn check(&self, kind: ListKind, at: usize, found: i64, low: i64, high: i64) -> Result<()> {
        if found < low {
            return Err(ListFault::TooLow.error(kind, self.number, at, found, low));
        }
        if found > high {
            return Err(ListFault::TooHigh.error(kind, self.number, at, found, high));
        }
        Ok(())
    }

    fn copy_indices<T: Int>(&self, indices: &[T], to: [&mut [MaybeUninit<i32>]; 2]) -> Result<()> {
        let mut truncated_bits = 0;
        for (to, from) in to.into_iter().zip([&indices[..self.used], &indices[self.used..]]) {
            for (word, index) in to.iter_mut().zip(from) {
                truncated_bits |= index.to_i64() ^ i64::from(*word.write(index.to_i64() as i32));
            }
        }
        if truncated_bits == 0 {
            return Ok(());
        }
        let check = |(at, index): (usize, &T)| {
            self.check(ListKind::Indices, at, index.to_i64(), i32::MIN.into(), i32::MAX.into())
        };
        indices.iter().enumerate().try_for_each(check)
    }

    /// `to` has room for the `count` bags, and then for empty ones and a closing offset.
    fn copy_bags<T: Int>(&self, kind: ListKind, bags: &[T], count: usize, to: &mut [MaybeUninit<i32>]) -> Result<()> {
        let is_offsets = kind == ListKind::Offsets;
        let limit = self.indices.len() as i64;
        let mut low = 0;
        let mut sum = 0;
        for (at, found) in bags.iter().map(|found| found.to_i64()).enumerate() {
            self.check(kind, at, found, low, if is_offsets && at == 0 { 0 } else { limit })?;
            low = if is_offsets { found } else { 0 };
            sum += found;
        }
        if !is_offsets && sum > limit {
            return Err(ListFault::SumTooHigh.error(kind, self.number, 0, sum, limit));
        }
        let shift = if is_offsets { self.start as i32 } else { 0 };
        let (given, empty) = to.split_at_mut(count);
        for (word, found) in given.iter_mut().zip(bags) {
            word.write(found.to_i64() as i32 + shift);
        }
        empty.fill(MaybeUninit::new(if is_offsets { shift + self.used as i32 } else { 0 }));
        Ok(())
    }

    fn copy_weights(&self, [used, padding]: [&mut [MaybeUninit<f32>]; 2]) {
        if self.weights.is_empty() {
            used.fill(MaybeUninit::new(1.0));
        }
        for (to, &weight) in used.iter_mut().zip(self.weights) {
            to.write(weight);
        }
        padding.fill(MaybeUninit::new(1.0));
    }
}
