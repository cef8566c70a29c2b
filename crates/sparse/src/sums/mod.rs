//! Prefix sums, and the sums of segments.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::numbers::NUMBERS;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense, INDICES};
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, ScanKind, cumsum, short_offsets};

/// The prefix sums along the last axis, after a leading zero: the offsets of segments with these lengths.
///
/// The result has the type of `values`, and one more element on the last axis. Integer sums wrap. Floating-point sums
/// are kept in `f32`, or in `f64` for that type, and rounded when they are stored.
///
/// ```
/// use fbgemm_core::Context;
///
/// let context = Context::cpu();
/// let offsets = fbgemm_sparse::complete_cumsum(&context, &[2, 0, 3])?;
/// assert_eq!(context.to_vec::<i32>(&offsets)?, [0, 2, 2, 5]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
///
/// # Errors
/// If `values` has no axis, or is not of a floating-point type, `i32` or `i64`.
#[doc(alias = "asynchronous_complete_cumsum")]
#[doc(alias = "prefix sum")]
pub fn complete_cumsum<'a>(context: &Context, values: impl Into<View<'a>>) -> Result<Tensor> {
    let values = values.into();
    Operator::run(context, "asynchronous_complete_cumsum", |op| match *values.shape() {
        [] => Err(Error::invalid("values", "at least one-dimensional", "a scalar")),
        [len] => short_offsets(context, &values)
            .unwrap_or_else(|| prefix_sums(op, values, 1, ScanKind::Complete, &[len + 1])),
        [ref rows @ .., len] => {
            prefix_sums(op, values, rows.iter().product(), ScanKind::Complete, &[rows, &[len + 1]].concat())
        }
    })
}

/// For each element, the sum of all those before it in row-major order. Types are as for [`complete_cumsum`].
///
/// # Errors
/// If `values` has another type.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_sparse::exclusive_cumsum;
///
/// let context = Context::cpu();
/// assert_eq!(context.to_vec::<i32>(&exclusive_cumsum(&context, &[2, 0, 3])?)?, [0, 2, 2]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "asynchronous_exclusive_cumsum")]
pub fn exclusive_cumsum<'a>(context: &Context, values: impl Into<View<'a>>) -> Result<Tensor> {
    let values = values.into();
    Operator::run(context, "asynchronous_exclusive_cumsum", |op| {
        prefix_sums(op, values, 1, ScanKind::Exclusive, values.shape())
    })
}

/// As [`exclusive_cumsum`], with each element in its own sum.
///
/// # Errors
/// If `values` has another type.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_sparse::inclusive_cumsum;
///
/// let context = Context::cpu();
/// assert_eq!(context.to_vec::<i32>(&inclusive_cumsum(&context, &[2, 0, 3])?)?, [2, 2, 5]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "asynchronous_inclusive_cumsum")]
pub fn inclusive_cumsum<'a>(context: &Context, values: impl Into<View<'a>>) -> Result<Tensor> {
    let values = values.into();
    Operator::run(context, "asynchronous_inclusive_cumsum", |op| {
        prefix_sums(op, values, 1, ScanKind::Inclusive, values.shape())
    })
}

#[inline]
fn prefix_sums(op: &Operator<'_>, values: View<'_>, rows: usize, kind: ScanKind, shape: &[usize]) -> Result<Tensor> {
    if INDICES.contains(&values.dtype()) {
        return cumsum(op, &Ints::new(op, "values", values)?, rows, kind, shape);
    }
    let values = numbers(op, values)?;
    // SAFETY: both back ends write every sum.
    let sums = unsafe { op.uninit(values.view().dtype(), shape)? };
    on_device!(float_cumsum(op, values.view(), rows, kind, &sums))?;
    Ok(sums)
}

fn numbers<'a>(op: &Operator<'_>, values: View<'a>) -> Result<Dense<'a>> {
    validate::device("values", &values, op)?;
    validate::dtype("values", &values, NUMBERS)?;
    Dense::new(op, values)
}

/// The sum of each segment of `values`, which are taken in row-major order. Types are as for [`complete_cumsum`].
///
/// Segment `i` runs from element `offsets[i] * scale` to element `offsets[i + 1] * scale`. A device adds in the same
/// order on every run.
///
/// ```
/// use fbgemm_core::Context;
///
/// let context = Context::cpu();
/// let sums = fbgemm_sparse::segment_sum(&context, &[1.0f32, 2.0, 3.0, 4.0], &[0, 3, 3, 4], 1)?;
/// assert_eq!(context.to_vec::<f32>(&sums)?, [6.0, 0.0, 4.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
///
/// # Errors
/// If the offsets are empty, negative, decrease, or reach beyond the values.
#[doc(alias = "segment_sum_csr")]
pub fn segment_sum<'a>(
    context: &Context,
    values: impl Into<View<'a>>,
    offsets: impl Into<View<'a>>,
    scale: usize,
) -> Result<Tensor> {
    Operator::run(context, "segment_sum_csr", |op| {
        let values = numbers(op, values.into())?;
        let offsets = Ints::squeezed(op, "csr_seg", offsets.into())?.closed()?;
        let values = values.view();
        let rows = values.len().checked_div(scale).unwrap_or(i64::MAX as usize);
        // SAFETY: both back ends write every sum, or fail.
        let sums = unsafe { op.uninit(values.dtype(), &[offsets.len() - 1])? };
        on_device!(segment_sum(op, values, &offsets, rows, scale, &sums))?;
        Ok(sums)
    })
}
