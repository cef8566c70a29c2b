//! The GEMMs. All compute `x @ w.T`, for `x` of `[M, K]` and `w` of `[N, K]`.

mod dense;
mod general;
mod int4;
mod lists;
mod optional_output;

use fbgemm::View;
use fbgemm::genai::quantize::{Matrix, Product};

fn unscaled<'a>(x: View<'a>, w: View<'a>) -> Product<'a> {
    Product::new(Matrix::new(x), Matrix::new(w))
}

/// With a scale for each row of both operands, and fast accumulation.
fn rowwise<'a>(x: View<'a>, w: View<'a>, x_scale: View<'a>, w_scale: View<'a>) -> Product<'a> {
    Product::new(Matrix::new(x).with_scale(x_scale), Matrix::new(w).with_scale(w_scale)).fast_sums(true)
}

fn with_bias<'a>(gemm: Product<'a>, bias: Option<View<'a>>) -> Product<'a> {
    bias.map_or(gemm, |bias| gemm.bias(bias))
}
