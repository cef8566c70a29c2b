//! The `sll_*` operators that are one call, and the halves of their gradients. Python composes the others.
//!
//! Lengths beside offsets say nothing new, and are not read. Products of `f32` never use TF32.

use crate::arguments::TensorArg;
use crate::aten::promoted;
use crate::borrows::Borrows;
use fbgemm::jagged::squares::{self, Axis, Shapes};
use fbgemm::{Context, Result, Tensor, View, jagged};
use fbgemm_torch_macros::operator;

/// The result has the common type of `a` and `b`.
#[operator(fbgemm)]
fn sll_dense_jagged_cat_jagged_out(
    context: &Context,
    borrows: &Borrows,
    a: TensorArg,
    b: TensorArg,
    a_offsets: View,
    _max_seq_len: i64,
) -> Result<(Tensor, Tensor)> {
    let tensors = promoted(&[(a.name, a.tensor), (b.name, b.tensor)])?;
    let a = borrows.view(a.name, &tensors[0])?;
    let b = borrows.view(b.name, &tensors[1])?;
    let segments = a_offsets.len().saturating_sub(1);
    fbgemm_core::internal::validate::shape("a", &a, &fbgemm_segments::with_rows(b.shape(), segments))?;
    let joined = jagged::concat(context, a, None, b, Some(a_offsets))?;
    Ok((joined.values, joined.offsets))
}

#[operator(fbgemm, fake = empty(a, [dynamic()]))]
fn sll_jagged_self_substraction_jagged_out(
    context: &Context,
    a: View,
    offsets_a: View,
    offsets_b: View,
    _max_seq_len: usize,
) -> Result<Tensor> {
    squares::differences(context, a, offsets_a, offsets_b)
}

#[operator(fbgemm, fake = empty(values, [offsets.shape[0] - 1, max_length, max_length]))]
fn sll_jagged2_to_padded_dense(
    context: &Context,
    values: View,
    offsets: View,
    max_length: usize,
    padding_value: f64,
) -> Result<Tensor> {
    squares::to_padded(context, values, offsets, max_length, padding_value.into())
}

#[operator(fbgemm_rs, fake = empty(dense, [total]))]
fn squares_from_padded(context: &Context, dense: View, offsets: View, #[symbolic] total: usize) -> Result<Tensor> {
    squares::from_padded(context, dense, offsets, total)
}

/// `y` is often a mask of booleans, and takes the type of `x`.
#[operator(fbgemm, fake = like(x))]
fn sll_jagged_dense_elementwise_mul_jagged_out(
    context: &Context,
    borrows: &Borrows,
    x: TensorArg,
    y: TensorArg,
    _x_seq_lengths: View,
    x_offsets: View,
    _max_seq_len: i64,
) -> Result<Tensor> {
    let factors = y.tensor.to(y.name, y.tensor.torch_device(y.name)?, x.tensor.dtype_code()?)?;
    squares::multiply(context, x.view()?, borrows.view(y.name, &factors)?, x_offsets)
}

fn axis(transpose: bool) -> Axis {
    if transpose { Axis::Columns } else { Axis::Rows }
}

#[operator(fbgemm, fake = like(x))]
fn sll_jagged2_softmax(
    context: &Context,
    x: View,
    _offsets: View,
    offsets_total: View,
    _max_seq_len: i64,
    transpose: bool,
) -> Result<Tensor> {
    squares::softmax(context, x, offsets_total, axis(transpose))
}

#[operator(fbgemm_rs, device = output, fake = like(output))]
fn sll_jagged2_softmax_backward(
    context: &Context,
    gradient: View,
    output: View,
    offsets_total: View,
    transpose: bool,
) -> Result<Tensor> {
    squares::softmax_backward(context, gradient, output, offsets_total, axis(transpose))
}

#[operator(fbgemm, fake = empty(x, [dynamic()]))]
fn sll_jagged_jagged_bmm_jagged_out(
    context: &Context,
    x: View,
    y: View,
    _x_lengths: View,
    x_offsets: View,
    _y_lengths: View,
    y_offsets: View,
    _z_lengths: View,
    z_offsets: View,
    _max_seq_len: i64,
    _allow_tf32: bool,
) -> Result<Tensor> {
    squares::scores(context, x, y, Shapes::new(z_offsets, x_offsets, y_offsets), None)
}

#[operator(fbgemm, fake = like(y))]
fn sll_array_jagged_bmm_jagged_out(
    context: &Context,
    x: View,
    y: View,
    _x_lengths: View,
    x_offsets: View,
    _y_lengths: View,
    y_offsets: View,
    _z_lengths: View,
    z_offsets: View,
    max_seq_len: usize,
    _allow_tf32: bool,
) -> Result<Tensor> {
    let shapes = Shapes::new(x_offsets, z_offsets, y_offsets).with_max_length(max_seq_len);
    squares::product(context, x, y, shapes, y.shape().first().copied().unwrap_or(0))
}

#[operator(fbgemm_rs, fake = empty(x, [total]))]
fn squares_scores(
    context: &Context,
    x: View,
    y: View,
    elements: View,
    rows: View,
    columns: View,
    #[symbolic] total: usize,
    max_length: usize,
) -> Result<Tensor> {
    squares::scores(context, x, y, Shapes::new(elements, rows, columns).with_max_length(max_length), Some(total))
}

#[operator(fbgemm_rs, fake = empty(y, [total, y.shape[1]]))]
fn squares_product(
    context: &Context,
    x: View,
    y: View,
    elements: View,
    rows: View,
    columns: View,
    #[symbolic] total: usize,
    max_length: Option<usize>,
    transpose: bool,
) -> Result<Tensor> {
    let shapes = Shapes::new(elements, rows, columns).with_max_length(max_length.unwrap_or(usize::MAX));
    if transpose {
        squares::transposed_product(context, x, y, shapes, total)
    } else {
        squares::product(context, x, y, shapes, total)
    }
}
