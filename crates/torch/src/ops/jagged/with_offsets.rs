//! FBGEMM's operators that hand their offsets back, and its arithmetic, which promotes types.

use crate::arguments::TensorArg;
use crate::aten::promoted;
use crate::borrows::Borrows;
use crate::tensor::TorchTensor;
use fbgemm::{Context, Result, Tensor, View, jagged};
use fbgemm_torch_macros::operator;

/// Values, and the offsets of each level.
type Jagged = (Tensor, Vec<TorchTensor>);

fn views<'a>(offsets: &[TensorArg<'a>]) -> Result<Vec<View<'a>>> {
    offsets.iter().map(|level| level.view()).collect()
}

fn with_offsets(values: Tensor, offsets: &[TensorArg]) -> Result<Jagged> {
    Ok((values, offsets.iter().map(|level| level.tensor.try_clone()).collect::<Result<_>>()?))
}

/// Gives `compute` the operands in their common type.
fn in_common_type<const N: usize>(
    borrows: &Borrows,
    operands: [TensorArg; N],
    compute: impl FnOnce(&[View]) -> Result<Tensor>,
) -> Result<Tensor> {
    let tensors = promoted(&operands.map(|operand| (operand.name, operand.tensor)))?;
    let view = |(operand, tensor): (&TensorArg, _)| borrows.view(operand.name, tensor);
    compute(&operands.iter().zip(&tensors).map(view).collect::<Result<Vec<_>>>()?)
}

#[operator(fbgemm)]
fn dense_to_jagged(
    context: &Context,
    dense: View,
    x_offsets: Vec<TensorArg>,
    #[symbolic]
    #[default(None)]
    total_L: Option<usize>,
) -> Result<Jagged> {
    with_offsets(jagged::from_padded(context, dense, &views(&x_offsets)?, total_L)?, &x_offsets)
}

/// One padded segment serves for all, as a table of positions does.
fn for_each_segment<'a>(padded: View<'a>, offsets: &[View]) -> Result<View<'a>> {
    let segments = offsets.first().and_then(|outer| outer.len().checked_sub(1));
    let (Some(segments), [1, ..]) = (segments, padded.shape()) else { return Ok(padded) };
    let mut shape = padded.shape().to_vec();
    let mut strides = padded.strides().to_vec();
    shape[0] = segments;
    strides[0] = 0;
    // SAFETY: every element of the new view is one of the old.
    unsafe { View::from_raw_parts(padded.as_ptr(), padded.dtype(), padded.device(), &shape, &strides) }
}

#[operator(fbgemm)]
fn jagged_dense_elementwise_add(
    context: &Context,
    borrows: &Borrows,
    x_values: TensorArg,
    x_offsets: Vec<View>,
    y: TensorArg,
) -> Result<Tensor> {
    in_common_type(borrows, [x_values, y], |operands| {
        jagged::add_to_padded(context, operands[0], &x_offsets, for_each_segment(operands[1], &x_offsets)?)
    })
}

#[operator(fbgemm)]
fn jagged_dense_elementwise_add_jagged_output(
    context: &Context,
    borrows: &Borrows,
    x_values: TensorArg,
    x_offsets: Vec<TensorArg>,
    y: TensorArg,
) -> Result<Jagged> {
    let add = |operands: &[View]| jagged::add_padded(context, operands[0], &views(&x_offsets)?, &operands[1..]);
    with_offsets(in_common_type(borrows, [x_values, y], add)?, &x_offsets)
}

#[operator(fbgemm)]
fn jagged_dense_dense_elementwise_add_jagged_output(
    context: &Context,
    borrows: &Borrows,
    x_values: TensorArg,
    x_offsets: Vec<TensorArg>,
    y_0: TensorArg,
    y_1: TensorArg,
) -> Result<Jagged> {
    let add = |operands: &[View]| jagged::add_padded(context, operands[0], &views(&x_offsets)?, &operands[1..]);
    with_offsets(in_common_type(borrows, [x_values, y_0, y_1], add)?, &x_offsets)
}

#[operator(fbgemm)]
fn jagged_dense_elementwise_mul(
    context: &Context,
    borrows: &Borrows,
    x_values: TensorArg,
    x_offsets: Vec<TensorArg>,
    y: TensorArg,
) -> Result<Jagged> {
    let multiply = |operands: &[View]| jagged::multiply_padded(context, operands[0], &views(&x_offsets)?, operands[1]);
    with_offsets(in_common_type(borrows, [x_values, y], multiply)?, &x_offsets)
}

#[operator(fbgemm)]
fn jagged_softmax(
    context: &Context,
    values: View,
    x_offsets: TensorArg,
    max_L: usize,
) -> Result<(Tensor, TorchTensor)> {
    Ok((jagged::softmax(context, values, x_offsets.view()?, max_L)?, x_offsets.tensor.try_clone()?))
}

#[operator(fbgemm)]
fn jagged_dense_bmm(
    context: &Context,
    x_values: View,
    x_offsets: TensorArg,
    y: View,
    max_L: usize,
) -> Result<(Tensor, TorchTensor)> {
    Ok((jagged::product(context, x_values, x_offsets.view()?, y, max_L)?, x_offsets.tensor.try_clone()?))
}
