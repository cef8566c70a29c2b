//! Softmax down the columns of each segment, and its gradient.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::offsets::Offsets;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense, FLOATS};
use fbgemm_core::{Context, Result, Tensor, View};
use fbgemm_segments::{Operator, rows_of};

/// Contiguous tensors of one shape and type.
struct Job<'a> {
    offsets: Offsets<'a>,
    /// With a gradient, the forward result.
    values: View<'a>,
    gradient: Option<View<'a>>,
    result: &'a Tensor,
    width: usize,
    /// At most the rows.
    max_length: usize,
}

/// Softmax along each segment of an `f32`, `f16` or `bf16` tensor, for each element of a row. Sums are in `f32`.
///
/// Only a segment's first `max_length` rows take part. Its other rows, and rows outside all segments, are zero.
///
/// # Errors
/// If the [offsets](crate#offsets) are bad.
///
/// ```
/// use fbgemm_core::{Context, View};
///
/// let context = Context::cpu();
/// let scores = View::from(&[3.0f32, 3.0, -7.0]);
/// let offsets = View::from(&[0, 2, 3]);
/// let weights = fbgemm_jagged::softmax(&context, scores, offsets, usize::MAX)?;
/// assert_eq!(context.to_vec::<f32>(&weights)?, [0.5, 0.5, 1.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "jagged_softmax")]
pub fn softmax<'a>(
    context: &Context,
    values: impl Into<View<'a>>,
    x_offsets: impl Into<View<'a>>,
    max_length: usize,
) -> Result<Tensor> {
    let values = values.into();
    let x_offsets = x_offsets.into();
    Operator::run(context, "jagged_softmax", |op| run(op, "values", values, None, x_offsets, max_length))
}

/// The gradient of the values of [`softmax()`], from its result `output` and that result's gradient.
///
/// # Errors
/// If the [offsets](crate#offsets) are bad, or the two tensors differ in shape or type.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_jagged::softmax_backward;
///
/// let context = Context::cpu();
/// let gradient = softmax_backward(&context, &[1.0f32, 0.0], &[0.5f32, 0.5], &[0, 2], usize::MAX)?;
/// assert_eq!(context.to_vec::<f32>(&gradient)?, [0.25, -0.25]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "jagged_softmax_backward")]
pub fn softmax_backward<'a>(
    context: &Context,
    gradient: impl Into<View<'a>>,
    output: impl Into<View<'a>>,
    x_offsets: impl Into<View<'a>>,
    max_length: usize,
) -> Result<Tensor> {
    let gradient = gradient.into();
    let output = output.into();
    let x_offsets = x_offsets.into();
    Operator::run(context, "jagged_softmax_backward", |op| {
        validate::device("gradient", &gradient, op)?;
        validate::dtype("gradient", &gradient, &[output.dtype()])?;
        validate::shape("gradient", &gradient, output.shape())?;
        run(op, "output", output, Some(Dense::new(op, gradient)?.view()), x_offsets, max_length)
    })
}

fn run(
    op: &Operator<'_>,
    name: &str,
    values: View<'_>,
    gradient: Option<View<'_>>,
    offsets: View<'_>,
    max_length: usize,
) -> Result<Tensor> {
    let (rows, width) = rows_of(op, name, &values)?;
    validate::dtype(name, &values, FLOATS)?;
    let offsets = Offsets::new(op, "x_offsets", offsets, rows)?;
    let dense = Dense::new(op, values)?;
    // SAFETY: both back ends write every row, inside a segment or not, or fail.
    let result = unsafe { op.uninit(values.dtype(), values.shape())? };
    // Without rows the width means nothing, and a GPU would walk all of it.
    let width = if rows == 0 { 1 } else { width };
    let job = Job { offsets, values: dense.view(), gradient, result: &result, width, max_length: max_length.min(rows) };
    on_device!(run(op, &job))?;
    Ok(result)
}
