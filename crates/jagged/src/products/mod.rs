//! Matrix products in which one extent is the length of a segment.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod vectors;

pub use vectors::{vector_product, vector_product_backward};

use crate::offsets::Offsets;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense, FLOATS};
use fbgemm_core::{Context, DType, Result, Tensor, View};
use fbgemm_segments::Operator;

/// A matrix for each segment and head. Distances are in elements.
///
/// A factor's elements have a place along the sum, and a line: a row of the left factor, or a column of the right one.
#[derive(Clone, Copy)]
struct Operand {
    data: *mut u8,
    /// From one row in memory to the next.
    pitch: usize,
    /// `None` if a segment's matrix begins at the segment's first row.
    per_segment: Option<usize>,
    per_head: usize,
    /// Whether a factor's rows in memory are places, and not lines.
    across: bool,
}

// SAFETY: tasks only read the factors, and write disjoint parts of the result.
unsafe impl Sync for Operand {}

impl Operand {
    /// A contiguous matrix with the offsets' rows.
    fn jagged(view: View<'_>, across: bool) -> Self {
        Self { data: view.as_ptr().cast_mut(), pitch: view.shape()[1], per_segment: None, per_head: 0, across }
    }

    /// Contiguous matrices of this height and width, one for each segment.
    fn dense(view: View<'_>, [height, width]: [usize; 2], across: bool) -> Self {
        Self { data: view.as_ptr().cast_mut(), pitch: width, per_segment: Some(height * width), per_head: 0, across }
    }
}

/// `result = left * right` for each segment and head. The operands are on the device and have room for these extents.
struct Product<'a> {
    left: Operand,
    right: Operand,
    result: Operand,
    offsets: &'a Offsets<'a>,
    /// A segment's length takes the place of `terms` if `jagged_terms`, and else of `rows`, up to the number here.
    /// The result's other rows are zero.
    jagged_terms: bool,
    rows: usize,
    columns: usize,
    terms: usize,
    heads: usize,
    dtype: DType,
}

/// A contiguous form of the matrix `name`, which has this type if one is given, and its extents.
fn matrix<'a>(op: &Operator<'_>, name: &str, view: View<'a>, dtype: Option<DType>) -> Result<(Dense<'a>, [usize; 2])> {
    validate::device(name, &view, op)?;
    validate::dtype(name, &view, if dtype.is_some() { dtype.as_slice() } else { FLOATS })?;
    let extents = validate::axes(name, &view)?;
    Ok((Dense::new(op, view)?, extents))
}

/// Each segment of `x_values`, of shape `[rows, K]`, times its matrix of `y`, of shape `[segments, K, N]`.
///
/// The result has shape `[rows, N]`. Only a segment's first `max_length` rows are multiplied: its other rows, and rows
/// outside all segments, are zero. The type is `f32`, `f16` or `bf16`, and sums are in `f32`. A `y` whose last two axes
/// are transposed is used in place.
///
/// # Errors
/// If the [offsets](crate#offsets) are bad, or the shapes or types do not fit each other.
///
/// ```
/// use fbgemm_core::{Context, View};
///
/// let (context, x) = (Context::cpu(), View::from(&[1.0f32, 2.0, 3.0]).reshape(&[3, 1])?);
/// let y = View::from(&[10.0f32, 100.0]).reshape(&[2, 1, 1])?;
/// let product = fbgemm_jagged::product(&context, x, View::from(&[0, 2, 3]), y, usize::MAX)?;
/// assert_eq!(context.to_vec::<f32>(&product)?, [10.0, 20.0, 300.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "jagged_dense_bmm")]
pub fn product<'a>(
    context: &Context,
    x_values: impl Into<View<'a>>,
    x_offsets: impl Into<View<'a>>,
    y: impl Into<View<'a>>,
    max_length: usize,
) -> Result<Tensor> {
    let x_values = x_values.into();
    let x_offsets = x_offsets.into();
    let y = y.into();
    Operator::run(context, "jagged_dense_bmm", |op| {
        let (x, [total, terms]) = matrix(op, "x_values", x_values, None)?;
        let dtype = x_values.dtype();
        let offsets = &Offsets::new(op, "x_offsets", x_offsets, total)?;
        let [.., columns] = validate::axes::<3>("y", &y)?;
        validate::device("y", &y, op)?;
        validate::dtype("y", &y, &[dtype])?;
        validate::shape("y", &y, &[offsets.segments(), terms, columns])?;
        let copy;
        let right = match *y.strides() {
            [each, pitch, 1] => Operand { per_segment: Some(each), ..Operand::dense(y, [0, pitch], true) },
            [each, 1, pitch] => Operand { per_segment: Some(each), ..Operand::dense(y, [0, pitch], false) },
            _ => {
                copy = op.copy(y)?;
                Operand::dense(copy.view(), [terms, columns], true)
            }
        };
        // SAFETY: a product writes all of its result, or fails.
        let output = unsafe { op.uninit(dtype, &[total, columns])? };
        let left = Operand::jagged(x.view(), false);
        let result = Operand::jagged(output.view(), false);
        let rows = max_length.min(total);
        let product =
            Product { left, right, result, offsets, jagged_terms: false, rows, columns, terms, heads: 1, dtype };
        on_device!(run(op, &product))?;
        Ok(output)
    })
}

/// For each segment, the transpose of its rows of `x_values`, of shape `[rows, M]`, times those of `y_values`, of shape
/// `[rows, N]`.
///
/// The result has shape `[segments, M, N]`. Only a segment's first `max_length` rows count. Types are as for
/// [`product`], and each of the two functions gives the other's gradients.
///
/// # Errors
/// If the [offsets](crate#offsets) are bad, or the tensors differ in rows or type.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_jagged::transposed_product;
///
/// let context = Context::cpu();
/// let x = View::from(&[1.0f32, 2.0, 3.0]).reshape(&[3, 1])?;
/// let squares = transposed_product(&context, x, x, &[0, 2, 3], usize::MAX)?;
/// assert_eq!(context.to_vec::<f32>(&squares)?, [5.0, 9.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "jagged_jagged_bmm")]
pub fn transposed_product<'a>(
    context: &Context,
    x_values: impl Into<View<'a>>,
    y_values: impl Into<View<'a>>,
    x_offsets: impl Into<View<'a>>,
    max_length: usize,
) -> Result<Tensor> {
    let x_values = x_values.into();
    let y_values = y_values.into();
    let x_offsets = x_offsets.into();
    Operator::run(context, "jagged_jagged_bmm", |op| {
        let (x, [total, rows]) = matrix(op, "x_values", x_values, None)?;
        let dtype = x_values.dtype();
        let (y, [_, columns]) = matrix(op, "y_values", y_values, Some(dtype))?;
        validate::shape("y_values", &y_values, &[total, columns])?;
        let offsets = &Offsets::new(op, "x_offsets", x_offsets, total)?;
        let terms = max_length.min(total);
        // SAFETY: a product writes all of its result, or fails.
        let output = unsafe { op.uninit(dtype, &[offsets.segments(), rows, columns])? };
        let left = Operand::jagged(x.view(), true);
        let right = Operand::jagged(y.view(), true);
        let result = Operand::dense(output.view(), [rows, columns], false);
        let product =
            Product { left, right, result, offsets, jagged_terms: true, rows, columns, terms, heads: 1, dtype };
        on_device!(run(op, &product))?;
        Ok(output)
    })
}
