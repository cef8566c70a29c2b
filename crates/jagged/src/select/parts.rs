//! Chooses some rows of every segment.

use super::{Selected, gradient_rows};
use crate::lists::*;
use crate::offsets::row_count;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, ScanKind, Segments, Starts, check, cumsum, gather, offsets_of};

/// What errors call the operator and its arguments.
struct Names {
    operator: &'static str,
    values: &'static str,
    lengths: &'static str,
}

impl Names {
    /// Without a start, FBGEMM has another operator, which only truncates.
    fn of(start: Option<View<'_>>) -> Self {
        if start.is_some() {
            Self { operator: "jagged_slice", values: "x_values", lengths: "x_lengths" }
        } else {
            Self { operator: "jagged_1d_to_truncated_values", values: "values", lengths: "lengths" }
        }
    }
}

/// A slice of each segment.
struct Slices {
    /// Their first rows in the values.
    starts: Ints<'static>,
    /// Their offsets in the result.
    offsets: Ints<'static>,
    lengths: Tensor,
}

impl Slices {
    fn new(
        op: &Operator<'_>,
        lengths: View<'_>,
        start: Option<View<'_>>,
        max_length: usize,
        rows: usize,
    ) -> Result<Self> {
        let lengths = Ints::vector(op, Names::of(start).lengths, lengths)?;
        let start = start.map(|start| Ints::vector(op, "start", start)).transpose()?;
        if let Some(start) = &start {
            start.require_len(lengths.len())?;
        }
        let offsets = offsets_of(op, &lengths, rows)?;
        let [starts, kept] = on_device!(slices(op, &offsets, start.as_ref(), max_length, lengths.dtype()))?;
        let offsets = offsets_of(op, &Ints::new(op, lengths.name(), kept.view())?, rows)?;
        Ok(Self { starts: Ints::owned(op, "start", starts)?, offsets, lengths: kept })
    }
}

/// At most `slice_length` rows of each segment of a jagged tensor of any type, from its row `start` on, or from its
/// first. This waits for a GPU.
///
/// # Errors
/// If the [lengths](crate#offsets) are bad, or a start is negative or above its segment's length.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_jagged::slice;
///
/// let context = Context::cpu();
/// let part = slice(&context, &[1, 2, 3, 4, 5], &[4, 1], Some(View::from(&[1, 0])), 2)?;
/// assert_eq!(context.to_vec::<i32>(&part.values)?, [2, 3, 5]);
/// assert_eq!(context.to_vec::<i32>(&part.lengths)?, [2, 1]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "jagged_slice")]
pub fn slice<'a>(
    context: &Context,
    x_values: impl Into<View<'a>>,
    x_lengths: impl Into<View<'a>>,
    start: Option<View<'_>>,
    slice_length: usize,
) -> Result<Selected> {
    let x_values = x_values.into();
    let x_lengths = x_lengths.into();
    let Names { operator, values: name, .. } = Names::of(start);
    Operator::run(context, operator, |op| {
        let rows = row_count(op, name, &x_values)?;
        let Slices { starts, offsets, lengths } = Slices::new(op, x_lengths, start, slice_length, rows)?;
        let segments = Segments::new(&offsets, check::total(op, &offsets, name, None)?, Starts::At(&starts));
        Ok(Selected { values: segments.copy(op, name, x_values)?, lengths, weights: None })
    })
}

/// The gradient of [`slice()`] for values of `rows` rows.
///
/// # Errors
/// As for that function, and if `gradient` is not of a floating-point type or has other rows than the slices.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_jagged::slice_backward;
///
/// let context = Context::cpu();
/// let gradient = slice_backward(&context, &[1.0f32, 2.0], &[2, 1], None, 1, 3)?;
/// assert_eq!(context.to_vec::<f32>(&gradient)?, [1.0, 0.0, 2.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "jagged_slice_backward")]
pub fn slice_backward<'a>(
    context: &Context,
    gradient: impl Into<View<'a>>,
    x_lengths: impl Into<View<'a>>,
    start: Option<View<'_>>,
    slice_length: usize,
    rows: usize,
) -> Result<Tensor> {
    let gradient = gradient.into();
    let x_lengths = x_lengths.into();
    Operator::run(context, "jagged_slice_backward", |op| {
        let Slices { starts, offsets, .. } = Slices::new(op, x_lengths, start, slice_length, rows)?;
        Segments::new(&offsets, gradient_rows(op, &gradient)?, Starts::At(&starts)).add(op, "x_values", rows, gradient)
    })
}

/// The rows of each segment for which `mask`, a vector of booleans or bytes, is not zero. This waits for a GPU.
///
/// # Errors
/// If the [lengths](crate#offsets) are bad, or `mask` does not have an element for each row of `values`.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_jagged::select_masked;
///
/// let context = Context::cpu();
/// let kept = select_masked(&context, &[1, 2, 3, 4], &[3, 1], &[1u8, 0, 1, 0])?;
/// assert_eq!(context.to_vec::<i32>(&kept.values)?, [1, 3]);
/// assert_eq!(context.to_vec::<i32>(&kept.lengths)?, [2, 0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "masked_select_jagged_1d")]
pub fn select_masked<'a>(
    context: &Context,
    values: impl Into<View<'a>>,
    lengths: impl Into<View<'a>>,
    mask: impl Into<View<'a>>,
) -> Result<Selected> {
    let values = values.into();
    let lengths = lengths.into();
    let mask = mask.into();
    Operator::run(context, "masked_select_jagged_1d", |op| {
        let rows = row_count(op, "values", &values)?;
        let lengths = Ints::vector(op, "lengths", lengths)?;
        validate::vector("mask", &mask, &[DType::Bool, DType::U8], op)?;
        validate::len("mask", &mask, rows)?;
        let offsets = offsets_of(op, &lengths, rows)?;
        let dtype = if rows < 1 << 31 { DType::I32 } else { DType::I64 };
        let flags = Ints::owned(op, "mask", on_device!(flags_of_mask(op, Dense::new(op, mask)?.view(), dtype))?)?;
        let ranks = Ints::owned(op, "mask", cumsum(op, &flags, 1, ScanKind::Complete, &[rows + 1])?)?;
        let [kept, lengths] = on_device!(kept_rows(op, &ranks, &offsets, lengths.dtype()))?;
        // Rows after the last segment are left out.
        let count = ranks.read(op, check::total(op, &offsets, "lengths", None)?.value)? as usize;
        let values = gather(op, "values", values, &Ints::new(op, "mask", kept.view().narrow(0, 0, count)?)?)?;
        Ok(Selected { values, lengths, weights: None })
    })
}
