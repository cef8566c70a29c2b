//! Grouped GEMMs whose operands come as lists, with one GEMM for each item.

use super::{rowwise, unscaled};
use crate::contexts;
use crate::ops::check_len;
use fbgemm::genai::quantize::Product;
use fbgemm::{Context, DType, Result, Tensor, View};
use fbgemm_core::internal::validate;
use fbgemm_torch_macros::operator;

fn unscaled_gemms<'a>(x: &[View<'a>], w: &[View<'a>]) -> Result<Vec<Product<'a>>> {
    check_len("W", w.len(), x.len())?;
    Ok((0..x.len()).map(|i| unscaled(x[i], w[i])).collect())
}

fn rowwise_gemms<'a>(
    x: &[View<'a>],
    w: &[View<'a>],
    x_scale: &[View<'a>],
    w_scale: &[View<'a>],
) -> Result<Vec<Product<'a>>> {
    check_len("WQ", w.len(), x.len())?;
    check_len("x_scale", x_scale.len(), x.len())?;
    check_len("w_scale", w_scale.len(), x.len())?;
    Ok((0..x.len()).map(|i| rowwise(x[i], w[i], x_scale[i], w_scale[i])).collect())
}

/// On the device of the first `x`, if there is any.
fn run_separately(x: &[View<'_>], gemms: &[Product<'_>]) -> Result<Vec<Tensor>> {
    let Some(first) = x.first() else { return Ok(Vec::new()) };
    let context = contexts::current(first.device())?;
    gemms.iter().map(|gemm| gemm.run(&context)).collect()
}

/// The results' rows, one after another. There is at least one GEMM, whose `x` gave the context.
fn run_concatenated(context: &Context, x: &[View<'_>], w: &[View<'_>], gemms: &[Product<'_>]) -> Result<Tensor> {
    let [n, _] = validate::axes("w", &w[0])?;
    let m_sizes: Vec<_> = x.iter().map(|x| validate::axes("x", x).map(|[m, _]| m)).collect::<Result<_>>()?;
    let total_m = m_sizes.iter().copied().fold(0, usize::saturating_add);
    let dtype = if x[0].dtype() == DType::F16 { DType::F16 } else { DType::BF16 };
    // SAFETY: each GEMM writes its rows, or the tensor is dropped unread.
    let mut result = unsafe { context.uninit(dtype, &[total_m, n])? };
    let mut start = 0;
    for (gemm, m) in gemms.iter().zip(m_sizes) {
        gemm.run_into(context, result.view_mut().slice(start, m)?)?;
        start += m;
    }
    Ok(result)
}

#[operator(fbgemm)]
fn f8f8bf16_rowwise_grouped(
    XQ: Vec<View>,
    WQ: Vec<View>,
    x_scale: Vec<View>,
    w_scale: Vec<View>,
) -> Result<Vec<Tensor>> {
    run_separately(&XQ, &rowwise_gemms(&XQ, &WQ, &x_scale, &w_scale)?)
}

#[operator(fbgemm)]
fn f8f8bf16_rowwise_grouped_cat(
    context: &Context,
    XQ: Vec<View>,
    WQ: Vec<View>,
    x_scale: Vec<View>,
    w_scale: Vec<View>,
) -> Result<Tensor> {
    run_concatenated(context, &XQ, &WQ, &rowwise_gemms(&XQ, &WQ, &x_scale, &w_scale)?)
}

#[operator(fbgemm)]
fn bf16bf16bf16_grouped(X: Vec<View>, W: Vec<View>) -> Result<Vec<Tensor>> {
    run_separately(&X, &unscaled_gemms(&X, &W)?)
}

#[operator(fbgemm)]
fn bf16bf16bf16_grouped_cat(context: &Context, X: Vec<View>, W: Vec<View>) -> Result<Tensor> {
    run_concatenated(context, &X, &W, &unscaled_gemms(&X, &W)?)
}
