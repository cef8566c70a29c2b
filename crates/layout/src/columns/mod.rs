//! Copies pieces, which are ranges of columns, from some matrices to others. Most of this crate comes down to that.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate;
use fbgemm_core::{DType, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator};

/// The most columns of all inputs together, and of all outputs.
const MAX_COLUMNS: usize = i32::MAX as usize;

/// Which columns of the inputs go where in the outputs. The values are unchecked.
#[allow(clippy::large_enum_variant, reason = "a call has one, on the stack")]
pub(crate) enum Pieces<'a> {
    /// Six numbers for each piece: input, output, first column in each, width, and one that is ignored.
    Table(Ints<'a>),
    /// One input and one output, whose piece `i` starts at `permuted_offsets[i]` and is feature `order[i]`. Both lists
    /// of offsets are closed.
    Permutation { offsets: Ints<'a>, order: Ints<'a>, permuted_offsets: Ints<'a> },
}

impl Pieces<'_> {
    /// A table that the operator has worked out.
    pub(crate) fn listed(op: &Operator<'_>, table: &[[i32; 6]]) -> Result<Self> {
        Ints::owned(op, "permutes", crate::upload(op, table.as_flattened(), &[table.len(), 6])?).map(Self::Table)
    }

    fn len(&self) -> usize {
        match self {
            Self::Table(table) => table.len() / 6,
            Self::Permutation { order, .. } => order.len(),
        }
    }
}

/// What becomes of the pieces.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Way {
    /// From inputs to outputs. Columns in which pieces overlap are unspecified.
    Copy,
    /// From inputs to outputs, adding up pieces that overlap.
    Sum,
    /// From outputs back to inputs, adding up.
    Back,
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
    way: Way,
    rows: usize,
    dtype: DType,
}

/// An error unless these widths of the argument `name` can be numbered by an `i32`.
pub(crate) fn check_widths(name: &str, widths: impl Iterator<Item = usize>) -> Result<()> {
    let sum = widths.fold(0, usize::saturating_add);
    if sum <= MAX_COLUMNS { Ok(()) } else { Err(Error::invalid(name, "at most 2^31 - 1 columns in all", sum)) }
}

/// The rows of the argument `name`, a list of matrices that all have them and one type.
pub(crate) fn common_rows(op: &Operator<'_>, name: &str, matrices: &[View<'_>]) -> Result<usize> {
    let first = matrices.first().ok_or_else(|| Error::invalid(name, "at least one tensor", "empty"))?;
    let [rows, _] = validate::axes(name, first)?;
    for matrix in matrices {
        validate::device(name, matrix, op)?;
        validate::dtype(name, matrix, &[first.dtype()])?;
        validate::shape(name, matrix, &[rows, validate::axes::<2>(name, matrix)?[1]])?;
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
    way: Way,
    widths: &[usize],
) -> Result<Vec<Tensor>> {
    let rows = common_rows(op, name, matrices)?;
    let dtype = matrices[0].dtype();
    if way != Way::Copy {
        validate::one_of(name, dtype, fbgemm_simd::NUMBERS)?;
    }
    check_widths("the result", widths.iter().copied())?;
    if pieces.len() > MAX_COLUMNS {
        return Err(Error::invalid("permutes", "at most 2^31 - 1 pieces", pieces.len()));
    }
    // Gaps between rows are followed, and only those within rows take a copy.
    let has_gaps = |matrix: &View<'_>| matrix.shape()[1] > 1 && matrix.strides()[1] != 1;
    let copies = matrices.iter().map(|matrix| has_gaps(matrix).then(|| op.copy(*matrix)).transpose());
    let copies = copies.collect::<Result<Vec<_>>>()?;
    let sources = matrices.iter().zip(&copies).map(|(own, copy)| Matrix::of(copy.as_ref().map_or(*own, Tensor::view)));
    // SAFETY: both back ends write every column of every row, or fail.
    let results = widths.iter().map(|&width| unsafe { op.uninit(dtype, &[rows, width]) });
    let results = results.collect::<Result<Vec<_>>>()?;
    let targets = results.iter().map(|result| Matrix::of(result.view())).collect();
    on_device!(run(op, &Job { sources: sources.collect(), targets, pieces, way, rows, dtype }))?;
    Ok(results)
}
