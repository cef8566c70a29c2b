//! Sums and products of a jagged tensor and padded ones.

use super::{Operation, Padding, levels, pad, padded_shape, split_shape, unpad};
use crate::offsets::{Offsets, row_count};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_segments::Operator;

/// The levels of a jagged tensor, after checking that the padded tensors `y` have one shape that fits it, and its type.
fn operands<'a>(op: &Operator<'_>, values: View<'_>, offsets: &[View<'a>], y: &[View<'_>]) -> Result<Vec<Offsets<'a>>> {
    let levels = levels(op, "x_offsets", offsets, row_count(op, "x_values", &values)?)?;
    validate::dtype("x_values", &values, fbgemm_simd::NUMBERS)?;
    let shape = padded_shape(&levels, split_shape(op, "y", &y[0], &levels)?.max_lengths, &values.shape()[1..]);
    for dense in y {
        validate::device("y", dense, op)?;
        validate::dtype("y", dense, &[values.dtype()])?;
        validate::shape("y", dense, &shape)?;
    }
    Ok(levels)
}

/// The padded tensor `y` plus a jagged one, in the shape of `y`. Rows that `y` has no room for are left out.
///
/// # Errors
/// If the [offsets](crate#offsets) are bad, or the operands differ in type, segments or the shape of a row.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_jagged::add_to_padded;
///
/// let context = Context::cpu();
/// let y = View::from(&[10.0f32; 4]).reshape(&[2, 2])?;
/// let sum = add_to_padded(&context, &[1.0f32, 2.0, 3.0], &[View::from(&[0, 2, 3])], y)?;
/// assert_eq!(context.to_vec::<f32>(&sum)?, [11.0, 12.0, 13.0, 10.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "jagged_dense_elementwise_add")]
pub fn add_to_padded<'a>(
    context: &Context,
    x_values: impl Into<View<'a>>,
    x_offsets: &[View<'_>],
    y: impl Into<View<'a>>,
) -> Result<Tensor> {
    let x_values = x_values.into();
    let y = y.into();
    Operator::run(context, "jagged_dense_elementwise_add", |op| {
        let levels = operands(op, x_values, x_offsets, &[y])?;
        pad(op, &levels, &y.shape()[1..=levels.len()], Some(x_values), Some(y), Padding::ZERO)
    })
}

/// A jagged tensor plus one or two padded ones, in the shape of `x_values`. Rows that `y` lacks stay as they are.
///
/// # Errors
/// As for [`add_to_padded`].
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_jagged::add_padded;
///
/// let context = Context::cpu();
/// let y = View::from(&[10.0f32, 20.0, 30.0, 40.0]).reshape(&[2, 2])?;
/// let sum = add_padded(&context, &[1.0f32, 2.0, 3.0], &[View::from(&[0, 1, 3])], &[y])?;
/// assert_eq!(context.to_vec::<f32>(&sum)?, [11.0, 32.0, 43.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "jagged_dense_elementwise_add_jagged_output")]
pub fn add_padded<'a>(
    context: &Context,
    x_values: impl Into<View<'a>>,
    x_offsets: &[View<'_>],
    y: &[View<'_>],
) -> Result<Tensor> {
    let x_values = x_values.into();
    let (name, operation) = match y.len() {
        2 => ("jagged_dense_dense_elementwise_add_jagged_output", Operation::AddTwo),
        _ => ("jagged_dense_elementwise_add_jagged_output", Operation::Add),
    };
    Operator::run(context, name, |op| {
        if !(1..=2).contains(&y.len()) {
            return Err(Error::bad_argument(
                "y",
                format_args!("`y` must have one or two tensors, but has {}", y.len()),
            ));
        }
        unpad(op, "y", &operands(op, x_values, x_offsets, y)?, Some(x_values), y, operation)
    })
}

/// A jagged tensor times a padded one, in the shape of `x_values`. Rows that `y` lacks are zero.
///
/// # Errors
/// As for [`add_to_padded`].
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_jagged::multiply_padded;
///
/// let context = Context::cpu();
/// let y = View::from(&[10.0f32, 20.0, 30.0, 40.0]).reshape(&[2, 2])?;
/// let scaled = multiply_padded(&context, &[1.0f32, 2.0, 3.0], &[View::from(&[0, 1, 3])], y)?;
/// assert_eq!(context.to_vec::<f32>(&scaled)?, [10.0, 60.0, 120.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "jagged_dense_elementwise_mul")]
pub fn multiply_padded<'a>(
    context: &Context,
    x_values: impl Into<View<'a>>,
    x_offsets: &[View<'_>],
    y: impl Into<View<'a>>,
) -> Result<Tensor> {
    let x_values = x_values.into();
    let y = y.into();
    Operator::run(context, "jagged_dense_elementwise_mul", |op| {
        unpad(op, "y", &operands(op, x_values, x_offsets, &[y])?, Some(x_values), &[y], Operation::Multiply)
    })
}
