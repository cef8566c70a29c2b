//! The GEMMs that make the packed matrices, or multiply by them. Each one's gradients are the other two.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use super::layout::vector;
use crate::bmm::matrix;
use crate::offsets::Offsets;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator, check};

/// The shapes of packed matrices, which need not be square for a GEMM.
///
/// Matrix `s` has a row for each row of segment `s` of `rows`, and a column for each of that segment of `columns`.
#[derive(Clone, Copy, Debug)]
pub struct Shapes<'a> {
    elements: View<'a>,
    rows: View<'a>,
    columns: View<'a>,
    max_length: usize,
}

impl<'a> Shapes<'a> {
    /// The offsets of the matrices' elements, of their rows and of their columns. For squares the last two are the same.
    pub fn new(elements: impl Into<View<'a>>, rows: impl Into<View<'a>>, columns: impl Into<View<'a>>) -> Self {
        Self { elements: elements.into(), rows: rows.into(), columns: columns.into(), max_length: usize::MAX }
    }

    /// Only the first `max_length` rows and columns of each matrix take part. The rest of a result is zero.
    pub fn with_max_length(self, max_length: usize) -> Self {
        Self { max_length, ..self }
    }
}

/// Which of the tensors of a [`Job`] is the result.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
enum Unknown {
    /// `packed = by_rows * by_columns^T`
    Packed,
    /// `by_rows = packed * by_columns`
    ByRows,
    /// `by_columns = packed^T * by_rows`
    ByColumns,
}

/// A contiguous tensor, and the offsets of its first axis.
struct Part<'a> {
    view: View<'a>,
    offsets: Offsets<'a>,
}

impl<'a> Part<'a> {
    fn new(op: &Operator<'_>, view: View<'a>, name: &'static str, offsets: View<'a>) -> Result<Self> {
        Ok(Self { view, offsets: Offsets::new(op, name, offsets, view.shape()[0])? })
    }
}

/// The packed matrices, and two jagged tensors of their type and of one width. The unknown is new, and zero at first.
struct Job<'a> {
    packed: Part<'a>,
    by_rows: Part<'a>,
    by_columns: Part<'a>,
    unknown: Unknown,
    max_length: usize,
}

impl Job<'_> {
    fn run(&self, op: &Operator<'_>) -> Result<()> {
        self.by_rows.offsets.list.require_len(self.packed.offsets.list.len())?;
        self.by_columns.offsets.list.require_len(self.packed.offsets.list.len())?;
        on_device!(run(op, self))
    }

    fn width(&self) -> usize {
        self.by_rows.view.shape()[1]
    }
}

/// Each segment of `x` times the transpose of that of `y`, packed. Both are `[rows, D]`, of `f32`, `f16` or `bf16`.
///
/// The rows of `shapes` are those of `x`, and its columns the rows of `y`. The result has `total` elements. Without that
/// number, this waits for a GPU. Accumulation is in `f32`.
///
/// # Errors
/// If any offsets are [bad](crate#offsets) or do not fit the others, or the tensors differ in width or type.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_jagged::squares::{Shapes, scores};
///
/// let context = Context::cpu();
/// let x = View::from(&[1.0f32, 2.0, 3.0]).reshape(&[3, 1])?;
/// let squares = scores(&context, x, x, Shapes::new(&[0, 4, 5], &[0, 2, 3], &[0, 2, 3]), None)?;
/// assert_eq!(context.to_vec::<f32>(&squares)?, [1.0, 2.0, 2.0, 4.0, 9.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "sll_jagged_jagged_bmm_jagged_out")]
pub fn scores<'a>(
    context: &Context,
    x: impl Into<View<'a>>,
    y: impl Into<View<'a>>,
    shapes: Shapes<'_>,
    total: Option<usize>,
) -> Result<Tensor> {
    let x = x.into();
    let y = y.into();
    Operator::run(context, "sll_jagged_jagged_bmm_jagged_out", |op| {
        let (dense_x, [_, width]) = matrix(op, "x", x, None)?;
        let (dense_y, [rows, _]) = matrix(op, "y", y, Some(x.dtype()))?;
        validate::shape("y", &y, &[rows, width])?;
        let list = Ints::offsets(op, "z_offsets", shapes.elements)?;
        let result = op.zeros(x.dtype(), &[check::total(op, &list, "z_offsets", total)?.value])?;
        let job = Job {
            packed: Part::new(op, result.view(), "z_offsets", list.view())?,
            by_rows: Part::new(op, dense_x.view(), "x_offsets", shapes.rows)?,
            by_columns: Part::new(op, dense_y.view(), "y_offsets", shapes.columns)?,
            unknown: Unknown::Packed,
            max_length: shapes.max_length,
        };
        job.run(op)?;
        Ok(result)
    })
}

/// Each packed matrix of `x` times its segment of `y`, which is `[rows, D]`. Types are as for [`scores`].
///
/// The columns of `shapes` are the rows of `y`, and its rows those of the result, which has `total` of them.
///
/// # Errors
/// If any offsets are [bad](crate#offsets) or do not fit the others, or the tensors differ in type.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_jagged::squares::{Shapes, product};
///
/// let context = Context::cpu();
/// let y = View::from(&[1.0f32, 10.0]).reshape(&[2, 1])?;
/// let sums = product(&context, &[1.0f32, 2.0, 3.0, 4.0], y, Shapes::new(&[0, 4], &[0, 2], &[0, 2]), 2)?;
/// assert_eq!(context.to_vec::<f32>(&sums)?, [21.0, 43.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "sll_array_jagged_bmm_jagged_out")]
pub fn product<'a>(
    context: &Context,
    x: impl Into<View<'a>>,
    y: impl Into<View<'a>>,
    shapes: Shapes<'_>,
    total: usize,
) -> Result<Tensor> {
    let x = x.into();
    let y = y.into();
    Operator::run(context, "sll_array_jagged_bmm_jagged_out", |op| apply(op, x, y, shapes, total, Unknown::ByRows))
}

/// As [`product`], with the transpose of each matrix. So the rows of `shapes` are those of `y`, and its columns the rows
/// of the result.
///
/// # Errors
/// As for [`product`].
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_jagged::squares::{Shapes, transposed_product};
///
/// let context = Context::cpu();
/// let y = View::from(&[1.0f32, 10.0]).reshape(&[2, 1])?;
/// let shapes = Shapes::new(&[0, 4], &[0, 2], &[0, 2]);
/// let sums = transposed_product(&context, &[1.0f32, 2.0, 3.0, 4.0], y, shapes, 2)?;
/// assert_eq!(context.to_vec::<f32>(&sums)?, [31.0, 42.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn transposed_product<'a>(
    context: &Context,
    x: impl Into<View<'a>>,
    y: impl Into<View<'a>>,
    shapes: Shapes<'_>,
    total: usize,
) -> Result<Tensor> {
    let x = x.into();
    let y = y.into();
    Operator::run(context, "squares_transposed_product", |op| apply(op, x, y, shapes, total, Unknown::ByColumns))
}

fn apply(
    op: &Operator<'_>,
    x: View<'_>,
    y: View<'_>,
    shapes: Shapes<'_>,
    total: usize,
    unknown: Unknown,
) -> Result<Tensor> {
    let (dense_y, [_, width]) = matrix(op, "y", y, None)?;
    validate::dtype("x", &x, &[y.dtype()])?;
    let dense_x = vector(op, "x", x)?;
    let result = op.zeros(y.dtype(), &[total, width])?;
    let given = |offsets| Part::new(op, dense_y.view(), "y_offsets", offsets);
    let wanted = |offsets| Part::new(op, result.view(), "z_offsets", offsets);
    let (by_rows, by_columns) = match unknown {
        Unknown::ByRows => (wanted(shapes.rows)?, given(shapes.columns)?),
        _ => (given(shapes.rows)?, wanted(shapes.columns)?),
    };
    let packed = Part::new(op, dense_x.view(), "x_offsets", shapes.elements)?;
    Job { packed, by_rows, by_columns, unknown, max_length: shapes.max_length }.run(op)?;
    Ok(result)
}
