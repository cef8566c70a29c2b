//! Moving segments of rows, with even work per thread however uneven the segments are.

mod cpu;
#[cfg(feature = "gpu")]
pub(crate) mod gpu;

use crate::check::Violation;
use crate::{Ints, Operator, Size, rows_of, scatter_add, with_rows};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense, INDICES};
use fbgemm_core::{DType, Error, Result, Tensor, View};

/// Where each segment of a result starts in its source, in rows.
#[derive(Clone, Copy)]
pub enum Starts<'a> {
    /// At row 0.
    Zero,
    /// Segment `s` at `starts[s]`.
    At(&'a Ints<'a>),
    /// Segment `s` at `offsets[indices[s]]`. It must not reach beyond the offset after that one.
    Indexed { offsets: &'a Ints<'a>, indices: &'a Ints<'a> },
}

impl<'a> Starts<'a> {
    /// The list that holds the starts.
    fn list(self) -> Option<&'a Ints<'a>> {
        match self {
            Self::Zero => None,
            Self::At(list) | Self::Indexed { offsets: list, .. } => Some(list),
        }
    }

    fn indices(self) -> Option<&'a Ints<'a>> {
        if let Self::Indexed { indices, .. } = self { Some(indices) } else { None }
    }
}

/// The segments of a result, back to back, and where each comes from.
///
/// ```text
/// source   a b c d e f      starts   4   0     4
/// result   e f a b c e      offsets  0   2     5 6
/// ```
///
/// Every use checks that the offsets ascend from 0 to exactly `rows`, and that each segment lies inside the source.
#[derive(Clone, Copy)]
pub struct Segments<'a> {
    offsets: &'a Ints<'a>,
    count: usize,
    rows: Size,
    starts: Starts<'a>,
    is_padded: bool,
}

/// What fills the rows of a result.
#[derive(Clone, Copy)]
struct Source {
    name: &'static str,
    /// Null stands for the rows' own numbers, as integers of `row_bytes`.
    data: *const u8,
    rows: usize,
    row_bytes: usize,
}

impl<'a> Segments<'a> {
    /// `offsets` has one element more than there are segments.
    pub fn new(offsets: &'a Ints<'a>, rows: Size, starts: Starts<'a>) -> Self {
        Self { offsets, count: offsets.len().saturating_sub(1), rows, starts, is_padded: false }
    }

    /// `offsets` lacks its closing element: the last segment ends at `rows`.
    pub fn open(offsets: &'a Ints<'a>, rows: Size, starts: Starts<'a>) -> Self {
        Self { offsets, count: offsets.len(), rows, starts, is_padded: false }
    }

    /// Lets the closing offset be below `rows`. The rows after it are zero. It does not suit [`Segments::add`].
    pub fn padded(self) -> Self {
        Self { is_padded: true, ..self }
    }

    /// The segments of `values`, which is the argument `name`, of any type. Its rows lie along the first axis.
    pub fn copy(&self, op: &Operator<'_>, name: &'static str, values: View<'_>) -> Result<Tensor> {
        let (rows, width) = rows_of(op, name, &values)?;
        let dense = Dense::new(op, values)?;
        let source = Source { name, data: dense.view().as_ptr(), rows, row_bytes: width * values.dtype().size() };
        self.fill(op, source, values.dtype(), &with_rows(values.shape(), self.rows.value))
    }

    /// For each row of the result, the number of the row that it comes from, as `i32` or `i64`.
    pub fn positions(&self, op: &Operator<'_>, dtype: DType) -> Result<Tensor> {
        validate::one_of("dtype", dtype, INDICES)?;
        let rows = if dtype == DType::I32 { 1 << 31 } else { i64::MAX as usize };
        self.numbers(op, "the range of the result's type", rows, dtype)
    }

    /// The gradient of [`Segments::copy`] from a source `name` of `rows` rows: each row of `gradient` is added to the
    /// row that it came from, as [`scatter_add`] does.
    pub fn add(&self, op: &Operator<'_>, name: &'static str, rows: usize, gradient: View<'_>) -> Result<Tensor> {
        let dtype = if rows < 1 << 31 { DType::I32 } else { DType::I64 };
        let positions = Ints::owned(op, name, self.numbers(op, name, rows, dtype)?)?;
        scatter_add(op, "gradient", gradient, &positions, rows)
    }

    fn numbers(&self, op: &Operator<'_>, name: &'static str, rows: usize, dtype: DType) -> Result<Tensor> {
        self.fill(op, Source { name, data: std::ptr::null(), rows, row_bytes: dtype.size() }, dtype, &[self.rows.value])
    }

    fn fill(&self, op: &Operator<'_>, source: Source, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        if let Some(per_segment) = self.starts.indices().or(self.starts.list())
            && per_segment.len() < self.count
        {
            per_segment.require_len(self.count)?;
        }
        if self.count == 0 && self.rows.value > 0 && !self.is_padded {
            return Err(Violation::Total.error(self.rows.name, 0, self.rows.value as i64, 0));
        }
        if self.rows.value >= 1 << 56 {
            return Err(Error::invalid(self.rows.name, "below 2^56", self.rows.value));
        }
        if self.count == 0 {
            return op.zeros(dtype, shape);
        }
        // SAFETY: both back ends write every row, or fail.
        let result = unsafe { op.uninit(dtype, shape)? };
        on_device!(run(op, self, source, &result))?;
        Ok(result)
    }
}
