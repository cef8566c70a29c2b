//! The rules for bad indices and offsets, and the operator that applies them in place.

mod errors;
#[cfg(feature = "gpu")]
pub mod gpu;

pub use errors::{BoundsErrors, warning_counter};

use crate::batch::{Checked, HostBatch};
use crate::{Batch, Plan};
use fbgemm_core::internal::validate;
use fbgemm_core::internal::{Operator, each_int, lists, lock};
use fbgemm_core::{Context, DType, Device, Error, Result, View, ViewMut};
use serde::{Deserialize, Serialize};
use std::sync::{Mutex, PoisonError};

const NAME: &str = "bounds_check_indices";

/// What a bad index or offset leads to.
///
/// In every mode, and on every device, a lookup reads the batch as if it had been repaired, and leaves the caller's
/// tensors as they are:
///
/// - Each offset is raised to the largest before it and held within `0..=indices.len()`. The last becomes
///   `indices.len()`, except under [`BoundsCheck::None`]. Indices before the first offset belong to no bag.
/// - Index -1 is no fault: it adds nothing, gets no gradient, and counts in the length of a mean.
/// - Any other index outside its table means row 0, or nothing if the table has no rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[doc(alias = "BoundsCheckMode")]
pub enum BoundsCheck {
    /// An error, and the batch updates nothing. A GPU reports it at a later call, unless its context is strict.
    Fatal,
    /// The repairs are counted, and one is logged through the `log` crate.
    #[default]
    Warning,
    /// Silence.
    Ignore,
    /// Indices after the last offset are padding, and belong to no bag. Otherwise lookups behave as under `Ignore`,
    /// since the check costs them nothing. [`bounds_check_indices`] does nothing.
    None,
}

/// Repairs `indices` and `offsets` in place by the rules of [`BoundsCheck`]. Lookups do not need this.
///
/// `rows` is an I64 for each feature, and `batch_sizes` is as in [`Batch::with_batch_sizes`]. Under
/// [`BoundsCheck::Warning`] the one I64 of `warning` becomes the number of repairs. [`BoundsCheck::Fatal`] changes
/// nothing.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_tbe_common::{BoundsCheck, bounds_check_indices};
///
/// let (mut indices, mut offsets) = (vec![1i64, 9, -1], vec![0i64, 2, 1, 2]);
/// let (rows, mode) = (View::from(&[6i64]), BoundsCheck::Ignore);
/// bounds_check_indices(&Context::cpu(), rows, &mut indices, &mut offsets, None, mode, None)?;
/// assert_eq!((indices, offsets), (vec![1, 0, -1], vec![0, 2, 2, 3]));
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
///
/// # Errors
/// If a tensor's type, shape or device does not fit, or the mode is `Fatal` and a value is bad.
pub fn bounds_check_indices<'a>(
    context: &Context,
    rows: impl Into<View<'a>>,
    indices: impl Into<ViewMut<'a>>,
    offsets: impl Into<ViewMut<'a>>,
    batch_sizes: Option<&[usize]>,
    mode: BoundsCheck,
    warning: Option<ViewMut<'_>>,
) -> Result<()> {
    let rows = rows.into();
    let mut indices = indices.into();
    let mut offsets = offsets.into();
    Operator::run(context, NAME, |_| {
        validate::vector("rows_per_table", &rows, &[DType::I64], context)?;
        if rows.is_empty() {
            return Err(Error::bad_argument(
                "rows_per_table",
                "`rows_per_table` is empty, and needs a count per feature",
            ));
        }
        let rows = validate::Dense::new(context, rows)?;
        let warning = warning_counter(context, mode, warning)?;
        // A GPU's kernels take the rows from the device, so its plan says only how many features there are.
        let counts =
            if context.device() == Device::Cpu { context.to_vec(rows.view())? } else { vec![0i64; rows.view().len()] };
        let plan = counts.iter().fold(Plan::builder(), |plan, &rows| plan.table(rows.max(0) as usize, 1)).build()?;

        let batch = Batch::new(indices.view(), offsets.view());
        let batch = Checked::new(context, &plan, &batch_sizes.map_or(batch, |sizes| batch.with_batch_sizes(sizes)))?;
        if mode == BoundsCheck::None {
            return Ok(());
        }
        #[cfg(feature = "gpu")]
        if context.device() != Device::Cpu {
            // SAFETY: the batch's lists are those of the exclusive views, which are contiguous and so were not copied.
            return unsafe { gpu::repair(context, &batch, rows.view(), mode, warning) };
        }

        let host = HostBatch::new(context, &batch)?;
        let fixes = Mutex::new(Vec::new());
        host.for_each_span(context, &|span| {
            let rows = span.feature.table.rows;
            if each_int!(host.indices, |list| are_all_below(&list[span.lookups.clone()], rows)) {
                return Ok(());
            }
            let mut room = Ok(());
            host.for_each_row(span, span.lookups.clone(), |at, row| {
                let repaired = row.map_or(-1, |row| row as i64);
                if repaired != host.indices.get(at) && room.is_ok() {
                    let mut fixes = lock(&fixes);
                    room = lists::reserve(&mut fixes, 1).map(|()| fixes.push((at, repaired)));
                }
            });
            room
        })?;
        host.bounds_errors.finish(NAME, mode, warning)?;
        let repaired_offsets = host.into_repaired_offsets();
        store(&mut indices, fixes.into_inner().unwrap_or_else(PoisonError::into_inner))?;
        let repaired_offsets = repaired_offsets.as_ref().map(|tensor| tensor.view().as_slice::<i64>()).transpose()?;
        store(&mut offsets, repaired_offsets.unwrap_or_default().iter().copied().enumerate())
    })
}

/// Whether all indices are rows of a table. Without an early exit this vectorises.
fn are_all_below<T: Copy + Default + PartialOrd + TryFrom<usize>>(indices: &[T], rows: usize) -> bool {
    let is_row = |index: T, rows: T| (index >= T::default()) & (index < rows);
    T::try_from(rows).is_ok_and(|rows| indices.iter().fold(true, |all, &index| all & is_row(index, rows)))
}

fn store(list: &mut ViewMut<'_>, values: impl IntoIterator<Item = (usize, i64)>) -> Result<()> {
    if list.view().dtype() == DType::I32 {
        let list = list.reborrow().into_slice::<i32>()?;
        values.into_iter().for_each(|(at, value)| list[at] = value as i32);
    } else {
        let list = list.reborrow().into_slice::<i64>()?;
        values.into_iter().for_each(|(at, value)| list[at] = value);
    }
    Ok(())
}
