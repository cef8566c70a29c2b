//! Where rows are in their segments.

use crate::lists::*;
use fbgemm_core::internal::on_device;
use fbgemm_core::{Context, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, Segments, Size, Starts, check, offsets_of};

/// The numbers from zero to below each length, back to back, in the type of the lengths. This waits for a GPU.
///
/// # Errors
/// If a length is negative.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_jagged::positions;
///
/// let context = Context::cpu();
/// assert_eq!(context.to_vec::<i32>(&positions(&context, &[3, 0, 2])?)?, [0, 1, 2, 0, 1]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "repeat_arange")]
pub fn positions<'a>(context: &Context, lengths: impl Into<View<'a>>) -> Result<Tensor> {
    let lengths = lengths.into();
    Operator::run(context, "repeat_arange", |op| {
        let offsets = offsets_of(op, &Ints::squeezed(op, "lengths", lengths)?, usize::MAX)?;
        Segments::new(&offsets, check::total(op, &offsets, "lengths", None)?, Starts::Zero)
            .positions(op, lengths.dtype())
    })
}

/// `output_size` booleans: for each segment, true for its sources and then false for its targets, and false after all.
///
/// # Errors
/// If a number is negative, the lists differ in length, or they add up to more than `output_size`.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_jagged::source_mask;
///
/// let context = Context::cpu();
/// let mask = source_mask(&context, &[2, 1], &[1, 1], 6)?;
/// assert_eq!(mask.view().as_bytes()?, [1, 1, 0, 1, 0, 0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "get_source_mask")]
pub fn source_mask<'a>(
    context: &Context,
    num_sources: impl Into<View<'a>>,
    num_targets: impl Into<View<'a>>,
    output_size: usize,
) -> Result<Tensor> {
    let num_sources = num_sources.into();
    let num_targets = num_targets.into();
    Operator::run(context, "get_source_mask", |op| {
        let sources = Ints::squeezed(op, "num_sources", num_sources)?;
        let targets = Ints::squeezed(op, "num_targets", num_targets)?;
        targets.require_len(sources.len())?;
        let sources = offsets_of(op, &sources, usize::MAX)?;
        let targets = offsets_of(op, &targets, usize::MAX)?;
        on_device!(source_mask(op, &sources, &targets, Size { name: "output_size", value: output_size }))
    })
}
