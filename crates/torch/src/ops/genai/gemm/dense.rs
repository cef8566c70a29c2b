//! GEMMs of FP8, INT8 and BF16 tensors.

use super::{rowwise, unscaled, with_bias};
use crate::arguments::{OperatorName, TensorArgMut};
use fbgemm::genai::quantize::{Groups, Matrix, Product};
use fbgemm::{Context, Result, Tensor, View};
use fbgemm_torch_macros::operator;

/// The extent of a scale's block in the groupwise GEMMs: along K, and for `WQ` also along N.
const GROUP: usize = 128;

#[operator(fbgemm)]
fn f8f8bf16(
    context: &Context,
    name: OperatorName,
    XQ: View,
    WQ: View,
    scale: View,
    #[default(true)] use_fast_accum: bool,
) -> Result<Tensor> {
    unscaled(XQ, WQ).scale(scale).fast_sums(use_fast_accum).named(name).run(context)
}

#[operator(fbgemm)]
fn f8f8bf16_lite(context: &Context, name: OperatorName, XQ: View, WQ: View, scale: View) -> Result<Tensor> {
    unscaled(XQ, WQ).scale(scale).named(name).run(context)
}

#[operator(fbgemm)]
fn f8f8bf16_tensorwise(
    context: &Context,
    name: OperatorName,
    XQ: View,
    WQ: View,
    scale: f64,
    #[default(true)] use_fast_accum: bool,
) -> Result<Tensor> {
    unscaled(XQ, WQ).factor(scale as f32).fast_sums(use_fast_accum).named(name).run(context)
}

#[operator(fbgemm)]
fn f8f8bf16_rowwise(
    context: &Context,
    XQ: View,
    WQ: View,
    x_scale: View,
    w_scale: View,
    #[default(None)] bias: Option<View>,
    #[default(true)] use_fast_accum: bool,
) -> Result<Tensor> {
    with_bias(rowwise(XQ, WQ, x_scale, w_scale), bias).fast_sums(use_fast_accum).run(context)
}

#[operator(fbgemm, fake = ())]
fn f8f8bf16_rowwise_out(
    context: &Context,
    XQ: View,
    WQ: View,
    x_scale: View,
    w_scale: View,
    output: TensorArgMut,
    #[default(None)] bias: Option<View>,
    #[default(true)] use_fast_accum: bool,
) -> Result<()> {
    let gemm = with_bias(rowwise(XQ, WQ, x_scale, w_scale), bias).fast_sums(use_fast_accum);
    output.change(context, |output| gemm.run_into(context, output))
}

#[operator(fbgemm)]
fn f8f8bf16_rowwise_grouped_stacked(
    context: &Context,
    name: OperatorName,
    XQ: View,
    WQ: View,
    x_scale: View,
    w_scale: View,
    M_sizes: View,
) -> Result<Tensor> {
    rowwise(XQ, WQ, x_scale, w_scale).groups(Groups::Rows(M_sizes)).named(name).run(context)
}

#[operator(fbgemm)]
fn f8f8bf16_rowwise_grouped_dynamic(
    context: &Context,
    name: OperatorName,
    XQ: View,
    WQ: View,
    x_scale: View,
    w_scale: View,
    zero_start_index_M: View,
    #[default(true)] _zeroing_output_tensor: bool,
) -> Result<Tensor> {
    rowwise(XQ, WQ, x_scale, w_scale).groups(Groups::Padded(zero_start_index_M)).named(name).run(context)
}

#[operator(fbgemm)]
fn f8f8bf16_blockwise(
    context: &Context,
    name: OperatorName,
    XQ: View,
    WQ: View,
    x_scale: View,
    w_scale: View,
    #[default(128)] block_m: usize,
    #[default(128)] block_n: usize,
    #[default(128)] block_k: usize,
) -> Result<Tensor> {
    let x = Matrix::new(XQ).with_block_scales(x_scale, [block_m, block_k]);
    let w = Matrix::new(WQ).with_block_scales(w_scale, [block_n, block_k]);
    Product::new(x, w).named(name).run(context)
}

#[operator(fbgemm)]
fn f8f8bf16_groupwise(
    context: &Context,
    name: OperatorName,
    XQ: View,
    WQ: View,
    x_scale: View,
    w_scale: View,
) -> Result<Tensor> {
    let x = Matrix::new(XQ).with_block_scales(x_scale.transpose()?, [1, GROUP]);
    let w = Matrix::new(WQ).with_block_scales(w_scale.transpose()?, [GROUP, GROUP]);
    Product::new(x, w).named(name).run(context)
}

#[operator(fbgemm)]
fn f8f8bf16_groupwise_grouped(
    context: &Context,
    name: OperatorName,
    XQ: View,
    WQ: View,
    x_scale: View,
    w_scale: View,
    M_sizes: View,
) -> Result<Tensor> {
    let x = Matrix::new(XQ).block_scales_by_group(x_scale, GROUP);
    let w = Matrix::new(WQ).with_block_scales(w_scale.transpose()?, [GROUP, GROUP]);
    Product::new(x, w).groups(Groups::Rows(M_sizes)).named(name).run(context)
}

#[operator(fbgemm)]
fn i8i8bf16(
    context: &Context,
    name: OperatorName,
    XQ: View,
    WQ: View,
    scale: f64,
    #[default(1)] _split_k: i64,
) -> Result<Tensor> {
    unscaled(XQ, WQ).factor(scale as f32).named(name).run(context)
}

#[operator(fbgemm)]
fn i8i8bf16_dynamic(
    context: &Context,
    name: OperatorName,
    XQ: View,
    WQ: View,
    scale: View,
    #[default(1)] _split_k: i64,
) -> Result<Tensor> {
    unscaled(XQ, WQ).scale(scale).named(name).run(context)
}

#[operator(fbgemm)]
fn bf16bf16bf16_grouped_dynamic(
    context: &Context,
    name: OperatorName,
    X: View,
    W: View,
    zero_start_index_M: View,
) -> Result<Tensor> {
    unscaled(X, W).groups(Groups::Padded(zero_start_index_M)).named(name).run(context)
}

#[operator(fbgemm)]
fn bf16_fast_gemv(context: &Context, name: OperatorName, X: View, W: View) -> Result<Tensor> {
    unscaled(X, W).named(name).run(context)
}

#[operator(fbgemm)]
fn bf16fp8bf16_fast_gemv(context: &Context, name: OperatorName, X: View, W: View, w_scale: View) -> Result<Tensor> {
    Product::new(Matrix::new(X), Matrix::new(W).with_scale(w_scale)).named(name).run(context)
}

#[operator(fbgemm)]
fn fp8fp8bf16_fast_gemv(
    context: &Context,
    name: OperatorName,
    X: View,
    W: View,
    x_scale: View,
    w_scale: View,
    #[default(false)] _is_batched: bool,
) -> Result<Tensor> {
    rowwise(X, W, x_scale, w_scale).fast_sums(false).named(name).run(context)
}
