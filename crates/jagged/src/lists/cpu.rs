//! The lists on the CPU.

use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{DType, Result, Tensor, View, bf16, f16};
use fbgemm_segments::check::{self, Violation};
use fbgemm_segments::{Ints, Operator, Size};

/// A new list of `i32` or `i64` on the CPU.
pub(crate) fn list(
    op: &Operator<'_>,
    dtype: DType,
    len: usize,
    value: impl Fn(usize) -> Result<i64> + Sync,
) -> Result<Tensor> {
    // SAFETY: every element is written below, or the tensor is dropped unread.
    let list = unsafe { op.uninit(dtype, &[len])? };
    let narrow = Shared(list.data::<i32>());
    let wide = Shared(list.data::<i64>());
    op.try_ranges(len, 1 << 15, &|range| {
        for at in range {
            let value = value(at)?;
            // SAFETY: the ranges are disjoint parts of the list, which has one of these types.
            unsafe { if dtype == DType::I64 { wide.at(at).write(value) } else { narrow.at(at).write(value as i32) } }
        }
        Ok(())
    })?;
    Ok(list)
}

/// `indices`, which are below `batch`, for each of `keys` keys, as positions among the samples of all keys.
pub(crate) fn indices_for_all_keys(op: &Operator<'_>, indices: &Ints<'_>, keys: usize, batch: usize) -> Result<Tensor> {
    check::indices(op, indices, batch)?;
    let values = indices.host()?;
    let len = indices.len();
    list(op, DType::I64, keys.saturating_mul(len), |at| Ok((at / len * batch) as i64 + values.get(at % len)))
}

/// Where the chosen segments start, and `new_ends` after a zero. Segments end at `ends`, within `rows` rows, and none
/// may be shorter than its room between the new ends, of which there is one for each index.
pub(crate) fn starts_of_ends(
    op: &Operator<'_>,
    indices: &Ints<'_>,
    ends: &Ints<'_>,
    new_ends: &Ints<'_>,
    rows: usize,
) -> Result<[Tensor; 2]> {
    let chosen = indices.host()?;
    let old = ends.host()?;
    let new = new_ends.host()?;
    let before = |at: usize| if at == 0 { 0 } else { new.get(at - 1) };
    let starts = list(op, DType::I64, chosen.len(), |at| {
        let segment = check::index(indices.name(), at, chosen.get(at), old.len())?;
        let start =
            if segment == 0 { 0 } else { check::within(ends.name(), segment - 1, old.get(segment - 1), 0, rows)? };
        let len = check::within(ends.name(), segment, old.get(segment), start, rows)? - start;
        let low = before(at).clamp(0, 1 << 62) as usize;
        check::within(new_ends.name(), at, new.get(at), low, low + len)?;
        Ok(start as i64)
    })?;
    Ok([starts, list(op, DType::I64, chosen.len() + 1, |at| Ok(before(at)))?])
}

/// The first row and the length, of this type, of each segment's slice: at most `max_length` rows from `start` on.
pub(crate) fn slices(
    op: &Operator<'_>,
    offsets: &Ints<'_>,
    start: Option<&Ints<'_>>,
    max_length: usize,
    dtype: DType,
) -> Result<[Tensor; 2]> {
    let offsets = offsets.host()?;
    let skips = start.map(Ints::host).transpose()?;
    let length = |at: usize| (offsets.get(at + 1) - offsets.get(at)) as usize;
    let skipped = |at: usize| skips.map_or(Ok(0), |skips| check::within("start", at, skips.get(at), 0, length(at)));
    Ok([
        list(op, DType::I64, offsets.len() - 1, |at| Ok(offsets.get(at) + skipped(at)? as i64))?,
        list(op, dtype, offsets.len() - 1, |at| Ok((length(at) - skipped(at)?).min(max_length) as i64))?,
    ])
}

/// A contiguous mask as zeros and ones of this type.
pub(crate) fn flags_of_mask(op: &Operator<'_>, mask: View<'_>, dtype: DType) -> Result<Tensor> {
    let mask = mask.as_bytes()?;
    list(op, dtype, mask.len(), |at| Ok((mask[at] != 0).into()))
}

/// From the closed prefix sum of a mask: a list that begins with the rows that it keeps, in their type, and how many
/// it keeps of each segment, in this type. The rest of the first list is not to be read.
pub(crate) fn kept_rows(op: &Operator<'_>, ranks: &Ints<'_>, offsets: &Ints<'_>, dtype: DType) -> Result<[Tensor; 2]> {
    let sums = ranks.host()?;
    let offsets = offsets.host()?;
    let mut rows = vec![0; sums.get(sums.len() - 1) as usize + 1];
    // Of the rows with one rank, the kept one comes last.
    for row in 0..sums.len() {
        rows[sums.get(row) as usize] = row as i64;
    }
    let rank_at = |segment: usize| sums.get(offsets.get(segment) as usize);
    Ok([
        list(op, ranks.dtype(), rows.len() - 1, |at| Ok(rows[at]))?,
        list(op, dtype, offsets.len() - 1, |at| Ok(rank_at(at + 1) - rank_at(at)))?,
    ])
}

/// From the offsets of as many sources as targets, a mask that is true for each segment's sources, false for its
/// targets after them, and false beyond the last.
pub(crate) fn source_mask(op: &Operator<'_>, sources: &Ints<'_>, targets: &Ints<'_>, size: Size) -> Result<Tensor> {
    let segments = sources.len() - 1;
    let sources = sources.host()?;
    let targets = targets.host()?;
    let total = sources.get(segments).saturating_add(targets.get(segments));
    if total as usize > size.value {
        return Err(Violation::Total.error(size.name, 0, size.value as i64, total));
    }
    let mut mask = op.zeros(DType::Bool, &[size.value])?;
    let bytes = mask.view_mut().into_bytes()?;
    for at in 0..segments {
        bytes[targets.get(at) as usize..][sources.get(at) as usize..sources.get(at + 1) as usize].fill(1);
    }
    Ok(mask)
}

/// A matrix of `f32` with each of some contiguous floating-point weights, and a one beside it.
pub(crate) fn weights_and_ones(op: &Operator<'_>, weights: View<'_>) -> Result<Tensor> {
    let pairs: Vec<[f32; 2]> = match weights.dtype() {
        DType::F16 => weights.as_slice::<f16>()?.iter().map(|weight| [weight.to_f32(), 1.0]).collect(),
        DType::BF16 => weights.as_slice::<bf16>()?.iter().map(|weight| [weight.to_f32(), 1.0]).collect(),
        DType::F64 => weights.as_slice::<f64>()?.iter().map(|&weight| [weight as f32, 1.0]).collect(),
        _ => weights.as_slice::<f32>()?.iter().map(|&weight| [weight, 1.0]).collect(),
    };
    op.copy(View::from(pairs.as_flattened()).reshape(&[pairs.len(), 2])?)
}
