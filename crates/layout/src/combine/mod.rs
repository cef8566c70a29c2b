//! Joins the batches of several features into one, for a lookup in all their tables.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod parts;

use fbgemm_core::internal::on_device;
use fbgemm_core::{Context, DType, Result, Tensor, View};
use fbgemm_segments::Operator;
use parts::{Batches, Part, PlannedOutput};

/// One batch, made of several.
#[derive(Debug)]
#[non_exhaustive]
pub struct Combined {
    /// All indices, as `i32`.
    pub indices: Tensor,
    /// The offsets of all bags with a closing one, or else their lengths, as `i32`.
    pub bags: Tensor,
    /// An `f32` for each index, which is one where its batch had no weights. Empty if no batch had any.
    pub weights: Tensor,
}

/// Joins batches that have offsets. Each list has a vector for each batch, and empty weights stand for none.
///
/// `include_last_offsets` says which batches' offsets have a closing one. With a `batch_size`, every batch is padded to
/// that many bags with empty ones. Without one, and on the CPU, the indices after a closing offset are padding, which
/// moves to the end of the result, after its closing offset, and has weights of one.
///
/// # Errors
/// If an index or the number of indices does not fit an `i32`, offsets do not rise from 0 to at most the number of
/// their indices (exactly that, if closed and no padding is allowed), or a batch has more bags than `batch_size`.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_layout::combine_by_offsets;
///
/// let context = Context::cpu();
/// let indices = [View::from(&[7, 8]), View::from(&[9])];
/// let offsets = [View::from(&[0, 1]), View::from(&[0, 0])];
/// let no_weights = [View::from(&[0f32; 0]); 2];
/// let batch = combine_by_offsets(&context, &indices, &offsets, &no_weights, &[false, false], None)?;
/// assert_eq!(context.to_vec::<i32>(&batch.indices)?, [7, 8, 9]);
/// assert_eq!(context.to_vec::<i32>(&batch.bags)?, [0, 1, 2, 2, 3]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "tbe_input_combine")]
pub fn combine_by_offsets(
    context: &Context,
    indices_list: &[View<'_>],
    offsets_list: &[View<'_>],
    per_sample_weights: &[View<'_>],
    include_last_offsets: &[bool],
    batch_size: Option<usize>,
) -> Result<Combined> {
    Operator::run(context, "tbe_input_combine", |op| {
        let batches = Batches {
            indices: indices_list,
            bags: offsets_list,
            weights: per_sample_weights,
            include_last_offsets: Some(include_last_offsets),
            batch_size,
        };
        combine(op, &batches)
    })
}

/// As [`combine_by_offsets`], for batches that have lengths.
///
/// # Errors
/// Also if a batch's lengths are negative or do not add up to the number of its indices.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_layout::combine_by_lengths;
///
/// let context = Context::cpu();
/// let indices = [View::from(&[7, 8]), View::from(&[9])];
/// let lengths = [View::from(&[1, 1]), View::from(&[0, 1])];
/// let weights = [View::from(&[0f32; 0]), View::from(&[0.5f32])];
/// let batch = combine_by_lengths(&context, &indices, &lengths, &weights, None)?;
/// assert_eq!(context.to_vec::<i32>(&batch.bags)?, [1, 1, 0, 1]);
/// assert_eq!(context.to_vec::<f32>(&batch.weights)?, [1.0, 1.0, 0.5]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "tbe_input_combine_with_length")]
pub fn combine_by_lengths(
    context: &Context,
    indices_list: &[View<'_>],
    lengths_list: &[View<'_>],
    per_sample_weights: &[View<'_>],
    batch_size: Option<usize>,
) -> Result<Combined> {
    Operator::run(context, "tbe_input_combine_with_length", |op| {
        let batches = Batches {
            indices: indices_list,
            bags: lengths_list,
            weights: per_sample_weights,
            include_last_offsets: None,
            batch_size,
        };
        combine(op, &batches)
    })
}

fn combine(op: &Operator<'_>, batches: &Batches<'_>) -> Result<Combined> {
    let plan = batches.plan(op)?;
    let mut parts = Vec::with_capacity(3 * batches.indices.len());
    let mut words = 0;
    let mut allocate = |dtype: DType, output: &PlannedOutput| -> Result<Tensor> {
        // SAFETY: the parts cover the result, and both back ends write all their words, or fail.
        let result = unsafe { op.uninit(dtype, &[output.len])? };
        let address = result.data::<u8>().expose_provenance();
        let located = |part: &Part| Part { to: address + 4 * part.first, first: words + part.first, ..*part };
        parts.extend(output.parts.iter().map(located));
        words += output.len;
        Ok(result)
    };
    let indices = allocate(DType::I32, &plan.indices)?;
    let bags = allocate(DType::I32, &plan.bags)?;
    let weights = allocate(DType::F32, &plan.weights)?;
    on_device!(run(op, &parts, words))?;
    Ok(Combined { indices, bags, weights })
}
