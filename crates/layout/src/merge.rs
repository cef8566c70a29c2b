//! Joins or adds up the results of shards.

use crate::columns::{self, Mode, Pieces, first};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_segments::Operator;

/// Matrices of one type on the context's device, one below the other if `cat_dim` is 0, and side by side if it is 1.
///
/// # Errors
/// If their other extents differ.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_layout::concatenate;
///
/// let context = Context::cpu();
/// let left = View::from(&[1, 2]).reshape(&[2, 1])?;
/// let right = View::from(&[3, 4]).reshape(&[2, 1])?;
/// assert_eq!(context.to_vec::<i32>(&concatenate(&context, &[left, right], 1)?)?, [1, 3, 2, 4]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "merge_pooled_embeddings")]
pub fn concatenate(context: &Context, pooled_embeddings: &[View<'_>], cat_dim: usize) -> Result<Tensor> {
    Operator::run(context, "merge_pooled_embeddings", |op| match cat_dim {
        0 => concatenate_rows(op, "pooled_embeddings", pooled_embeddings),
        1 => concatenate_columns(op, "pooled_embeddings", pooled_embeddings),
        _ => Err(Error::invalid("cat_dim", "0 or 1", cat_dim)),
    })
}

fn concatenate_rows(op: &Operator<'_>, name: &str, matrices: &[View<'_>]) -> Result<Tensor> {
    let first = first(name, matrices)?;
    let [_, width] = validate::axes(name, &first)?;
    let mut rows = 0usize;
    for matrix in matrices {
        let [height, _] = validate::axes(name, matrix)?;
        validate::device(name, matrix, op)?;
        validate::dtype(name, matrix, &[first.dtype()])?;
        validate::shape(name, matrix, &[height, width])?;
        rows = rows.saturating_add(height);
    }
    // SAFETY: the copies cover every row, or the tensor is dropped unread.
    let mut merged = unsafe { op.uninit(first.dtype(), &[rows, width])? };
    let mut start = 0;
    for matrix in matrices {
        op.copy_into(*matrix, merged.view_mut().slice(start, matrix.shape()[0])?)?;
        start += matrix.shape()[0];
    }
    Ok(merged)
}

fn concatenate_columns(op: &Operator<'_>, name: &str, matrices: &[View<'_>]) -> Result<Tensor> {
    columns::common_rows(op, name, matrices)?;
    let width = matrices.iter().map(|matrix| matrix.shape()[1]).sum();
    let pieces = Pieces::Whole { inputs: matrices.len(), is_side_by_side: true };
    Ok(columns::fill(op, name, matrices, &pieces, Mode::Copy, &[width])?.remove(0))
}

/// The sum of matrices of one shape and type on the context's device, in their order and rounded at each step.
///
/// # Errors
/// If they differ in shape or type, or the type has no arithmetic.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_layout::sum;
///
/// let context = Context::cpu();
/// let shard = View::from(&[1.0f32, 2.0]).reshape(&[1, 2])?;
/// assert_eq!(context.to_vec::<f32>(&sum(&context, &[shard, shard, shard])?)?, [3.0, 6.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "sum_reduce_to_one")]
pub fn sum(context: &Context, input_tensors: &[View<'_>]) -> Result<Tensor> {
    const NAME: &str = "input_tensors";
    Operator::run(context, "sum_reduce_to_one", |op| {
        let first = first(NAME, input_tensors)?;
        let [_, width] = validate::axes(NAME, &first)?;
        for tensor in input_tensors {
            validate::shape(NAME, tensor, first.shape())?;
        }
        let pieces = Pieces::Whole { inputs: input_tensors.len(), is_side_by_side: false };
        Ok(columns::fill(op, NAME, input_tensors, &pieces, Mode::Sum, &[width])?.remove(0))
    })
}
