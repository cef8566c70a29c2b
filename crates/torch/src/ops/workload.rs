//! Drawing indices from a distribution, and finding the distribution of some. Both run on the CPU only.

use super::read_integers;
use fbgemm::{Context, DType, Error, Result, Tensor, View};
use fbgemm_core::internal::validate;
use fbgemm_tbe_common::internal::workload::{Popularity, fit};
use fbgemm_torch_macros::operator;

#[operator(fbgemm, fake = empty(heavy_hitters, [num_indices], int64))]
fn tbe_generate_indices_from_distribution(
    context: &Context,
    heavy_hitters: View,
    zipf_q: f64,
    zipf_s: f64,
    max_index: i64,
    num_indices: usize,
) -> Result<Tensor> {
    validate::vector("heavy_hitters", &heavy_hitters, &[DType::F32, DType::F64], &Context::cpu())?;
    let heavy_hitters = match heavy_hitters.dtype() {
        DType::F64 => context.to_vec(heavy_hitters)?,
        _ => context.to_vec::<f32>(heavy_hitters)?.into_iter().map(f64::from).collect(),
    };
    if max_index < 1 {
        return Err(Error::invalid("max_index", "at least 1", max_index));
    }
    let popularity = Popularity::new(max_index as usize, &heavy_hitters, zipf_q, zipf_s)?;
    let mut indices = context.zeros(DType::I64, &[num_indices])?;
    popularity.fill(0, indices.view_mut().into_slice()?);
    Ok(indices)
}

/// Returns the arguments of the operator above.
#[operator(fbgemm)]
fn tbe_estimate_indices_distribution(context: &Context, indices: View) -> Result<(Tensor, f64, f64, i64, i64)> {
    validate::device("indices", &indices, &Context::cpu())?;
    let fitted = fit(read_integers(context, "indices", indices)?)?;
    Ok((context.copy(&fitted.hitters)?, fitted.q, fitted.s, (fitted.rows - 1) as i64, indices.len() as i64))
}
