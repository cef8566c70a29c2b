//! Chooses the same samples of every key.

use super::{Selected, gradient_rows};
use crate::lists::*;
use crate::offsets::row_count;
use fbgemm_core::internal::on_device;
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, Segments, Selection, Starts};

/// Some samples of a jagged tensor that has `batch_size` segments for each key, one key after another.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct KeyedSelection<'a> {
    /// The length of each segment.
    pub lengths: View<'a>,
    /// The first row of each segment, and the end of the last.
    pub offsets: View<'a>,
    /// The chosen samples, each below `batch_size`.
    pub indices: View<'a>,
    /// The samples of each key.
    pub batch_size: usize,
}

impl<'a> KeyedSelection<'a> {
    /// The lists are checked when they are used.
    pub fn new(
        lengths: impl Into<View<'a>>,
        offsets: impl Into<View<'a>>,
        indices: impl Into<View<'a>>,
        batch_size: usize,
    ) -> Self {
        Self { lengths: lengths.into(), offsets: offsets.into(), indices: indices.into(), batch_size }
    }

    /// The lists for all keys, after checking their shapes.
    fn lists(&self, op: &Operator<'_>) -> Result<Lists<'a>> {
        let lengths = Ints::vector(op, "lengths", self.lengths)?;
        let offsets = Ints::vector(op, "offsets", self.offsets)?;
        offsets.require_len(lengths.len() + 1)?;
        let mut segments = Ints::vector(op, "indices", self.indices)?;
        if !lengths.len().is_multiple_of(self.batch_size) {
            let expected = format_args!("a divisor of the {} lengths", lengths.len());
            return Err(Error::invalid("batch_size", expected, self.batch_size));
        }
        if lengths.len() != self.batch_size {
            let all =
                on_device!(indices_for_all_keys(op, &segments, lengths.len() / self.batch_size, self.batch_size))?;
            segments = Ints::owned(op, "indices", all)?;
        }
        Ok(Lists { lengths, offsets, segments })
    }
}

struct Lists<'a> {
    lengths: Ints<'a>,
    offsets: Ints<'a>,
    /// The chosen segments, numbered through all keys.
    segments: Ints<'a>,
}

impl Lists<'_> {
    fn starts(&self) -> Starts<'_> {
        Starts::Indexed { offsets: &self.offsets, indices: &self.segments }
    }
}

/// The chosen samples of each key, one key after another. `values` and `weights` may have any types.
///
/// `selected_lengths_sum` is the number of the result's rows. Without it, this waits for a GPU.
///
/// # Errors
/// If the [lengths](crate#offsets) are bad, a chosen segment does not fit between its offsets or inside `values`, an
/// index names no sample, `weights` have other rows than `values`, or `selected_lengths_sum` is wrong.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_jagged::{KeyedSelection, select_keyed};
///
/// let context = Context::cpu();
/// // The second sample of two keys.
/// let selection = KeyedSelection::new(&[1, 2, 0, 1], &[0, 1, 3, 3, 4], &[1], 2);
/// let chosen = select_keyed(&context, &[5, 6, 7, 8], None, &selection, None)?;
/// assert_eq!(context.to_vec::<i32>(&chosen.values)?, [6, 7, 8]);
/// assert_eq!(context.to_vec::<i32>(&chosen.lengths)?, [2, 1]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "keyed_jagged_index_select_dim1")]
pub fn select_keyed<'a>(
    context: &Context,
    values: impl Into<View<'a>>,
    weights: Option<View<'_>>,
    selection: &KeyedSelection<'_>,
    selected_lengths_sum: Option<usize>,
) -> Result<Selected> {
    let values = values.into();
    Operator::run(context, "keyed_jagged_index_select_dim1", |op| {
        let rows = row_count(op, "values", &values)?;
        if let Some(weights) = weights
            && row_count(op, "weights", &weights)? != rows
        {
            let sentence =
                format_args!("`weights` must have the {rows} rows of `values`, but has shape {:?}", weights.shape());
            return Err(Error::bad_argument("weights", sentence));
        }
        let lists = selection.lists(op)?;
        let chosen = Selection::new(op, &lists.lengths, &lists.segments, rows)?;
        let size = chosen.rows(op, "selected_lengths_sum", selected_lengths_sum)?;
        let segments = Segments::new(&chosen.to, size, lists.starts());
        let values = segments.copy(op, "values", values)?;
        let weights = weights.map(|weights| segments.copy(op, "weights", weights)).transpose()?;
        Ok(Selected { values, lengths: chosen.lengths, weights })
    })
}

/// The gradient of [`select_keyed`] for values, or for weights, of `rows` rows.
///
/// # Errors
/// As for that function, and if `gradient` is not of a floating-point type.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_jagged::{KeyedSelection, select_keyed_backward};
///
/// let context = Context::cpu();
/// let selection = KeyedSelection::new(&[1, 2, 0, 1], &[0, 1, 3, 3, 4], &[1], 2);
/// let gradient = select_keyed_backward(&context, &[1.0f32, 2.0, 3.0], &selection, 4)?;
/// assert_eq!(context.to_vec::<f32>(&gradient)?, [0.0, 1.0, 2.0, 3.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "keyed_jagged_index_select_dim1_backward")]
pub fn select_keyed_backward<'a>(
    context: &Context,
    gradient: impl Into<View<'a>>,
    selection: &KeyedSelection<'_>,
    rows: usize,
) -> Result<Tensor> {
    let gradient = gradient.into();
    Operator::run(context, "keyed_jagged_index_select_dim1_backward", |op| {
        let size = gradient_rows(op, &gradient)?;
        let lists = selection.lists(op)?;
        let chosen = Selection::new(op, &lists.lengths, &lists.segments, rows)?;
        Segments::new(&chosen.to, size, lists.starts()).add(op, "values", rows, gradient)
    })
}
