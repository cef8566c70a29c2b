//! A task takes a band of samples of one group, and hands it to `gemm` as `f32`.

use super::Sizes;
use crate::numbers::Number;
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::{DType, Result, Tensor, View, bf16, f16};
use fbgemm_segments::Operator;
use std::borrow::Cow;

const BAND: usize = 256;

pub(super) fn run(op: &Operator<'_>, tensors: [View<'_>; 3], sizes: Sizes, result: &Tensor) -> Result<()> {
    match sizes.dtype {
        DType::F16 => run_as::<f16>(op, tensors, sizes, result),
        DType::BF16 => run_as::<bf16>(op, tensors, sizes, result),
        _ => run_as::<f32>(op, tensors, sizes, result),
    }
}

fn run_as<T: Number<Sum = f32>>(
    op: &Operator<'_>,
    tensors: [View<'_>; 3],
    sizes: Sizes,
    result: &Tensor,
) -> Result<()> {
    let Sizes { samples, groups, terms, columns, .. } = sizes;
    let [input, weights, bias] = tensors.map(|view| match view.dtype() {
        DType::F32 => view.as_slice().map(Cow::Borrowed),
        _ => view.as_slice::<T>().map(|values| values.iter().map(|value| value.term()).collect()),
    });
    let input = input?;
    let weights = weights?;
    let bias = bias?;
    let to = Shared(result.data::<T>());
    op.parallel_for(groups * samples.div_ceil(BAND), &|task| {
        let group = task % groups;
        let first = task / groups * BAND;
        let height = BAND.min(samples - first);
        let mut sums = bias[group * columns..][..columns].repeat(height);
        let left = &input[(first * groups + group) * terms..];
        let right = &weights[group * terms * columns..];
        // SAFETY: the factors have these extents at these strides, and the band's part of the result is this task's.
        unsafe {
            // It is fastest on results that lie by columns, so it gets the transpose of everything.
            #[rustfmt::skip]
            gemm_f32::gemm::f32::get_gemm_fn()(
                columns, height, terms,
                sums.as_mut_ptr(), columns as isize, 1, true,
                right.as_ptr(), columns as isize, 1,
                left.as_ptr(), (groups * terms) as isize, 1,
                1.0, 1.0, false, false, false, gemm_common::Parallelism::None,
            );
            for (sample, sums) in (first..).zip(sums.chunks(columns)) {
                let row = to.at((sample * groups + group) * columns);
                sums.iter().enumerate().for_each(|(column, &sum)| row.add(column).write(T::rounded(sum)));
            }
        }
    });
    Ok(())
}
