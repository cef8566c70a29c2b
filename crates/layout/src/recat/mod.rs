//! Cuts a gradient into a block of columns for each rank, and lays the blocks end to end for an all-to-all.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::columns::check_widths;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator};

/// The blocks of a matrix of any type that are `dim_sum_per_rank` columns wide, each in row-major order, as one vector.
///
/// ```text
/// a b c     widths 2 1     a b d e c f
/// d e f
/// ```
///
/// # Errors
/// If the widths do not add up to the matrix's.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_layout::split_columns;
///
/// let context = Context::cpu();
/// let blocks = split_columns(&context, View::from(&[1, 2, 3, 4, 5, 6]).reshape(&[2, 3])?, &[2, 1])?;
/// assert_eq!(context.to_vec::<i32>(&blocks)?, [1, 2, 4, 5, 3, 6]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "recat_embedding_grad_output")]
pub fn split_columns<'a>(
    context: &Context,
    grad_output: impl Into<View<'a>>,
    dim_sum_per_rank: &[usize],
) -> Result<Tensor> {
    let grad_output = grad_output.into();
    Operator::run(context, "recat_embedding_grad_output", |op| {
        let [_, width] = validate::axes("grad_output", &grad_output)?;
        let ranks = dim_sum_per_rank.len();
        if dim_sum_per_rank.iter().try_fold(0usize, |sum, &each| sum.checked_add(each)) != Some(width) {
            return Err(bad_total(width, dim_sum_per_rank));
        }
        let widths = dim_sum_per_rank.iter().map(|&width| width as i64);
        let starts = widths.clone().scan(0, |sum, width| Some(std::mem::replace(sum, *sum + width)));
        let lists = crate::upload(op, &widths.chain(starts).collect::<Vec<_>>(), &[2 * ranks])?;
        recat(op, grad_output, lists.view().narrow(0, 0, ranks)?, lists.view().narrow(0, ranks, ranks)?)
    })
}

/// As [`split_columns`], with the widths and the first column of each block on the context's device.
///
/// # Errors
/// If `cumsum_dim_sum_per_rank` is not the exclusive prefix sum of the widths from 0. It may end with their total.
pub fn split_columns_at<'a>(
    context: &Context,
    grad_output: impl Into<View<'a>>,
    dim_sum_per_rank: impl Into<View<'a>>,
    cumsum_dim_sum_per_rank: impl Into<View<'a>>,
) -> Result<Tensor> {
    let grad_output = grad_output.into();
    let dim_sum_per_rank = dim_sum_per_rank.into();
    let cumsum_dim_sum_per_rank = cumsum_dim_sum_per_rank.into();
    Operator::run(context, "recat_embedding_grad_output_mixed_D_batch", |op| {
        recat(op, grad_output, dim_sum_per_rank, cumsum_dim_sum_per_rank)
    })
}

fn bad_total(width: usize, widths: &[usize]) -> Error {
    let sentence =
        format_args!("`dim_sum_per_rank` must add up to the {width} columns of `grad_output`, but is {widths:?}");
    Error::bad_argument("dim_sum_per_rank", sentence)
}

fn recat(op: &Operator<'_>, matrix: View<'_>, widths: View<'_>, starts: View<'_>) -> Result<Tensor> {
    validate::device("grad_output", &matrix, op)?;
    let [_, width] = validate::axes("grad_output", &matrix)?;
    let widths = Ints::vector(op, "dim_sum_per_rank", widths)?;
    let starts = Ints::vector(op, "cumsum_dim_sum_per_rank", starts)?;
    check_widths("grad_output", [width.max(widths.len())].into_iter())?;
    if starts.len() != widths.len() + 1 {
        starts.require_len(widths.len())?;
    }
    if widths.is_empty() && width > 0 {
        return Err(bad_total(width, &[]));
    }
    let matrix = Dense::new(op, matrix)?;
    // SAFETY: both back ends write every element, or fail.
    let result = unsafe { op.uninit(matrix.view().dtype(), &[matrix.view().len()])? };
    on_device!(run(op, matrix.view(), &widths, &starts, &result))?;
    Ok(result)
}
