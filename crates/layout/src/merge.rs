//! Joins or adds up the results of shards.

use crate::columns::{self, Pieces, Way};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_segments::Operator;

fn first<'a>(name: &str, tensors: &[View<'a>]) -> Result<View<'a>> {
    tensors.first().copied().ok_or_else(|| Error::invalid(name, "at least one tensor", "empty"))
}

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
    const NAME: &str = "pooled_embeddings";
    Operator::run(context, "merge_pooled_embeddings", |op| match cat_dim {
        0 => {
            let first = first(NAME, pooled_embeddings)?;
            let [_, width] = validate::axes(NAME, &first)?;
            let mut rows = 0usize;
            for matrix in pooled_embeddings {
                let [height, _] = validate::axes(NAME, matrix)?;
                validate::device(NAME, matrix, op)?;
                validate::dtype(NAME, matrix, &[first.dtype()])?;
                validate::shape(NAME, matrix, &[height, width])?;
                rows = rows.saturating_add(height);
            }
            // SAFETY: the copies cover every row, or the tensor is dropped unread.
            let (mut merged, mut start) = (unsafe { op.uninit(first.dtype(), &[rows, width])? }, 0);
            for matrix in pooled_embeddings {
                op.copy_into(*matrix, merged.view_mut().slice(start, matrix.shape()[0])?)?;
                start += matrix.shape()[0];
            }
            Ok(merged)
        }
        1 => {
            columns::common_rows(op, NAME, pooled_embeddings)?;
            let mut table = Vec::new();
            let mut width = 0;
            for (input, matrix) in pooled_embeddings.iter().enumerate() {
                table.push([input, 0, 0, width, matrix.shape()[1], 0].map(|number| number as i32));
                width += matrix.shape()[1];
            }
            Ok(columns::fill(op, NAME, pooled_embeddings, &Pieces::listed(op, &table)?, Way::Copy, &[width])?.remove(0))
        }
        _ => Err(Error::invalid("cat_dim", "0 or 1", cat_dim)),
    })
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
        input_tensors.iter().try_for_each(|tensor| validate::shape(NAME, tensor, first.shape()))?;
        columns::common_rows(op, NAME, input_tensors)?;
        let table: Vec<_> = (0..input_tensors.len()).map(|input| [input as i32, 0, 0, 0, width as i32, 0]).collect();
        Ok(columns::fill(op, NAME, input_tensors, &Pieces::listed(op, &table)?, Way::Sum, &[width])?.remove(0))
    })
}
