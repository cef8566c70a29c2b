//! The `_forward` halves, which FBGEMM's operators come down to in an exported graph. They hand no offsets back.

use fbgemm::{Context, Result, Tensor, View, jagged};
use fbgemm_torch_macros::operator;

#[operator(fbgemm)]
fn dense_to_jagged_forward(
    context: &Context,
    dense: View,
    x_offsets: Vec<View>,
    #[symbolic]
    #[default(None)]
    total_L: Option<usize>,
) -> Result<Tensor> {
    jagged::from_padded(context, dense, &x_offsets, total_L)
}

#[operator(fbgemm, fake = like(x_values))]
fn jagged_dense_dense_elementwise_add_jagged_output_forward(
    context: &Context,
    x_values: View,
    x_offsets: Vec<View>,
    y_0: View,
    y_1: View,
) -> Result<Tensor> {
    jagged::add_padded(context, x_values, &x_offsets, &[y_0, y_1])
}

#[operator(fbgemm, fake = like(x_values))]
fn jagged_dense_elementwise_mul_forward(
    context: &Context,
    x_values: View,
    x_offsets: Vec<View>,
    y: View,
) -> Result<Tensor> {
    jagged::multiply_padded(context, x_values, &x_offsets, y)
}

#[operator(fbgemm, fake = like(values))]
fn jagged_softmax_forward(context: &Context, values: View, x_offsets: View, max_L: usize) -> Result<Tensor> {
    jagged::softmax(context, values, x_offsets, max_L)
}

#[operator(fbgemm, fake = empty(x_values, [x_values.shape[0], y.shape[2]]))]
fn jagged_dense_bmm_forward(
    context: &Context,
    x_values: View,
    x_offsets: View,
    y: View,
    max_L: usize,
) -> Result<Tensor> {
    jagged::product(context, x_values, x_offsets, y, max_L)
}
