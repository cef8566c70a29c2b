//! Softmax and matrix multiplication over segments.

use fbgemm::{Context, Result, Tensor, View, jagged};
use fbgemm_torch_macros::operator;

#[operator(fbgemm_rs, device = output, fake = like(gradient))]
fn jagged_softmax_backward(
    context: &Context,
    gradient: View,
    output: View,
    x_offsets: View,
    #[symbolic] max_L: usize,
) -> Result<Tensor> {
    jagged::softmax_backward(context, gradient, output, x_offsets, max_L)
}

#[operator(
    fbgemm,
    also = [jagged_jagged_bmm_forward],
    fake = empty(x_values, [x_offsets.shape[0] - 1, x_values.shape[1], y_values.shape[1]]),
)]
fn jagged_jagged_bmm(
    context: &Context,
    x_values: View,
    y_values: View,
    x_offsets: View,
    max_L: usize,
) -> Result<Tensor> {
    jagged::transposed_product(context, x_values, y_values, x_offsets, max_L)
}

#[operator(fbgemm, also = [batched_dense_vec_jagged_2d_mul_forward], device = a_values)]
fn batched_dense_vec_jagged_2d_mul(context: &Context, v: View, a_values: View, a_offsets: View) -> Result<Tensor> {
    jagged::vector_product(context, v, a_values, a_offsets)
}

#[operator(fbgemm_rs, device = a_values, fake = (like(v), like(a_values)))]
fn batched_dense_vec_jagged_2d_mul_backward(
    context: &Context,
    gradient: View,
    v: View,
    a_values: View,
    a_offsets: View,
) -> Result<(Tensor, Tensor)> {
    jagged::vector_product_backward(context, gradient, v, a_values, a_offsets)
}
