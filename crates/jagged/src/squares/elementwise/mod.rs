//! The operators in which an element of a square needs no other.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use super::layout::{Squares, vector};
use crate::Padding;
use crate::offsets::Offsets;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, check};
use fbgemm_simd::NUMBERS;

/// What element (i, j) of a square is.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
enum Formula {
    /// That of the segment's dense matrix.
    Unpad,
    /// That of the values times that of the one dense matrix.
    Multiply,
    /// The segment's value i less its value j + 1.
    Subtract,
}

/// Contiguous tensors of one type. The result is zero at first.
struct Job<'a> {
    squares: Squares<'a>,
    formula: Formula,
    values: View<'a>,
    /// Its last two extents are at least the squares' longest side.
    dense: View<'a>,
    result: &'a Tensor,
}

impl Job<'_> {
    /// The elements from one row of `dense` to the next, and from one segment's matrix to the next.
    fn dense_strides(&self) -> (usize, usize) {
        match *self.dense.shape() {
            [_, rows, columns] => (columns, rows * columns),
            [_, columns] => (columns, 0),
            _ => (0, 0),
        }
    }
}

fn fill(
    op: &Operator<'_>,
    squares: Squares<'_>,
    formula: Formula,
    values: View<'_>,
    dense: View<'_>,
) -> Result<Tensor> {
    let result = op.zeros(values.dtype(), &[squares.offsets.rows])?;
    on_device!(fill(op, &Job { squares, formula, values, dense, result: &result }))?;
    Ok(result)
}

/// The squares of `values`, of any type, each in the top left corner of a matrix of `[segments, max_length, max_length]`.
///
/// # Errors
/// If the [offsets](super) are bad, or a side is longer than `max_length`.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_jagged::{Padding, squares};
///
/// let context = Context::cpu();
/// let padded = squares::to_padded(&context, &[1, 2, 3, 4, 5], &[0, 4, 5], 2, Padding::ZERO)?;
/// assert_eq!(context.to_vec::<i32>(&padded)?, [1, 2, 3, 4, 5, 0, 0, 0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "sll_jagged2_to_padded_dense")]
pub fn to_padded<'a>(
    context: &Context,
    values: impl Into<View<'a>>,
    offsets: impl Into<View<'a>>,
    max_length: usize,
    padding_value: Padding,
) -> Result<Tensor> {
    let values = values.into();
    let offsets = offsets.into();
    Operator::run(context, "sll_jagged2_to_padded_dense", |op| {
        let dense = vector(op, "values", values)?;
        let squares = Squares::new(op, "offsets", offsets, values.len())?.at_most(max_length);
        let filler = padding_value.bits(values.dtype())?;
        // SAFETY: both back ends write every row of every matrix, or fail.
        let result = unsafe { op.uninit(values.dtype(), &[squares.offsets.segments(), max_length, max_length])? };
        on_device!(pad(op, &squares, dense.view(), filler, &result))?;
        Ok(result)
    })
}

/// The inverse of [`to_padded`], and its gradient: `total` elements with the corners of the matrices of `dense`.
///
/// # Errors
/// If the [offsets](super) are bad, or a square is larger than its matrix.
///
/// ```
/// use fbgemm_core::{Context, View};
///
/// let context = Context::cpu();
/// let dense = View::from(&[1, 2, 3, 4, 5, 6, 7, 8]).reshape(&[2, 2, 2])?;
/// let values = fbgemm_jagged::squares::from_padded(&context, dense, &[0, 1, 5], 5)?;
/// assert_eq!(context.to_vec::<i32>(&values)?, [1, 5, 6, 7, 8]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn from_padded<'a>(
    context: &Context,
    dense: impl Into<View<'a>>,
    offsets: impl Into<View<'a>>,
    total: usize,
) -> Result<Tensor> {
    let dense = dense.into();
    let offsets = offsets.into();
    Operator::run(context, "squares_from_padded", |op| {
        validate::device("dense", &dense, op)?;
        let [_, rows, columns] = validate::axes("dense", &dense)?;
        let squares = Squares::new(op, "offsets", offsets, total)?.at_most(rows.min(columns));
        validate::shape("dense", &dense, &[squares.offsets.segments(), rows, columns])?;
        let dense = Dense::new(op, dense)?;
        fill(op, squares, Formula::Unpad, dense.view(), dense.view())
    })
}

/// Each square of `x` times the top left corner of the one matrix `y`, element by element.
///
/// Both have one floating-point type, or are of `i32` or `i64`, which wrap.
///
/// # Errors
/// If the [offsets](super) are bad, or a square is larger than `y`.
///
/// ```
/// use fbgemm_core::{Context, View};
///
/// let context = Context::cpu();
/// let mask = View::from(&[1, 0, 1, 1]).reshape(&[2, 2])?;
/// let masked = fbgemm_jagged::squares::multiply(&context, &[1, 2, 3, 4, 5], mask, &[0, 4, 5])?;
/// assert_eq!(context.to_vec::<i32>(&masked)?, [1, 0, 3, 4, 5]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "sll_jagged_dense_elementwise_mul_jagged_out")]
pub fn multiply<'a>(
    context: &Context,
    x: impl Into<View<'a>>,
    y: impl Into<View<'a>>,
    x_offsets: impl Into<View<'a>>,
) -> Result<Tensor> {
    let x = x.into();
    let y = y.into();
    let x_offsets = x_offsets.into();
    Operator::run(context, "sll_jagged_dense_elementwise_mul_jagged_out", |op| {
        validate::dtype("x", &x, NUMBERS)?;
        let values = vector(op, "x", x)?;
        validate::device("y", &y, op)?;
        validate::dtype("y", &y, &[x.dtype()])?;
        let [rows, columns] = validate::axes("y", &y)?;
        let squares = Squares::new(op, "x_offsets", x_offsets, x.len())?.at_most(rows.min(columns));
        fill(op, squares, Formula::Multiply, values.view(), Dense::new(op, y)?.view())
    })
}

/// For each segment of n + 1 numbers of `a`, such as times, the square of side n with `a[i] - a[j + 1]` at (i, j).
///
/// `offsets_b` are the squares'. Types are as for [`multiply`]. This waits for a GPU.
///
/// # Errors
/// If either [offsets](super) are bad, or they do not fit each other.
///
/// ```
/// use fbgemm_core::Context;
///
/// let context = Context::cpu();
/// let ages = fbgemm_jagged::squares::differences(&context, &[1, 3, 7], &[0, 3], &[0, 4])?;
/// assert_eq!(context.to_vec::<i32>(&ages)?, [-2, -6, 0, -4]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "sll_jagged_self_substraction_jagged_out")]
pub fn differences<'a>(
    context: &Context,
    a: impl Into<View<'a>>,
    offsets_a: impl Into<View<'a>>,
    offsets_b: impl Into<View<'a>>,
) -> Result<Tensor> {
    let a = a.into();
    let offsets_a = offsets_a.into();
    let offsets_b = offsets_b.into();
    Operator::run(context, "sll_jagged_self_substraction_jagged_out", |op| {
        validate::dtype("a", &a, NUMBERS)?;
        let values = vector(op, "a", a)?;
        let sources = Offsets::new(op, "offsets_a", offsets_a, a.len())?;
        let list = Ints::offsets(op, "offsets_b", offsets_b)?;
        list.require_len(sources.list.len())?;
        let total = check::total(op, &list, "offsets_b", None)?.value;
        let squares = Squares { sources: Some(sources), ..Squares::new(op, "offsets_b", list.view(), total)? };
        fill(op, squares, Formula::Subtract, values.view(), values.view())
    })
}
