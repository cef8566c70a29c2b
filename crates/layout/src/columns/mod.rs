//! Copies pieces, which are ranges of columns, from some matrices to others. Most of this crate comes down to that.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator};

/// The most columns of all inputs together, and of all outputs.
const MAX_COLUMNS: usize = i32::MAX as usize;

/// The numbers in a row of FBGEMM's `permutes`.
pub(crate) const TABLE_COLUMNS: usize = 6;

/// A row of `permutes`. Every number fits an `i32`, once [`check_widths`] has passed.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TableRow {
    pub input: usize,
    pub output: usize,
    pub input_column: usize,
    pub output_column: usize,
    pub width: usize,
    /// Links the rows of a repeated feature. Only FBGEMM's own kernels read it.
    pub next: i32,
}

/// The rows as a matrix of `i32` on the context's device.
pub(crate) fn upload_table(context: &Context, rows: &[TableRow]) -> Result<Tensor> {
    let numbers = |row: &TableRow| {
        [
            row.input as i32,
            row.output as i32,
            row.input_column as i32,
            row.output_column as i32,
            row.width as i32,
            row.next,
        ]
    };
    let table: Vec<_> = rows.iter().map(numbers).collect();
    crate::upload(context, table.as_flattened(), &[rows.len(), TABLE_COLUMNS])
}

/// Which columns of the inputs go where in the outputs. The values are unchecked.
#[allow(clippy::large_enum_variant, reason = "a call has one, on the stack")]
pub(crate) enum Pieces<'a> {
    /// The numbers of a [`TableRow`] for each piece.
    Table(Ints<'a>),
    /// One input and one output, whose piece `i` starts at `permuted_offsets[i]` and is feature `order[i]`. Both lists
    /// of offsets are closed.
    Permutation { offsets: Ints<'a>, order: Ints<'a>, permuted_offsets: Ints<'a> },
    /// Each of these many inputs is a piece of the one output: after the one before it, or else at its start.
    Whole { inputs: usize, is_side_by_side: bool },
}

impl Pieces<'_> {
    /// A table that the operator has worked out.
    pub(crate) fn uploaded(op: &Operator<'_>, table: &[TableRow]) -> Result<Self> {
        Ints::owned(op, "permutes", upload_table(op, table)?).map(Self::Table)
    }

    fn len(&self) -> usize {
        match self {
            Self::Table(table) => table.len() / TABLE_COLUMNS,
            Self::Permutation { order, .. } => order.len(),
            Self::Whole { inputs, .. } => *inputs,
        }
    }
}

/// What becomes of the pieces.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// From inputs to outputs. Columns in which pieces overlap are unspecified.
    Copy,
    /// From inputs to outputs, adding up pieces that overlap.
    Sum,
    /// From outputs back to inputs, adding up.
    Backward,
}

/// Rows of `width` contiguous elements, `pitch` bytes apart.
#[derive(Clone, Copy)]
struct Matrix {
    data: *mut u8,
    pitch: usize,
    width: usize,
}

// SAFETY: tasks only read the sources, and write disjoint rows of the targets.
unsafe impl Sync for Matrix {}

impl Matrix {
    fn of(view: View<'_>) -> Self {
        let pitch = if view.shape()[0] > 1 && !view.is_empty() { view.strides()[0] * view.dtype().size() } else { 0 };
        Self { data: view.as_ptr().cast_mut(), pitch, width: view.shape()[1] }
    }
}

struct Job<'a> {
    sources: Vec<Matrix>,
    targets: Vec<Matrix>,
    pieces: &'a Pieces<'a>,
    mode: Mode,
    rows: usize,
    dtype: DType,
}

/// An error unless these widths of the argument `name` can be numbered by an `i32`.
pub(crate) fn check_widths(name: &str, widths: impl Iterator<Item = usize>) -> Result<()> {
    let sum = widths.fold(0, usize::saturating_add);
    if sum > MAX_COLUMNS {
        return Err(Error::bad_argument(
            name,
            format_args!("`{name}` has {sum} columns in all, over the limit of 2^31 - 1"),
        ));
    }
    Ok(())
}

/// The first tensor of the argument `name`, which must have one.
pub(crate) fn first<'a>(name: &str, tensors: &[View<'a>]) -> Result<View<'a>> {
    let empty = || Error::bad_argument(name, format_args!("`{name}` needs at least one tensor, but is empty"));
    tensors.first().copied().ok_or_else(empty)
}

/// The rows of the argument `name`, a list of matrices that agree in rows and type.
pub(crate) fn common_rows(op: &Operator<'_>, name: &str, matrices: &[View<'_>]) -> Result<usize> {
    let first = first(name, matrices)?;
    let [rows, _] = validate::axes(name, &first)?;
    for matrix in matrices {
        validate::device(name, matrix, op)?;
        validate::dtype(name, matrix, &[first.dtype()])?;
        let [_, width] = validate::axes(name, matrix)?;
        validate::shape(name, matrix, &[rows, width])?;
    }
    check_widths(name, matrices.iter().map(|matrix| matrix.shape()[1]))?;
    Ok(rows)
}

/// Matrices of these widths, filled from those of the argument `name`. Columns that no piece covers are zero.
pub(crate) fn fill(
    op: &Operator<'_>,
    name: &str,
    matrices: &[View<'_>],
    pieces: &Pieces<'_>,
    mode: Mode,
    widths: &[usize],
) -> Result<Vec<Tensor>> {
    let rows = common_rows(op, name, matrices)?;
    let dtype = matrices[0].dtype();
    if mode != Mode::Copy {
        validate::one_of(name, dtype, fbgemm_simd::NUMBERS)?;
    }
    check_widths("the result", widths.iter().copied())?;
    if pieces.len() > MAX_COLUMNS {
        let sentence = format_args!("`permutes` has {} rows, over the limit of 2^31 - 1", pieces.len());
        return Err(Error::bad_argument("permutes", sentence));
    }
    // Any row pitch is read in place. Only strided columns take a copy.
    let has_gaps = |matrix: &View<'_>| matrix.shape()[1] > 1 && matrix.strides()[1] != 1;
    let copies = matrices.iter().map(|matrix| has_gaps(matrix).then(|| op.copy(*matrix)).transpose());
    let copies = copies.collect::<Result<Vec<_>>>()?;
    let sources = matrices.iter().zip(&copies).map(|(own, copy)| Matrix::of(copy.as_ref().map_or(*own, Tensor::view)));
    // SAFETY: both back ends write every column of every row, or fail.
    let results = widths.iter().map(|&width| unsafe { op.uninit(dtype, &[rows, width]) });
    let results = results.collect::<Result<Vec<_>>>()?;
    let targets = results.iter().map(|result| Matrix::of(result.view())).collect();
    on_device!(run(op, &Job { sources: sources.collect(), targets, pieces, mode, rows, dtype }))?;
    Ok(results)
}
