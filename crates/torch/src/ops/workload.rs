//! Drawing indices from a distribution, and finding the distribution of some. Both run on the CPU only.

use super::size;
use super::sparse::{numbers, with};
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::{Context, DType, Error, Result, Tensor};
use fbgemm_core::internal::validate;
use fbgemm_tbe_common::internal::workload::{Popularity, fit};

operators! {
    fbgemm "(Tensor heavy_hitters, float zipf_q, float zipf_s, int max_index, int num_indices) -> Tensor"
    fn tbe_generate_indices_from_distribution(hitters: TorchTensor, q: f64, s: f64, rows: i64, count: i64) -> Result<Tensor> {
        with([("heavy_hitters", &hitters)], |context, [hitters]| {
            validate::vector("heavy_hitters", &hitters, &[DType::F32, DType::F64], &Context::cpu())?;
            let hitters = match hitters.dtype() {
                DType::F64 => context.to_vec(hitters)?,
                _ => context.to_vec::<f32>(hitters)?.into_iter().map(f64::from).collect(),
            };
            if rows < 1 {
                return Err(Error::invalid("max_index", "at least 1", rows));
            }
            let popularity = Popularity::new(rows as usize, &hitters, q, s)?;
            let mut indices = context.zeros(DType::I64, &[size("num_indices", count)?])?;
            popularity.fill(0, indices.view_mut().into_slice()?);
            Ok(indices)
        })
    }

    fbgemm "(Tensor indices) -> (Tensor, float, float, int, int)"
    fn tbe_estimate_indices_distribution(indices: TorchTensor) -> Result<(Tensor, f64, f64, i64, i64)> {
        with([("indices", &indices)], |context, [indices]| {
            validate::device("indices", &indices, &Context::cpu())?;
            let found = fit(numbers(context, "indices", indices)?)?;
            Ok((context.copy(&found.hitters)?, found.q, found.s, (found.rows - 1) as i64, indices.len() as i64))
        })
    }
}
