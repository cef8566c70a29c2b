//! A task takes whole rows or whole segments, so no sum depends on the threads.

use crate::numbers::{Number, instance};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, ScanKind, check};

/// The terms that a task takes, on average.
const TASK_TERMS: usize = 1 << 16;
/// Sums that are kept side by side.
const LANES: usize = 16;

pub(super) fn float_cumsum(
    op: &Operator<'_>,
    values: View<'_>,
    rows: usize,
    kind: ScanKind,
    sums: &Tensor,
) -> Result<()> {
    instance!(cumsum_as, values.dtype())(op, values, rows, kind, sums)
}

fn cumsum_as<T: Number>(op: &Operator<'_>, values: View<'_>, rows: usize, kind: ScanKind, sums: &Tensor) -> Result<()> {
    let values = values.as_slice::<T>()?;
    let to = Shared(sums.data::<T>());
    let len = values.len() / rows.max(1);
    let row_sums = sums.view().len() / rows.max(1);
    op.parallel_ranges(rows, TASK_TERMS.div_ceil(len + 1), &|rows| {
        for row in rows {
            let inclusive = values[row * len..][..len].iter().scan(T::Sum::default(), |sum, value| {
                *sum = *sum + value.term();
                Some(*sum)
            });
            let all = std::iter::once(T::Sum::default()).chain(inclusive);
            for (at, sum) in all.skip(usize::from(kind == ScanKind::Inclusive)).take(row_sums).enumerate() {
                // SAFETY: each row has `row_sums` sums, and is one task's.
                unsafe { to.at(row * row_sums + at).write(T::rounded(sum)) };
            }
        }
    });
    Ok(())
}

pub(super) fn segment_sum(
    op: &Operator<'_>,
    values: View<'_>,
    offsets: &Ints<'_>,
    rows: usize,
    scale: usize,
    sums: &Tensor,
) -> Result<()> {
    check::offsets(op, offsets, rows)?;
    instance!(segment_sum_as, values.dtype(), or integer)(op, values, offsets, scale, sums)
}

fn segment_sum_as<T: Number>(
    op: &Operator<'_>,
    values: View<'_>,
    offsets: &Ints<'_>,
    scale: usize,
    sums: &Tensor,
) -> Result<()> {
    let values = values.as_slice::<T>()?;
    let offsets = offsets.host()?;
    let to = Shared(sums.data::<T>());
    let count = offsets.len() - 1;
    op.parallel_ranges(count, TASK_TERMS.div_ceil(values.len() / count.max(1) + 4), &|segments| {
        for segment in segments {
            let begin = offsets.get(segment) as usize * scale;
            let end = offsets.get(segment + 1) as usize * scale;
            // SAFETY: there is a sum for each segment, and the ranges are disjoint.
            unsafe { to.at(segment).write(T::rounded(sum_of(&values[begin..], end - begin))) };
        }
    });
    Ok(())
}

/// The sum of the first `len` values. Those after them are read and masked, which saves a loop of uncertain length.
#[inline(always)]
fn sum_of<T: Number>(values: &[T], len: usize) -> T::Sum {
    let zero = T::Sum::default();
    let (whole, rest) = values[..len].as_chunks::<LANES>();
    let mut sums = [zero; LANES];
    for chunk in whole {
        sums = std::array::from_fn(|lane| sums[lane] + chunk[lane].term());
    }
    let mut last = values[len - rest.len()..].first_chunk::<LANES>().copied().unwrap_or_else(|| {
        let mut last = [T::zeroed(); LANES];
        last[..rest.len()].copy_from_slice(rest);
        last
    });
    // As many bytes of ones as the largest chunk has, and then as many zeros.
    static MASKS: [[u8; 8 * LANES]; 2] = [[0xFF; 8 * LANES], [0; 8 * LANES]];
    let mask = &MASKS.as_flattened()[8 * LANES - size_of_val(rest)..][..size_of_val(&last)];
    bytemuck::cast_slice_mut::<T, u8>(&mut last).iter_mut().zip(mask).for_each(|(byte, mask)| *byte &= mask);
    let sums: [_; LANES] = std::array::from_fn(|lane| sums[lane] + last[lane].term());
    let sums: [_; 4] = std::array::from_fn(|lane| (sums[lane] + sums[lane + 4]) + (sums[lane + 8] + sums[lane + 12]));
    (sums[0] + sums[2]) + (sums[1] + sums[3])
}
