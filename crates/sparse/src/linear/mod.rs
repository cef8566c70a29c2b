//! A linear layer for each of several groups of features.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense, FLOATS};
use fbgemm_core::{Context, DType, Result, Tensor, View};
use fbgemm_segments::Operator;

/// `input[:, g] * weights[g] + bias[g]` for each group `g`, in the shape `[samples, groups, columns]`.
///
/// `input` is `[samples, groups, terms]`, `weights` is `[groups, terms, columns]` and `bias` is `[groups, columns]`,
/// all of one type: `f32`, `f16` or `bf16`. Sums are kept in `f32` and rounded once.
///
/// # Errors
/// If the shapes or types do not fit together.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_sparse::grouped_linear;
///
/// let context = Context::cpu();
/// let input = View::from(&[1.0f32, 2.0]).reshape(&[1, 2, 1])?;
/// let weights = View::from(&[10.0f32, 100.0]).reshape(&[2, 1, 1])?;
/// let output = grouped_linear(&context, input, weights, View::from(&[0.5f32, 0.0]).reshape(&[2, 1])?)?;
/// assert_eq!(context.to_vec::<f32>(&output)?, [10.5, 200.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "permute102_baddbmm_permute102")]
#[doc(alias = "baddbmm")]
pub fn grouped_linear<'a>(
    context: &Context,
    input: impl Into<View<'a>>,
    weights: impl Into<View<'a>>,
    bias: impl Into<View<'a>>,
) -> Result<Tensor> {
    Operator::run(context, "permute102_baddbmm_permute102", |op| {
        let input = input.into();
        let weights = weights.into();
        let bias = bias.into();
        let [samples, groups, terms] = validate::axes("A", &input)?;
        let [.., columns] = validate::axes::<3>("B", &weights)?;
        validate::dtype("A", &input, FLOATS)?;
        let dense = |name, view, shape: &[usize]| {
            validate::device(name, &view, op)?;
            validate::dtype(name, &view, &[input.dtype()])?;
            validate::shape(name, &view, shape)?;
            Dense::new(op, view)
        };
        let dense_input = dense("A", input, input.shape())?;
        let weights = dense("B", weights, &[groups, terms, columns])?;
        let bias = dense("bias", bias, &[groups, columns])?;
        // SAFETY: both back ends write every element.
        let result = unsafe { op.uninit(input.dtype(), &[samples, groups, columns])? };
        if !result.view().is_empty() {
            let sizes = Sizes { samples, groups, terms, columns, dtype: input.dtype() };
            let operands = Operands { input: dense_input.view(), weights: weights.view(), bias: bias.view() };
            on_device!(run(op, operands, sizes, &result))?;
        }
        Ok(result)
    })
}

/// All are contiguous.
#[derive(Clone, Copy)]
struct Operands<'a> {
    input: View<'a>,
    weights: View<'a>,
    bias: View<'a>,
}

/// A GEMM per group, with M `samples`, K `terms` and N `columns`.
#[derive(Clone, Copy)]
struct Sizes {
    samples: usize,
    groups: usize,
    terms: usize,
    columns: usize,
    dtype: DType,
}
