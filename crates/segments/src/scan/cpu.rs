//! A short row is summed by one thread. A long one is cut into parts, whose totals are found first.

use super::{Scan, ScanKind};
use crate::check::{self, Violation};
use crate::{Int, Ints, Operator, each_int};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{Context, DType, Device, Result, Tensor, View};
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

/// Below a few of these, waking a thread costs more than it saves.
const PART: usize = 1 << 16;

pub(super) fn run(op: &Operator<'_>, scans: &[Scan<'_>]) -> Result<()> {
    scans.iter().try_for_each(|scan| each_int!(scan.values.host()?, |values| run_as(op, scan, values)))
}

fn run_as<T: Int>(op: &Operator<'_>, scan: &Scan<'_>, values: &[T]) -> Result<()> {
    let terms = match scan.gather {
        Some(gather) => gather_terms(op, values, gather.indices, gather.terms)?,
        None => values,
    };
    if let Some(limit) = scan.limit
        && scan.gather.is_none()
    {
        check::lengths(op, scan.values, limit as usize)?;
    }
    if scan.sums.dtype() == T::DTYPE {
        sum_rows::<T, T>(op, scan, terms);
    } else {
        sum_rows::<T, i64>(op, scan, terms);
    }
    let Some(limit) = scan.limit else { return Ok(()) };
    debug_assert_eq!(scan.sums.dtype(), DType::I64);
    let sums = scan.sums.view().as_slice::<i64>()?;
    // No term is negative, so the first sum that wraps is.
    let wraps = limit.checked_mul(terms.len() as i64).is_none() && sums.iter().any(|&sum| sum < 0);
    let total = if wraps { i64::MAX } else { sums[terms.len()] };
    if wraps || (scan.gather.is_none() && total > limit) {
        return Err(Violation::SumAtMost.error(scan.values.name(), 0, total, limit.min(i64::MAX - 1)));
    }
    Ok(())
}

fn gather_terms<'a, T: Int>(
    op: &Operator<'_>,
    values: &[T],
    indices: &Ints<'_>,
    gathered: &'a Tensor,
) -> Result<&'a [T]> {
    let list = indices.host()?;
    let to = Shared(gathered.data::<T>());
    op.try_ranges(list.len(), PART / 2, &|range| {
        for at in range {
            let value = values[check::index(indices.name(), at, list.get(at), values.len())?];
            // SAFETY: the tensor has an element for each index, and the ranges are disjoint.
            unsafe { to.at(at).write(value) };
        }
        Ok(())
    })?;
    gathered.view().as_slice()
}

fn sum_rows<T: Int, S: Int>(op: &Operator<'_>, scan: &Scan<'_>, terms: &[T]) {
    let len = scan.len;
    let sums = Shared(scan.sums.data::<S>());
    let lead = usize::from(scan.kind == ScanKind::Complete);
    // Writes the sums of the terms from `start` in a row, given the sum of those before.
    let write = |row: usize, start: usize, terms: &[T], before: i64| {
        let first = sums.at(row * (len + lead) + start);
        let mut sum = before;
        // SAFETY: a row has `len + lead` sums, and each is written by the one call that has its term.
        unsafe {
            if start == 0 && lead == 1 {
                first.write(S::wrapped(0));
            }
            if scan.kind == ScanKind::Exclusive {
                for (at, term) in terms.iter().enumerate() {
                    first.add(at).write(S::wrapped(sum));
                    sum = sum.wrapping_add(term.to_i64());
                }
            } else {
                inclusive(terms, sum, first.add(lead));
            }
        }
    };
    let row = |row: usize| &terms[row * len..][..len];
    if len < 4 * PART || scan.rows >= op.threads() {
        let grain = (PART / len.max(1)).max(1);
        return op.parallel_ranges(scan.rows, grain, &|rows| rows.for_each(|at| write(at, 0, row(at), 0)));
    }
    for at in 0..scan.rows {
        let totals: Vec<_> = (0..len.div_ceil(PART)).map(|_| AtomicI64::new(0)).collect();
        op.parallel_ranges(len, PART, &|part| {
            let total = row(at)[part.clone()].iter().fold(0i64, |sum, term| sum.wrapping_add(term.to_i64()));
            totals[part.start / PART].store(total, Relaxed);
        });
        let mut before = 0i64;
        for total in &totals {
            before = before.wrapping_add(total.swap(before, Relaxed));
        }
        op.parallel_ranges(len, PART, &|part| {
            write(at, part.start, &row(at)[part.clone()], totals[part.start / PART].load(Relaxed));
        });
    }
}

/// The complete sums of a short, dense vector of integers on the CPU, or `None` for any other input.
///
/// Offsets are made of such lengths at every step, and describing a scan would take longer than summing them.
#[inline]
pub fn short_offsets(context: &Context, lengths: &View<'_>) -> Option<Result<Tensor>> {
    /// # Safety
    /// The lengths must be a dense list of `T` on the CPU.
    #[inline]
    unsafe fn of<T: Int>(context: &Context, lengths: &View<'_>) -> Result<Tensor> {
        // SAFETY: the caller's promise. There is room for a zero and a sum of each term, and all are written.
        unsafe {
            let sums = context.uninit(T::DTYPE, &[lengths.len() + 1])?;
            sums.data::<T>().write(T::wrapped(0));
            let terms = std::slice::from_raw_parts(lengths.as_ptr().cast::<T>(), lengths.len());
            inclusive(terms, 0, sums.data::<T>().add(1));
            Ok(sums)
        }
    }
    let is_short = lengths.strides() == [1] && lengths.len() <= PART;
    // SAFETY: the strides, the device and the type are those.
    unsafe {
        match (lengths.device(), lengths.dtype()) {
            _ if !is_short || context.device() != Device::Cpu => None,
            (Device::Cpu, DType::I32) => Some(of::<i32>(context, lengths)),
            (Device::Cpu, DType::I64) => Some(of::<i64>(context, lengths)),
            _ => None,
        }
    }
}

/// # Safety
/// `sums` must have room for a sum of each term.
unsafe fn inclusive<T: Int, S: Int>(terms: &[T], mut sum: i64, sums: *mut S) {
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_mut))]
    let mut done = 0;
    // One term at a time takes a store for each, and four 32-bit sums take two shifts and one store.
    #[cfg(target_arch = "x86_64")]
    if T::DTYPE == DType::I32 && S::DTYPE == DType::I32 {
        use std::arch::x86_64::*;
        done = terms.len() / 16 * 16;
        // SAFETY: every x86-64 has SSE2, both lists are of `i32`, and the caller has promised the room.
        unsafe {
            let mut before = _mm_set1_epi32(sum as i32);
            for block in 0..done / 16 {
                for at in [0, 4, 8, 12].map(|at| 16 * block + at) {
                    let vector = _mm_loadu_si128(terms.as_ptr().add(at).cast());
                    let vector = _mm_add_epi32(vector, _mm_slli_si128::<4>(vector));
                    let vector = _mm_add_epi32(_mm_add_epi32(vector, _mm_slli_si128::<8>(vector)), before);
                    _mm_storeu_si128(sums.add(at).cast(), vector);
                    before = _mm_shuffle_epi32::<0xff>(vector);
                }
            }
            sum = _mm_cvtsi128_si32(before).into();
        }
    }
    for (term, at) in terms[done..].iter().zip(done..) {
        sum = sum.wrapping_add(term.to_i64());
        // SAFETY: the caller's promise.
        unsafe { sums.add(at).write(S::wrapped(sum)) };
    }
}
