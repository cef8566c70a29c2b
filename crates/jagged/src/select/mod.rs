//! Chooses whole segments by index, or parts of each.

mod keyed;
mod parts;

pub use keyed::{KeyedSelection, select_keyed, select_keyed_backward};
pub use parts::{select_masked, slice, slice_backward};

use crate::lists::*;
use crate::offsets::row_count;
use fbgemm_core::internal::on_device;
use fbgemm_core::{Context, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, Segments, Selection, Size, Starts, check};

/// A jagged tensor that was chosen from another.
#[derive(Debug)]
#[non_exhaustive]
pub struct Selected {
    /// The segments' rows, back to back.
    pub values: Tensor,
    /// The segments' lengths, in the type of those that they were chosen from.
    pub lengths: Tensor,
    /// The rows' weights, if there were any.
    pub weights: Option<Tensor>,
}

/// The rows of a gradient, which must be those of its segments.
fn gradient_rows(op: &Operator<'_>, gradient: &View<'_>) -> Result<Size> {
    Ok(Size { name: "gradient.shape[0]", value: row_count(op, "gradient", gradient)? })
}

/// The segments that `indices` name, in that order, of a jagged tensor of any type.
///
/// `total_length` is the number of the result's rows. Without it, this waits for a GPU.
///
/// # Errors
/// If the [lengths](crate#offsets) are bad, an index names no segment, or `total_length` is wrong.
///
/// ```
/// use fbgemm_core::{Context, View};
///
/// let context = Context::cpu();
/// let values = View::from(&[1, 2, 3, 4]);
/// let lengths = View::from(&[3, 0, 1]);
/// let chosen = fbgemm_jagged::select(&context, values, lengths, View::from(&[2, 0, 2]), None)?;
/// assert_eq!(context.to_vec::<i32>(&chosen.values)?, [4, 1, 2, 3, 4]);
/// assert_eq!(context.to_vec::<i32>(&chosen.lengths)?, [1, 3, 1]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "jagged_index_select")]
pub fn select<'a>(
    context: &Context,
    values: impl Into<View<'a>>,
    lengths: impl Into<View<'a>>,
    indices: impl Into<View<'a>>,
    total_length: Option<usize>,
) -> Result<Selected> {
    let values = values.into();
    let lengths = lengths.into();
    let indices = indices.into();
    Operator::run(context, "jagged_index_select", |op| {
        let lengths = Ints::vector(op, "lengths", lengths)?;
        let indices = Ints::vector(op, "indices", indices)?;
        let selection = Selection::new(op, &lengths, &indices, row_count(op, "values", &values)?)?;
        let rows = selection.rows(op, "num_dense_output_rows", total_length)?;
        let values = selection.segments(rows).copy(op, "values", values)?;
        Ok(Selected { values, lengths: selection.lengths, weights: None })
    })
}

/// The gradient of [`select()`] for values of `rows` rows. Repeats are added in the same order on every run.
///
/// # Errors
/// As for that function, and if `gradient` is not of a floating-point type.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_jagged::select_backward;
///
/// let context = Context::cpu();
/// // The last segment was chosen twice.
/// let gradient = select_backward(&context, &[1.0f32, 2.0], &[2, 1], &[1, 1], 3)?;
/// assert_eq!(context.to_vec::<f32>(&gradient)?, [0.0, 0.0, 3.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "jagged_index_select_backward")]
pub fn select_backward<'a>(
    context: &Context,
    gradient: impl Into<View<'a>>,
    lengths: impl Into<View<'a>>,
    indices: impl Into<View<'a>>,
    rows: usize,
) -> Result<Tensor> {
    let gradient = gradient.into();
    let lengths = lengths.into();
    let indices = indices.into();
    Operator::run(context, "jagged_index_select_backward", |op| {
        let lengths = Ints::vector(op, "lengths", lengths)?;
        let indices = Ints::vector(op, "indices", indices)?;
        let selection = Selection::new(op, &lengths, &indices, rows)?;
        selection.segments(gradient_rows(op, &gradient)?).add(op, "values", rows, gradient)
    })
}

/// The values of [`select()`], from where each segment ends in `values` and in the result.
///
/// Neither list of offsets has a leading zero. A segment is cut if the result has less room for it.
///
/// # Errors
/// If an index names no segment, a chosen segment lies outside `values` or is shorter than its room, or `total_length`
/// is not the last of `output_offsets`.
pub fn select_by_ends<'a>(
    context: &Context,
    values: impl Into<View<'a>>,
    indices: impl Into<View<'a>>,
    input_offsets: impl Into<View<'a>>,
    output_offsets: impl Into<View<'a>>,
    total_length: Option<usize>,
) -> Result<Tensor> {
    let values = values.into();
    let indices = indices.into();
    let input_offsets = input_offsets.into();
    let output_offsets = output_offsets.into();
    Operator::run(context, "jagged_index_select_2d_forward_v2", |op| {
        let indices = Ints::vector(op, "indices", indices)?;
        let ends = Ints::vector(op, "input_offsets", input_offsets)?;
        let new_ends = Ints::vector(op, "output_offsets", output_offsets)?;
        let rows = row_count(op, "values", &values)?;
        new_ends.require_len(indices.len())?;
        let [starts, offsets] = on_device!(starts_of_ends(op, &indices, &ends, &new_ends, rows))?;
        let starts = Ints::owned(op, ends.name(), starts)?;
        let offsets = Ints::owned(op, new_ends.name(), offsets)?;
        let rows = check::total(op, &new_ends, "num_dense_output_rows", total_length)?;
        Segments::new(&offsets, rows, Starts::At(&starts)).copy(op, "values", values)
    })
}
