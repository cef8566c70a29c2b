//! Moves rows between a jagged tensor and its padded form, and combines them with others on the way.
//!
//! A "slot" is a range of rows of the padded form that holds one segment of the last level of offsets.

mod cpu;
mod elementwise;
mod filler;
#[cfg(feature = "gpu")]
mod gpu;
mod pack;

pub use elementwise::{add_padded, add_to_padded, multiply_padded};
pub use filler::Padding;
pub use pack::{pack_keyed_segments, pack_segments, presence_mask, unpack_segments};

use crate::offsets::{Offsets, row_count};
use fbgemm_core::internal::backend::MAX_RANK;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::{Operator, check};

const MAX_LEVELS: usize = MAX_RANK - 1;

/// What is done with a row and its counterpart in the padded form.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
enum Operation {
    Copy,
    Add,
    /// Adds the rows of two padded tensors.
    AddTwo,
    Multiply,
}

/// Contiguous operands of one type, whose shapes fit the levels.
struct Job<'a> {
    /// The rows of each level are the segments of the next.
    levels: &'a [Offsets<'a>],
    max_lengths: &'a [usize],
    /// Padding without values writes ones, as bytes.
    values: Option<View<'a>>,
    dense: &'a [View<'a>],
    operation: Operation,
    /// Eight bytes of padding.
    filler: u64,
    row_bytes: usize,
    result: &'a Tensor,
}

/// The levels of the argument `name`, the last of which has `rows` rows.
fn levels<'a>(op: &Operator<'_>, name: &'static str, offsets: &[View<'a>], rows: usize) -> Result<Vec<Offsets<'a>>> {
    if !(1..=MAX_LEVELS).contains(&offsets.len()) {
        let sentence = format_args!("`{name}` must have from 1 to {MAX_LEVELS} tensors, but has {}", offsets.len());
        return Err(Error::bad_argument(name, sentence));
    }
    let rows_of = |level: usize| offsets.get(level + 1).map_or(rows, |next| next.len().saturating_sub(1));
    offsets.iter().enumerate().map(|(level, &view)| Offsets::new(op, name, view, rows_of(level))).collect()
}

fn padded_shape(levels: &[Offsets<'_>], max_lengths: &[usize], row: &[usize]) -> Vec<usize> {
    [&[levels[0].segments()], max_lengths, row].concat()
}

/// The padded form of `values`, which have the last level's rows, plus `addend` if there is one, of that shape and type.
fn pad(
    op: &Operator<'_>,
    levels: &[Offsets<'_>],
    max_lengths: &[usize],
    values: Option<View<'_>>,
    addend: Option<View<'_>>,
    padding: Padding,
) -> Result<Tensor> {
    let dtype = values.as_ref().map_or(DType::Bool, View::dtype);
    let row = values.as_ref().map_or(&[][..], |values| &values.shape()[1..]);
    let filler = padding.bits(dtype)?;
    let row_bytes = row.iter().product::<usize>() * dtype.size();
    let dense = |view: Option<_>| view.map(|view| Dense::new(op, view)).transpose();
    let values = dense(values)?;
    let addend = dense(addend)?;
    // SAFETY: both back ends write every slot in full, or fail.
    let result = unsafe { op.uninit(dtype, &padded_shape(levels, max_lengths, row))? };
    let values = values.as_ref().map(Dense::view);
    let addend = addend.as_ref().map(Dense::view);
    let operation = if addend.is_some() { Operation::Add } else { Operation::Copy };
    let job =
        Job { levels, max_lengths, values, dense: addend.as_slice(), operation, filler, row_bytes, result: &result };
    on_device!(pad(op, &job))?;
    Ok(result)
}

/// The shape of a padded tensor after its first axis.
struct PaddedShape<'a> {
    max_lengths: &'a [usize],
    row: &'a [usize],
}

/// The shape of the padded tensor `name`, which must fit these levels.
fn split_shape<'a>(
    op: &Operator<'_>,
    name: &str,
    dense: &'a View<'_>,
    levels: &[Offsets<'_>],
) -> Result<PaddedShape<'a>> {
    validate::device(name, dense, op)?;
    let shape = dense.shape();
    let segments = levels[0].segments();
    if shape.len() <= levels.len() || shape[0] != segments {
        let axes = levels.len() + 1;
        let sentence =
            format_args!("`{name}` must have {segments} segments and {axes} axes or more, but has shape {shape:?}");
        return Err(Error::bad_argument(name, sentence));
    }
    let (max_lengths, row) = shape[1..].split_at(levels.len());
    Ok(PaddedShape { max_lengths, row })
}

/// The rows of `dense`, which is the argument `name` and perhaps one more like it, combined with those of `values`.
fn unpad(
    op: &Operator<'_>,
    name: &str,
    levels: &[Offsets<'_>],
    values: Option<View<'_>>,
    dense: &[View<'_>],
    operation: Operation,
) -> Result<Tensor> {
    let PaddedShape { max_lengths, row } = split_shape(op, name, &dense[0], levels)?;
    let dtype = dense[0].dtype();
    let values = values.map(|values| Dense::new(op, values)).transpose()?;
    let dense = dense.iter().map(|&view| Dense::new(op, view)).collect::<Result<Vec<_>>>()?;
    // SAFETY: both back ends write every row, or fail.
    let result = unsafe { op.uninit(dtype, &[&[levels[levels.len() - 1].rows], row].concat())? };
    let values = values.as_ref().map(Dense::view);
    let dense: Vec<_> = dense.iter().map(Dense::view).collect();
    let row_bytes = row.iter().product::<usize>() * dtype.size();
    let job = Job { levels, max_lengths, values, dense: &dense, operation, filler: 0, row_bytes, result: &result };
    on_device!(unpad(op, &job))?;
    Ok(result)
}

/// The padded form of a jagged tensor of any type: each segment is cut or filled to its level's length.
///
/// ```text
/// values   a b c d      max_lengths  2      a b
/// offsets  0 3 3 4                          . .
///                                           d .
/// ```
///
/// The shape is the number of segments of the first level, then `max_lengths`, then that of a row of `values`.
///
/// # Errors
/// If the [offsets](crate#offsets) are bad, or the type cannot hold the padding.
///
/// ```
/// use fbgemm_core::{Context, View};
///
/// let context = Context::cpu();
/// let values = View::from(&[1, 2, 3, 4]);
/// let offsets = View::from(&[0, 3, 3, 4]);
/// let padded = fbgemm_jagged::to_padded(&context, values, &[offsets], &[2], (-1).into())?;
/// assert_eq!(context.to_vec::<i32>(&padded)?, [1, 2, -1, -1, 4, -1]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "jagged_to_padded_dense")]
pub fn to_padded<'a>(
    context: &Context,
    values: impl Into<View<'a>>,
    offsets: &[View<'_>],
    max_lengths: &[usize],
    padding_value: Padding,
) -> Result<Tensor> {
    let values = values.into();
    Operator::run(context, "jagged_to_padded_dense", |op| {
        let levels = levels(op, "offsets", offsets, row_count(op, "values", &values)?)?;
        if max_lengths.len() != levels.len() {
            let sentence = format_args!(
                "`max_lengths` must have one entry for each of the {} `offsets`, but is {max_lengths:?}",
                levels.len()
            );
            return Err(Error::bad_argument("max_lengths", sentence));
        }
        pad(op, &levels, max_lengths, Some(values), None, padding_value)
    })
}

/// The values of a jagged tensor of any type, from its padded form. This is the gradient of [`to_padded`].
///
/// The result has `total_length` rows. Without that they are the last offset, which waits for a GPU. Rows that `dense`
/// has no room for, and those outside all segments, are zero. A `total_length` below the last offset cuts the result.
///
/// # Errors
/// If the [offsets](crate#offsets) are bad, or `dense` has another number of segments.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_jagged::from_padded;
///
/// let context = Context::cpu();
/// let values = from_padded(&context, View::from(&[1, 2, 3, 0]).reshape(&[2, 2])?, &[View::from(&[0, 2, 3])], None)?;
/// assert_eq!(context.to_vec::<i32>(&values)?, [1, 2, 3]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "dense_to_jagged")]
pub fn from_padded<'a>(
    context: &Context,
    dense: impl Into<View<'a>>,
    x_offsets: &[View<'_>],
    total_length: Option<usize>,
) -> Result<Tensor> {
    let dense = dense.into();
    Operator::run(context, "dense_to_jagged", |op| {
        let mut levels = levels(op, "x_offsets", x_offsets, 0)?;
        let last = &mut levels[x_offsets.len() - 1];
        last.rows = check::total(op, &last.list, "total_L", total_length)?.value;
        last.is_cut = total_length.is_some();
        unpad(op, "dense", &levels, None, &[dense], Operation::Copy)
    })
}
