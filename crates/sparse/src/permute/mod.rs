//! Putting bags in another order.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::{Bags, OwnedBags};
use fbgemm_core::internal::on_device;
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, Selection, Size, rows_of};

const TOTAL: &str = "permuted_lengths_sum";

/// Reorders runs of `run` consecutive bags: run `i` of the result is run `order[i]` of `bags`.
///
/// With the batch size as `run` this reorders features, and with 1 single bags. Runs may be repeated or left out.
/// Two-dimensional lengths have a run in each row, and so do those of the result. Values and weights are of any type,
/// and may have rows after those of the last bag.
///
/// `total` is the number of values in the result, which ends in zeros if that is more than its bags have. Without it,
/// this waits for a GPU.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_sparse::{Bags, permute};
///
/// // Two features of two samples each, which are swapped.
/// let context = Context::cpu();
/// let swapped = permute(&context, Bags::new(&[1, 0, 2, 1], &[10i64, 20, 21, 22]), &[1, 0], 2, None)?;
/// assert_eq!(context.to_vec::<i32>(&swapped.lengths)?, [2, 1, 1, 0]);
/// assert_eq!(context.to_vec::<i64>(&swapped.values)?, [20, 21, 22, 10]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
///
/// # Errors
/// If a length is negative, the lengths add up to more than there are values, `order` names no run, or `total` is
/// too small.
#[doc(alias = "permute_1D_sparse_data")]
#[doc(alias = "permute_2D_sparse_data")]
pub fn permute<'a>(
    context: &Context,
    bags: Bags<'_>,
    order: impl Into<View<'a>>,
    run: usize,
    total: Option<usize>,
) -> Result<OwnedBags> {
    let name = if run == 1 { "permute_1D_sparse_data" } else { "permute_2D_sparse_data" };
    Operator::run(context, name, |op| {
        let order = Ints::squeezed(op, "permute", order.into())?;
        let (rows, _) = rows_of(op, "values", &bags.values)?;
        // Weights, like values, may go on after the last bag.
        let weight_rows = bags.weights.and_then(|weights| weights.shape().first().copied());
        bags.check_weights(op, weight_rows.unwrap_or(0).max(rows))?;
        let selection = select(op, bags.lengths, &order, run, rows)?;
        let segments = selection.segments(selection.rows(op, TOTAL, total)?).padded();
        let values = segments.copy(op, "values", bags.values)?;
        let weights = bags.weights.map(|weights| segments.copy(op, "weights", weights)).transpose()?;
        Ok(OwnedBags { lengths: selection.lengths, values, weights })
    })
}

/// The gradient of the values or the weights of [`permute`], which had `rows` rows, given that of its result's.
///
/// Repeated runs are added up, in the same order on every run of a device.
///
/// # Errors
/// As for [`permute`], and if `gradient` is not of a floating-point type.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_sparse::permute_backward;
///
/// let context = Context::cpu();
/// let gradient = permute_backward(&context, &[1.0f32, 2.0, 3.0], &[2, 1], &[1, 0], 1, 3)?;
/// assert_eq!(context.to_vec::<f32>(&gradient)?, [2.0, 3.0, 1.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn permute_backward<'a>(
    context: &Context,
    gradient: impl Into<View<'a>>,
    lengths: impl Into<View<'a>>,
    order: impl Into<View<'a>>,
    run: usize,
    rows: usize,
) -> Result<Tensor> {
    Operator::run(context, "permute_backward", |op| {
        let order = Ints::squeezed(op, "permute", order.into())?;
        let gradient = gradient.into();
        let (gradient_rows, _) = rows_of(op, "gradient", &gradient)?;
        let size = Size { name: "gradient", value: gradient_rows };
        select(op, lengths.into(), &order, run, rows)?.segments(size).add(op, "values", rows, gradient)
    })
}

/// Groups of `group_len` lengths that move together, and where their totals and the gathered groups go.
struct Groups<'a> {
    lengths: &'a Ints<'a>,
    order: &'a Ints<'a>,
    count: usize,
    group_len: usize,
    /// The values that the lengths may add up to.
    rows: usize,
    totals: &'a Tensor,
    gathered: &'a Tensor,
}

/// Selects whole groups as segments. The selection's `lengths` are those of their bags.
fn select<'a>(
    op: &Operator<'_>,
    view: View<'_>,
    order: &'a Ints<'a>,
    group_len: usize,
    rows: usize,
) -> Result<Selection<'a>> {
    let lengths = Ints::new(op, "lengths", view)?;
    let count = match *view.shape() {
        [_] if group_len == 1 => return Selection::new(op, &lengths, order, rows),
        // Nothing tells how many empty groups there are.
        [0] if group_len == 0 => {
            let mut selection = Selection::empty(op, order)?;
            selection.lengths = op.zeros(view.dtype(), &[0])?;
            return Ok(selection);
        }
        [len] if len.is_multiple_of(group_len) => len / group_len,
        [count, len] if len == group_len => count,
        ref shape => {
            let sentence = format_args!("`lengths` of shape {shape:?} cannot be cut into runs of {group_len} bags");
            return Err(Error::bad_argument("lengths", sentence));
        }
    };
    let shape: &[usize] =
        if view.shape().len() == 1 { &[order.len().saturating_mul(group_len)] } else { &[order.len(), group_len] };
    // SAFETY: both back ends write every total, or fail.
    let totals = unsafe { op.uninit(DType::I64, &[count])? };
    // SAFETY: they also write every gathered length.
    let gathered = unsafe { op.uninit(view.dtype(), shape)? };
    let groups = Groups { lengths: &lengths, order, count, group_len, rows, totals: &totals, gathered: &gathered };
    on_device!(sum_groups(op, &groups))?;
    let mut selection = Selection::new(op, &Ints::owned(op, "lengths", totals)?, order, rows)?;
    selection.lengths = gathered;
    Ok(selection)
}

/// The permutation that undoes `order`, in its type: element `order[i]` of the result is `i`.
///
/// # Errors
/// If `order` does not hold each number below its length exactly once.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_sparse::invert_permutation;
///
/// let context = Context::cpu();
/// assert_eq!(context.to_vec::<i32>(&invert_permutation(&context, &[2, 0, 1])?)?, [1, 2, 0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "invert_permute")]
pub fn invert_permutation<'a>(context: &Context, order: impl Into<View<'a>>) -> Result<Tensor> {
    Operator::run(context, "invert_permute", |op| {
        let order = Ints::new(op, "permute", order.into())?;
        // SAFETY: both back ends write every element, or fail.
        let inverse = unsafe { op.uninit(order.dtype(), order.view().shape())? };
        on_device!(invert(op, &order, &inverse))?;
        Ok(inverse)
    })
}
