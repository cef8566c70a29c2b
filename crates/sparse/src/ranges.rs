//! Numbering the rows of segments.

use fbgemm_core::{Context, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, Segments, Size, Starts, check, offsets_of};

/// Numbers the rows of each segment from 0, in the type of `offsets`.
///
/// `offsets` holds where each segment starts, and the last one ends at `size`.
///
/// ```
/// use fbgemm_core::Context;
///
/// let context = Context::cpu();
/// let numbers = fbgemm_sparse::offsets_range(&context, &[0, 2, 2], 5)?;
/// assert_eq!(context.to_vec::<i32>(&numbers)?, [0, 1, 0, 1, 2]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
///
/// # Errors
/// If the offsets do not start at 0, decrease, or exceed `size`.
pub fn offsets_range<'a>(context: &Context, offsets: impl Into<View<'a>>, size: usize) -> Result<Tensor> {
    Operator::run(context, "offsets_range", |op| {
        let offsets = Ints::vector(op, "offsets", offsets.into())?;
        Segments::open(&offsets, Size { name: "range_size", value: size }, Starts::Zero).positions(op, offsets.dtype())
    })
}

/// As [`offsets_range`], for segments with these lengths. Without their `total`, this waits for a GPU.
///
/// # Errors
/// If a length is negative, or `total` is not their sum.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_sparse::lengths_range;
///
/// let context = Context::cpu();
/// assert_eq!(context.to_vec::<i32>(&lengths_range(&context, &[2, 0, 3], None)?)?, [0, 1, 0, 1, 2]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn lengths_range<'a>(context: &Context, lengths: impl Into<View<'a>>, total: Option<usize>) -> Result<Tensor> {
    Operator::run(context, "lengths_range", |op| {
        let lengths = Ints::vector(op, "lengths", lengths.into())?;
        let offsets = offsets_of(op, &lengths, usize::MAX)?;
        Segments::new(&offsets, check::total(op, &offsets, "shape", total)?, Starts::Zero)
            .positions(op, lengths.dtype())
    })
}

/// Turns a permutation of segments into one of their `size` rows, in the type of `permute`.
///
/// Segment `i` of the result, which `output_offsets` bounds, numbers the rows from `input_offsets[permute[i]]` on.
///
/// ```text
/// permute  1 0    input_offsets  0 2 5    output_offsets  0 3 5    result  2 3 4 0 1
/// ```
///
/// # Errors
/// If `permute` names no segment, `output_offsets` do not ascend from 0 to `size`, or a segment outgrows its source.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_sparse::expand_permutation;
///
/// let context = Context::cpu();
/// let rows = expand_permutation(&context, &[1, 0], &[0, 2, 5], &[0, 3, 5], 5)?;
/// assert_eq!(context.to_vec::<i32>(&rows)?, [2, 3, 4, 0, 1]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "expand_into_jagged_permute")]
pub fn expand_permutation<'a>(
    context: &Context,
    permute: impl Into<View<'a>>,
    input_offsets: impl Into<View<'a>>,
    output_offsets: impl Into<View<'a>>,
    size: usize,
) -> Result<Tensor> {
    Operator::run(context, "expand_into_jagged_permute", |op| {
        let indices = Ints::squeezed(op, "permute", permute.into())?;
        let from = Ints::squeezed(op, "input_offset", input_offsets.into())?.closed()?;
        let to = Ints::squeezed(op, "output_offset", output_offsets.into())?.closed()?;
        to.require_len(indices.len() + 1)?;
        let starts = Starts::Indexed { offsets: &from, indices: &indices };
        Segments::new(&to, Size { name: "output_size", value: size }, starts).positions(op, indices.dtype())
    })
}
