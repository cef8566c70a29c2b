//! GEMMs with 4-bit integer weights.

use crate::arguments::OperatorName;
use fbgemm::genai::quantize::{Groups, Matrix, Product};
use fbgemm::{Context, Result, Tensor, View};
use fbgemm_torch_macros::operator;

#[operator(fbgemm)]
fn bf16i4bf16_rowwise(
    context: &Context,
    name: OperatorName,
    X: View,
    W: View,
    w_scale_group: View,
    w_zero_group: View,
) -> Result<Tensor> {
    Product::new(Matrix::new(X), Matrix::int4(W, w_scale_group, Some(w_zero_group))).named(name).run(context)
}

#[operator(fbgemm)]
fn bf16i4bf16_rowwise_batched(
    context: &Context,
    name: OperatorName,
    X: View,
    WQ: View,
    w_scale: View,
    w_zp: View,
) -> Result<Tensor> {
    bf16i4bf16_rowwise(context, name, X, WQ, w_scale, w_zp)
}

#[operator(fbgemm)]
fn bf16i4bf16_shuffled(
    context: &Context,
    name: OperatorName,
    X: View,
    W: View,
    w_scale_group: View,
    w_zero_group: View,
) -> Result<Tensor> {
    Product::new(Matrix::new(X), Matrix::shuffled_int4(W, w_scale_group, Some(w_zero_group))).named(name).run(context)
}

#[operator(fbgemm)]
fn bf16i4bf16_shuffled_batched(
    context: &Context,
    name: OperatorName,
    X: View,
    WQ: View,
    w_scale: View,
    w_zp: View,
) -> Result<Tensor> {
    bf16i4bf16_shuffled(context, name, X, WQ, w_scale, w_zp)
}

#[operator(fbgemm)]
fn bf16i4bf16_shuffled_grouped(
    context: &Context,
    name: OperatorName,
    X: View,
    WQ: View,
    w_scale_group: View,
    w_zero_group: View,
    M_sizes: View,
) -> Result<Tensor> {
    let w = Matrix::shuffled_int4(WQ, w_scale_group, Some(w_zero_group));
    Product::new(Matrix::new(X), w).groups(Groups::Rows(M_sizes)).named(name).run(context)
}

#[operator(fbgemm)]
fn f8i4bf16_rowwise(
    context: &Context,
    name: OperatorName,
    XQ: View,
    WQ: View,
    x_scale: View,
    w_scale: View,
    w_zp: View,
) -> Result<Tensor> {
    let x = Matrix::new(XQ).with_scale(x_scale);
    Product::new(x, Matrix::int4(WQ, w_scale, Some(w_zp))).named(name).run(context)
}

#[operator(fbgemm)]
fn f8i4bf16_shuffled(
    context: &Context,
    name: OperatorName,
    XQ: View,
    WQ: View,
    x_scale: View,
    w_scale: View,
    w_scale_group: View,
) -> Result<Tensor> {
    let x = Matrix::new(XQ).with_scale(x_scale);
    let w = Matrix::shuffled_int4(WQ, w_scale_group, None).with_scale(w_scale);
    Product::new(x, w).named(name).run(context)
}

#[operator(fbgemm)]
fn f8i4bf16_shuffled_grouped(
    context: &Context,
    name: OperatorName,
    XQ: View,
    WQ: View,
    x_scale: View,
    w_scale: View,
    w_scale_group: View,
    M_sizes: View,
) -> Result<Tensor> {
    let x = Matrix::new(XQ).with_scale(x_scale);
    let w = Matrix::shuffled_int4(WQ, w_scale_group, None).with_scale(w_scale);
    Product::new(x, w).groups(Groups::Rows(M_sizes)).named(name).run(context)
}
