//! A task multiplies a band of samples of one group, into accumulators that start from the bias.

use super::{Operands, Sizes};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{DType, Result, Tensor, View};
use fbgemm_segments::Operator;
use fbgemm_simd::gemm::{Gemm, Matrix};
use fbgemm_simd::widen;

const BAND: usize = 256;

pub(super) fn run(op: &Operator<'_>, operands: Operands<'_>, sizes: Sizes, result: &Tensor) -> Result<()> {
    let Sizes { samples, groups, terms, columns, dtype } = sizes;
    let Operands { input, weights, bias } = operands;
    let result = Shared(result.data::<u8>());
    op.parallel_for(groups * samples.div_ceil(BAND), &|task| {
        let group = task % groups;
        let first = task / groups * BAND;
        let rows = BAND.min(samples - first);
        let at = |view: View<'_>, element: usize| view.as_ptr().wrapping_add(element * dtype.size());
        let a = Matrix::row_major(at(input, (first * groups + group) * terms), dtype, rows, terms, groups * terms);
        let b = Matrix::row_major(at(weights, group * terms * columns), dtype, terms, columns, columns);
        let mut group_bias = vec![0.0; columns];
        // SAFETY: the tensors are contiguous and have these sizes, and the band's part of the result is this task's.
        unsafe {
            widen(op, dtype, at(bias, group * columns), &mut group_bias);
            let mut accumulators = group_bias.repeat(rows);
            let c = Matrix::row_major(accumulators.as_mut_ptr().cast(), DType::F32, rows, columns, columns);
            Gemm::default().multiply(op, a, b, c, true);
            let corner = result.at((first * groups + group) * columns * dtype.size());
            c.store(op, Matrix::row_major(corner, dtype, rows, columns, groups * columns));
        }
    });
    Ok(())
}
