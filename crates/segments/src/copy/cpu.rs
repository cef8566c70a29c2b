//! Tasks take equal shares of bytes and segments. Each finds and prefetches segments well before it copies them.

use super::{Segments, Source, Starts};
use crate::check::{self, Rule};
use crate::{HostInts, Int, Operator, each_int};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{Result, Tensor};
use std::ops::Range;

/// A task's share, in bytes, and what a segment costs beside its bytes.
const SHARE: usize = 1 << 18;
const SEGMENT_COST: usize = 64;
const AHEAD: usize = 16;
/// A segment of up to this many bytes is written as if it had them all, which saves a branch that is hard to predict.
const SHORT: usize = 128;

/// `Segments` with their lists on the host.
struct Plan<'a> {
    segments: &'a Segments<'a>,
    offsets: HostInts<'a>,
    starts: Option<HostInts<'a>>,
    picks: Option<HostInts<'a>>,
    name: &'static str,
    rows: usize,
}

impl Plan<'_> {
    #[inline(always)]
    fn offset(&self, segment: usize) -> usize {
        if segment < self.segments.count { self.offsets.get(segment) as usize } else { self.segments.rows.value }
    }

    #[inline(always)]
    fn prefetch_start(&self, segment: usize) {
        if let (Some(starts), Some(picks)) = (self.starts, self.picks.filter(|picks| segment < picks.len())) {
            let pick = picks.get(segment) as usize;
            fbgemm_simd::prefetch_line(each_int!(starts, |starts| starts.as_ptr().wrapping_add(pick).cast()));
        }
    }

    /// The first row in the source of a segment of `len` rows, which all lie inside it.
    #[inline(always)]
    fn start(&self, segment: usize, len: usize) -> Result<usize> {
        let start = match (self.segments.starts, self.starts, self.picks) {
            (Starts::At(list), Some(starts), _) if starts.get(segment) < 0 => {
                return Err(Rule::AtLeast.broken(list.name(), segment, starts.get(segment), 0));
            }
            (Starts::Picked { offsets, picks }, Some(starts), Some(list)) => {
                let pick = check::index(picks.name(), segment, list.get(segment), starts.len().saturating_sub(1))?;
                let (start, next) = (starts.get(pick), starts.get(pick + 1));
                if start < 0 {
                    return Err(Rule::AtLeast.broken(offsets.name(), pick, start, 0));
                } else if next < start.saturating_add(len as i64) {
                    return Err(Rule::AtLeast.broken(offsets.name(), pick + 1, next, start.saturating_add(len as i64)));
                }
                start
            }
            (_, starts, _) => starts.map_or(0, |starts| starts.get(segment)),
        };
        if len > 0 && start as usize + len > self.rows {
            return Err(Rule::Rows.broken(self.name, 0, start.saturating_add(len as i64), self.rows as i64));
        }
        Ok(start as usize)
    }

    /// The segment and the byte of the result at which `cost` has been spent.
    fn locate(&self, cost: usize, width: usize) -> (usize, usize) {
        let (mut low, mut high) = (0, self.segments.count);
        while low < high {
            let middle = high - (high - low) / 2;
            if self.offset(middle) * width + middle * SEGMENT_COST <= cost { low = middle } else { high = middle - 1 }
        }
        // Borders lie on rows or on multiples of 64 bytes, so they never split a number.
        (low, (cost - low * SEGMENT_COST).min(self.offset(low + 1) * width))
    }

    /// Calls `write` with the first byte in the source and the bytes in the result of each piece of a share, and with
    /// the end of the share.
    #[inline(always)]
    fn walk(
        &self,
        share: Range<usize>,
        width: usize,
        prefetch: impl Fn(usize, usize),
        write: impl Fn(usize, Range<usize>, usize),
    ) -> Result<()> {
        let ((first, begin), (last, end)) = (self.locate(share.start, width), self.locate(share.end, width));
        let stop = self.segments.count.min(last + 1);
        let (mut pieces, mut low) = ([(0, 0, 0); AHEAD], self.offset(first));
        for segment in first..stop + AHEAD {
            let piece = &mut pieces[segment % AHEAD];
            if segment >= first + AHEAD {
                write(piece.0, piece.1..piece.2, end);
            }
            if segment < stop {
                self.prefetch_start(segment + AHEAD);
                let high = self.offset(segment + 1);
                let (to, until) = ((low * width).max(begin), (high * width).min(end));
                let from = self.start(segment, high - low)?.wrapping_sub(low).wrapping_mul(width).wrapping_add(to);
                prefetch(from, until - to);
                (*piece, low) = ((from, to, until), high);
            }
        }
        Ok(())
    }
}

pub(super) fn run(op: &Operator<'_>, segments: &Segments<'_>, source: Source, result: &Tensor) -> Result<()> {
    let (offsets, total, list) = (segments.offsets.host()?, segments.rows.value, segments.offsets);
    let closed = offsets.len() > segments.count;
    check::offsets(op, list, if closed { usize::MAX } else { total })?;
    if offsets.get(0) != 0 {
        return Err(Rule::Exactly.broken(list.name(), 0, offsets.get(0), 0));
    } else if closed && offsets.get(segments.count) != total as i64 {
        return Err(Rule::Total.broken(segments.rows.name, 0, total as i64, offsets.get(segments.count)));
    }
    let (starts, picks) = match segments.starts {
        Starts::Zero => (None, None),
        Starts::At(starts) => (Some(starts.host()?), None),
        Starts::Picked { offsets, picks } => (Some(offsets.host()?), Some(picks.host()?)),
    };
    let plan = Plan { segments, offsets, starts, picks, name: source.name, rows: source.rows };
    let (width, cost) = (source.width, total * source.width + segments.count * SEGMENT_COST);
    if source.data.is_null() {
        let number = if width == 4 { number::<i32> } else { number::<i64> };
        return op.try_ranges(cost, SHARE, &|share| number(&plan, share, result));
    }
    let (values, size, to) = (Shared(source.data.cast_mut()), source.rows * width, Shared(result.data::<u8>()));
    let prefetch = |from: usize, len: usize| {
        [0, 64.min(len), SHORT.min(len)]
            .into_iter()
            .for_each(|at| fbgemm_simd::prefetch_line(values.at(from).wrapping_add(at)));
    };
    op.try_ranges(cost, SHARE, &|share| {
        plan.walk(share, width, prefetch, |from, piece, end| {
            // SAFETY: `start` has checked that a piece with any bytes lies inside the source, and shares are disjoint
            // parts of the result. Excess bytes stay inside the source and the share, and later pieces overwrite them.
            unsafe {
                if piece.len() <= 2 * SHORT && piece.start + 2 * SHORT <= end && from.saturating_add(2 * SHORT) <= size
                {
                    to.at(piece.start).copy_from_nonoverlapping(values.at(from), SHORT);
                    if piece.len() > SHORT {
                        to.at(piece.start + SHORT).copy_from_nonoverlapping(values.at(from + SHORT), SHORT);
                    }
                } else if !piece.is_empty() {
                    to.at(piece.start).copy_from_nonoverlapping(values.at(from), piece.len());
                }
            }
        })
    })
}

fn number<T: Int>(plan: &Plan<'_>, share: Range<usize>, result: &Tensor) -> Result<()> {
    const RUN: usize = 24;
    let (to, size) = (result.data::<T>(), size_of::<T>());
    plan.walk(
        share,
        size,
        |_, _| {},
        |from, piece, end| {
            let (first, at, len) = ((from / size) as i64, piece.start / size, piece.len() / size);
            // SAFETY: shares are disjoint parts of the result. Excess numbers stay inside the share, and later pieces
            // overwrite them.
            let write = |i: usize| unsafe { to.add(at + i).write(T::wrapped(first + i as i64)) };
            if len <= RUN && at + RUN <= end / size { (0..RUN).for_each(write) } else { (0..len).for_each(write) }
        },
    )
}
