//! Softmax along the rows or the columns of each square, and its gradient.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use super::layout::{Squares, vector};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, FLOATS};
use fbgemm_core::{Context, Result, Tensor, View};
use fbgemm_segments::Operator;

/// Which lines of a square add up to one after a softmax.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    /// Each row does.
    Rows,
    /// Each column does.
    Columns,
}

/// Contiguous tensors of one length and type. The result is zero at first.
struct Job<'a> {
    squares: Squares<'a>,
    axis: Axis,
    /// With a gradient, the forward result.
    values: View<'a>,
    gradient: Option<View<'a>>,
    result: &'a Tensor,
}

/// Softmax of each row, or each column, of squares of `f32`, `f16` or `bf16`. Sums are in `f32`.
///
/// # Errors
/// If the [offsets](super) are bad.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_jagged::squares::{Axis, softmax};
///
/// let context = Context::cpu();
/// let weights = softmax(&context, &[3.0f32, 3.0, -7.0, -7.0, 2.0], &[0, 4, 5], Axis::Rows)?;
/// assert_eq!(context.to_vec::<f32>(&weights)?, [0.5, 0.5, 0.5, 0.5, 1.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "sll_jagged2_softmax")]
pub fn softmax<'a>(
    context: &Context,
    x: impl Into<View<'a>>,
    offsets_total: impl Into<View<'a>>,
    axis: Axis,
) -> Result<Tensor> {
    let x = x.into();
    let offsets = offsets_total.into();
    Operator::run(context, "sll_jagged2_softmax", |op| run(op, "x", x, None, offsets, axis))
}

/// The gradient of the values of [`softmax()`], from its result `output` and that result's gradient.
///
/// # Errors
/// If the [offsets](super) are bad, or the two tensors differ in length or type.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_jagged::squares::{Axis, softmax_backward};
///
/// let context = Context::cpu();
/// let gradient = softmax_backward(&context, &[1.0f32, 0.0, 0.0, 0.0], &[0.5f32; 4], &[0, 4], Axis::Columns)?;
/// assert_eq!(context.to_vec::<f32>(&gradient)?, [0.25, 0.0, -0.25, 0.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn softmax_backward<'a>(
    context: &Context,
    gradient: impl Into<View<'a>>,
    output: impl Into<View<'a>>,
    offsets_total: impl Into<View<'a>>,
    axis: Axis,
) -> Result<Tensor> {
    let gradient = gradient.into();
    let output = output.into();
    let offsets = offsets_total.into();
    Operator::run(context, "sll_jagged2_softmax_backward", |op| {
        validate::dtype("gradient", &gradient, &[output.dtype()])?;
        validate::shape("gradient", &gradient, output.shape())?;
        run(op, "output", output, Some(vector(op, "gradient", gradient)?.view()), offsets, axis)
    })
}

fn run(
    op: &Operator<'_>,
    name: &str,
    values: View<'_>,
    gradient: Option<View<'_>>,
    offsets: View<'_>,
    axis: Axis,
) -> Result<Tensor> {
    validate::dtype(name, &values, FLOATS)?;
    let dense = vector(op, name, values)?;
    let squares = Squares::new(op, "offsets_total", offsets, values.len())?;
    let result = op.zeros(values.dtype(), values.shape())?;
    on_device!(run(op, &Job { squares, axis, values: dense.view(), gradient, result: &result }))?;
    Ok(result)
}
