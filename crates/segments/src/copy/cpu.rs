//! Tasks take equal shares of bytes and segments. Each finds and prefetches a batch of segments while it copies the
//! one before.

use super::{Segments, Source, Starts};
use crate::check::{self, Violation};
use crate::{HostInts, Int, Ints, Operator, Size, each_int};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{Result, Tensor};
use fbgemm_simd::prefetch_line;
use std::ops::Range;

/// A task's share, in bytes, and what a segment costs beside its bytes.
const TASK_BYTES: usize = 1 << 18;
const SEGMENT_COST: usize = 64;
const BATCH: usize = 32;

/// Where consecutive segments start in the result, with the end of the last, and in the source.
#[derive(Clone, Copy)]
struct Batch {
    len: usize,
    offsets: [usize; BATCH + 1],
    starts: [usize; BATCH],
}

/// What a share has of a segment, in bytes. A range would branch on being empty, as half of all one-hot bags may be.
struct Slice {
    from: usize,
    to: usize,
    len: usize,
}

/// A boundary between two shares.
struct Cut {
    segment: usize,
    byte: usize,
}

/// `Segments` with their lists on the host.
struct HostSegments<'a> {
    segments: &'a Segments<'a>,
    offsets: HostInts<'a>,
    starts: Option<HostInts<'a>>,
    indices: Option<HostInts<'a>>,
    name: &'static str,
    rows: usize,
}

impl HostSegments<'_> {
    #[inline(always)]
    fn offset(&self, segment: usize) -> usize {
        if segment < self.segments.count { self.offsets.get(segment) as usize } else { self.segments.rows.value }
    }

    /// Reads and checks at most `BATCH` segments, in loops without a branch on the lists' types or on faults.
    fn read(&self, segments: Range<usize>, batch: &mut Batch) -> Result<()> {
        let len = segments.len();
        let Batch { offsets, starts, .. } = &mut *batch;
        let widen = |list: HostInts<'_>, to: &mut [usize]| {
            each_int!(list, |list| to
                .iter_mut()
                .zip(&list[segments.clone()])
                .for_each(|(to, n)| *to = n.to_i64() as usize))
        };
        widen(self.offsets, offsets);
        offsets[len] = self.offset(segments.end);
        // A negative number has become a huge one.
        let mut is_bad = false;
        match (self.starts, self.indices) {
            (Some(list), Some(indices)) => {
                widen(indices, starts);
                for ahead in segments.end..indices.len().min(segments.end + BATCH) {
                    prefetch_line(each_int!(list, |it| it.as_ptr().wrapping_add(indices.get(ahead) as usize).cast()));
                }
                each_int!(list, |list| for (start, ends) in starts[..len].iter_mut().zip(offsets.windows(2)) {
                    let pair =
                        list.get(*start..start.wrapping_add(2)).map_or([-1; 2], |it| [it[0].to_i64(), it[1].to_i64()]);
                    is_bad |= pair[1] < pair[0].saturating_add((ends[1] - ends[0]) as i64);
                    *start = pair[0] as usize;
                });
            }
            (Some(list), None) => widen(list, starts),
            _ => starts.fill(0),
        }
        for (&start, ends) in starts[..len].iter().zip(offsets.windows(2)) {
            is_bad |= start.saturating_add(ends[1] - ends[0]) > self.rows;
        }
        // An empty segment may start beyond the source, so not all of these are faults.
        if is_bad {
            for (at, segment) in segments.enumerate() {
                self.check(segment, offsets[at + 1] - offsets[at])?;
            }
        }
        batch.len = len;
        Ok(())
    }

    /// Checks that the `len` rows of a segment lie inside the source.
    #[cold]
    fn check(&self, segment: usize, len: usize) -> Result<()> {
        let start = match (self.segments.starts, self.starts, self.indices) {
            (Starts::At(list), Some(starts), _) if starts.get(segment) < 0 => {
                return Err(Violation::AtLeast.error(list.name(), segment, starts.get(segment), 0));
            }
            (Starts::Indexed { offsets, indices }, Some(starts), Some(list)) => {
                let index = check::index(indices.name(), segment, list.get(segment), starts.len().saturating_sub(1))?;
                let start = starts.get(index);
                let next = starts.get(index + 1);
                if start < 0 {
                    return Err(Violation::AtLeast.error(offsets.name(), index, start, 0));
                } else if next < start.saturating_add(len as i64) {
                    return Err(Violation::AtLeast.error(
                        offsets.name(),
                        index + 1,
                        next,
                        start.saturating_add(len as i64),
                    ));
                }
                start
            }
            (_, starts, _) => starts.map_or(0, |starts| starts.get(segment)),
        };
        if len > 0 && start as usize + len > self.rows {
            return Err(Violation::Rows.error(self.name, 0, start.saturating_add(len as i64), self.rows as i64));
        }
        Ok(())
    }

    /// Where in the result `cost` has been spent.
    fn locate(&self, cost: usize, row_bytes: usize) -> Cut {
        let mut low = 0;
        let mut high = self.segments.count;
        while low < high {
            let middle = high - (high - low) / 2;
            if self.offset(middle) * row_bytes + middle * SEGMENT_COST <= cost {
                low = middle
            } else {
                high = middle - 1
            }
        }
        // Cuts lie on rows or on multiples of 64 bytes, so they never split a number.
        Cut { segment: low, byte: (cost - low * SEGMENT_COST).min(self.offset(low + 1) * row_bytes) }
    }

    /// Calls `write` for each slice of a share, and with the end of the share.
    #[inline(always)]
    fn walk(
        &self,
        share: Range<usize>,
        row_bytes: usize,
        prefetch: impl Fn(usize, usize),
        write: impl Fn(Slice, usize),
    ) -> Result<()> {
        let Cut { segment: first, byte: begin } = self.locate(share.start, row_bytes);
        let Cut { segment: last, byte: end } = self.locate(share.end, row_bytes);
        let stop = self.segments.count.min(last + 1);
        let mut batches = [Batch { len: 0, offsets: [0; BATCH + 1], starts: [0; BATCH] }; 2];
        let [mut current, mut next] = batches.each_mut();
        for segment in (first..stop + BATCH).step_by(BATCH) {
            self.read(segment.min(stop)..stop.min(segment + BATCH), next)?;
            for at in 0..current.len.max(next.len).min(BATCH) {
                if at < next.len {
                    prefetch(
                        next.starts[at].wrapping_mul(row_bytes),
                        (next.offsets[at + 1] - next.offsets[at]) * row_bytes,
                    );
                }
                if at < current.len {
                    let low = current.offsets[at] * row_bytes;
                    let high = current.offsets[at + 1] * row_bytes;
                    let to = low.max(begin);
                    let from = current.starts[at].wrapping_mul(row_bytes).wrapping_add(to - low);
                    // Offsets ascend, and the share begins and ends inside its first and last segment.
                    write(Slice { from, to, len: high.min(end) - to }, end);
                }
            }
            std::mem::swap(&mut current, &mut next);
        }
        Ok(())
    }
}

pub(super) fn run(op: &Operator<'_>, segments: &Segments<'_>, source: Source, result: &Tensor) -> Result<()> {
    let offsets = segments.offsets.host()?;
    let total = segments.rows.value;
    let list = segments.offsets;
    let closed = offsets.len() > segments.count;
    check::offsets(op, list, if closed { usize::MAX } else { total })?;
    if offsets.get(0) != 0 {
        return Err(Violation::Exactly.error(list.name(), 0, offsets.get(0), 0));
    }
    let used = if closed { offsets.get(segments.count) as usize } else { total };
    if used > total || (used < total && !segments.is_padded) {
        return Err(Violation::Total.error(segments.rows.name, 0, total as i64, used as i64));
    }
    // SAFETY: the result has `total` rows.
    unsafe { result.data::<u8>().add(used * source.row_bytes).write_bytes(0, (total - used) * source.row_bytes) };
    let segments = &Segments { rows: Size { value: used, ..segments.rows }, ..*segments };
    let starts = segments.starts.list().map(Ints::host).transpose()?;
    let indices = segments.starts.indices().map(Ints::host).transpose()?;
    let host = HostSegments { segments, offsets, starts, indices, name: source.name, rows: source.rows };
    let row_bytes = source.row_bytes;
    let cost = used * row_bytes + segments.count * SEGMENT_COST;
    // Most slices are shorter than twice the mean.
    let short_bytes = (used * row_bytes / segments.count * 2).clamp(32, 128).next_power_of_two();
    let task = if !source.data.is_null() {
        match short_bytes {
            32 => copy::<32>,
            64 => copy::<64>,
            _ => copy::<128>,
        }
    } else if row_bytes == size_of::<i32>() {
        if short_bytes == 32 { number::<i32, 8> } else { number::<i32, 24> }
    } else if short_bytes == 32 {
        number::<i64, 4>
    } else {
        number::<i64, 20>
    };
    let from = Shared(source.data.cast_mut());
    // Another thread would first have to fetch the lists from this one's cache.
    let grain = if cost < 4 * TASK_BYTES { cost } else { TASK_BYTES };
    op.try_ranges(cost, grain, &|share| task(&host, share, from.at(0), row_bytes, result))
}

/// A slice of up to `SHORT` bytes is written as if it had them all, which saves a branch that is hard to predict.
fn copy<const SHORT: usize>(
    host: &HostSegments<'_>,
    share: Range<usize>,
    values: *const u8,
    row_bytes: usize,
    result: &Tensor,
) -> Result<()> {
    let size = host.rows * row_bytes;
    let result = result.data::<u8>();
    let prefetch = |from: usize, len: usize| {
        for at in (0..=SHORT).step_by(SHORT.min(64)) {
            prefetch_line(values.wrapping_add(from).wrapping_add(at.min(len)));
        }
    };
    host.walk(share, row_bytes, prefetch, |Slice { from, to, len }, end| {
        // SAFETY: `read` has checked that a slice with any bytes lies inside the source, and shares are disjoint
        // parts of the result. Excess bytes stay inside the source and the share, and later slices overwrite them.
        unsafe {
            if len <= 2 * SHORT && to + 2 * SHORT <= end && from.saturating_add(2 * SHORT) <= size {
                result.add(to).copy_from_nonoverlapping(values.add(from), SHORT);
                if len > SHORT {
                    result.add(to + SHORT).copy_from_nonoverlapping(values.add(from + SHORT), SHORT);
                }
            } else if len > 0 {
                result.add(to).copy_from_nonoverlapping(values.add(from), len);
            }
        }
    })
}

/// As `copy`, from a source whose rows are their own numbers.
fn number<T: Int, const SHORT: usize>(
    host: &HostSegments<'_>,
    share: Range<usize>,
    _: *const u8,
    _: usize,
    result: &Tensor,
) -> Result<()> {
    let to = result.data::<T>();
    let size = size_of::<T>();
    host.walk(
        share,
        size,
        |_, _| {},
        |slice, end| {
            let first = (slice.from / size) as i64;
            let at = slice.to / size;
            let len = slice.len / size;
            // SAFETY: shares are disjoint parts of the result. Excess numbers stay inside the share, and later slices
            // overwrite them.
            let write = |i: usize| unsafe { to.add(at + i).write(T::wrapped(first + i as i64)) };
            if len <= SHORT && at + SHORT <= end / size { (0..SHORT).for_each(write) } else { (0..len).for_each(write) }
        },
    )
}
