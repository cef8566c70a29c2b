//! Cuts a gradient into a block of columns for each rank, and lays the blocks end to end for an all-to-all.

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
            let found = format_args!("{dim_sum_per_rank:?}");
            return Err(Error::invalid("dim_sum_per_rank", format_args!("of sum {width}"), found));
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
/// If `cumsum_dim_sum_per_rank` is not the running sum of the widths from 0. It may end with their total.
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
        return Err(Error::invalid(widths.name(), format_args!("of sum {width}"), "empty"));
    }
    let matrix = Dense::new(op, matrix)?;
    // SAFETY: both back ends write every element, or fail.
    let result = unsafe { op.uninit(matrix.view().dtype(), &[matrix.view().len()])? };
    on_device!(run(op, matrix.view(), &widths, &starts, &result))?;
    Ok(result)
}

mod cpu {
    use super::{Ints, Operator, Result, Tensor, View};
    use fbgemm_core::internal::backend::Shared;
    use fbgemm_segments::check::{self, Violation};

    pub(super) fn run(
        op: &Operator<'_>,
        matrix: View<'_>,
        widths: &Ints<'_>,
        starts: &Ints<'_>,
        to: &Tensor,
    ) -> Result<()> {
        let rows = matrix.shape()[0];
        let width = matrix.shape()[1];
        let size = matrix.dtype().size();
        let equals = |list: &Ints<'_>, at: usize, due: usize| match list.host()?.get(at) {
            found if found == due as i64 => Ok(()),
            found => Err(Violation::Exactly.error(list.name(), at, found, due as i64)),
        };
        let mut blocks = Vec::new();
        let mut start = 0;
        for rank in 0..starts.len() {
            equals(starts, rank, start)?;
            if rank + 1 == widths.len() {
                equals(widths, rank, width - start)?;
            }
            let found = if rank < widths.len() { widths.host()?.get(rank) } else { 0 };
            let len = check::within(widths.name(), rank, found, 0, width - start)?;
            blocks.push((start * size, len * size));
            start += len;
        }
        let from = matrix.as_bytes()?;
        let to = Shared(to.data::<u8>());
        let pitch = width * size;
        op.parallel_ranges(if pitch == 0 { 0 } else { rows }, (1usize << 18).div_ceil(pitch.max(1)), &|share| {
            for (row, &(start, len)) in share.flat_map(|row| blocks.iter().map(move |block| (row, block))) {
                let part = &from[row * pitch + start..][..len];
                // SAFETY: the blocks tile a row, so these ranges tile the result.
                unsafe { to.at(start * rows + row * len).copy_from_nonoverlapping(part.as_ptr(), len) };
            }
        });
        Ok(())
    }
}

#[cfg(feature = "gpu")]
mod gpu {
    use super::{Ints, Operator, Result, Tensor, View};
    use fbgemm_gpu::{Grid, Stream};
    use fbgemm_segments::{DeviceInts, check};

    #[repr(C)]
    struct Params {
        checks: fbgemm_segments::check::gpu::Checks,
        widths: DeviceInts,
        starts: DeviceInts,
        from: *const u8,
        to: *mut u8,
        rows: usize,
        width: usize,
        size: u32,
    }

    pub(super) fn run(
        op: &Operator<'_>,
        matrix: View<'_>,
        widths: &Ints<'_>,
        starts: &Ints<'_>,
        to: &Tensor,
    ) -> Result<()> {
        Stream::run(op, |stream| {
            let params = Params {
                checks: check::gpu::checks(op, stream),
                widths: widths.device(),
                starts: starts.device(),
                from: matrix.as_ptr(),
                to: to.data(),
                rows: matrix.shape()[0],
                width: matrix.shape()[1],
                size: matrix.dtype().size() as u32,
            };
            let grid = Grid::covering(matrix.len() * matrix.dtype().size(), 256 * 16, 256);
            // SAFETY: the result has the matrix's elements, there is a block if there is an element, and the kernel
            // clamps each run into the matrix.
            unsafe { stream.launch_untyped(crate::kernels::RECAT.general(), "recat_columns", grid, &params) }
        })
    }
}
