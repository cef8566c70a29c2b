//! Prefix sums.

mod cpu;
#[cfg(feature = "gpu")]
pub(crate) mod gpu;

pub use cpu::short_offsets;

use crate::{Ints, Operator, Segments, Size, Starts, check};
use fbgemm_core::internal::on_device;
use fbgemm_core::{DType, Error, Result, Tensor};

/// Which prefix sums of `[a, b]` to keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
#[repr(u32)]
pub enum ScanKind {
    /// `[0, a]`
    Exclusive,
    /// `[a, a + b]`
    Inclusive,
    /// `[0, a, a + b]`
    Complete,
}

/// The prefix sums of each of `rows` rows of `len` terms.
struct Scan<'a> {
    values: &'a Ints<'a>,
    /// With this there is one row.
    gather: Option<Gather<'a>>,
    rows: usize,
    len: usize,
    kind: ScanKind,
    /// The terms are lengths of at most this many rows, and so is their sum unless they are gathered. There is one row.
    limit: Option<i64>,
    /// Of the type of `values`, or `i64`.
    sums: &'a Tensor,
}

/// A scan's terms are `values[indices[i]]`, and it also stores them.
#[derive(Clone, Copy)]
struct Gather<'a> {
    indices: &'a Ints<'a>,
    terms: &'a Tensor,
}

/// The prefix sums of each of `rows` equal parts of `values`, as a tensor of the same type and this `shape`.
///
/// The shape must have room for exactly the sums. Any values are allowed, and sums wrap.
pub fn cumsum(op: &Operator<'_>, values: &Ints<'_>, rows: usize, kind: ScanKind, shape: &[usize]) -> Result<Tensor> {
    let len = values.len().checked_div(rows).unwrap_or(0);
    // SAFETY: both back ends write every sum, and the tensor is dropped unless it has as many elements.
    let sums = unsafe { op.uninit(values.dtype(), shape)? };
    if rows * len != values.len() || sums.view().len() != rows * (len + usize::from(kind == ScanKind::Complete)) {
        return Err(Error::bad_argument("shape", format_args!("`shape` {shape:?} does not fit {rows} rows of sums")));
    }
    on_device!(run(op, &[Scan { values, gather: None, rows, len, kind, limit: None, sums: &sums }]))?;
    Ok(sums)
}

/// The `len() + 1` offsets, as `i64`, of segments with these lengths.
///
/// The lengths must not be negative, nor add up to more than `rows`; `usize::MAX` sets no limit. After bad lengths on a
/// GPU, the last offset can exceed `rows`.
pub fn offsets_of(op: &Operator<'_>, lengths: &Ints<'_>, rows: usize) -> Result<Ints<'static>> {
    // SAFETY: both back ends write every sum, or fail.
    let sums = unsafe { op.uninit(DType::I64, &[lengths.len() + 1])? };
    on_device!(run(op, &[Scan::offsets(lengths, rows, &sums)]))?;
    Ints::owned(op, lengths.name(), sums)
}

impl<'a> Scan<'a> {
    fn offsets(values: &'a Ints<'a>, rows: usize, sums: &'a Tensor) -> Self {
        let limit = Some(i64::try_from(rows).unwrap_or(i64::MAX));
        Self { values, gather: None, rows: 1, len: values.len(), kind: ScanKind::Complete, limit, sums }
    }
}

/// Segments selected by index, with repeats and omissions allowed. On a GPU, making one takes one launch.
pub struct Selection<'a> {
    /// `lengths[indices[i]]`, in the type of the lengths.
    pub lengths: Tensor,
    /// The offsets of all segments, as `i64`.
    pub from: Ints<'static>,
    /// The offsets of the selected segments in the result, as `i64`.
    pub to: Ints<'static>,
    indices: &'a Ints<'a>,
}

impl<'a> Selection<'a> {
    /// Checks `lengths` as [`offsets_of`] does, and that `indices` are indices into them.
    pub fn new(op: &Operator<'_>, lengths: &Ints<'_>, indices: &'a Ints<'a>, rows: usize) -> Result<Self> {
        // SAFETY: both back ends write all three, or fail.
        let list = |dtype, len| unsafe { op.uninit(dtype, &[len]) };
        let gathered = list(lengths.dtype(), indices.len())?;
        let from = list(DType::I64, lengths.len() + 1)?;
        let to = list(DType::I64, indices.len() + 1)?;
        let selected = Scan {
            gather: Some(Gather { indices, terms: &gathered }),
            len: indices.len(),
            ..Scan::offsets(lengths, rows, &to)
        };
        on_device!(run(op, &[Scan::offsets(lengths, rows, &from), selected]))?;
        let from = Ints::owned(op, lengths.name(), from)?;
        let to = Ints::owned(op, lengths.name(), to)?;
        Ok(Self { lengths: gathered, from, to, indices })
    }

    /// A selection in which every index counts as an empty segment.
    pub fn empty(op: &Operator<'_>, indices: &'a Ints<'a>) -> Result<Self> {
        let none = || Ints::owned(op, "lengths", op.zeros(DType::I64, &[1])?);
        Ok(Self { lengths: op.zeros(DType::I64, &[indices.len()])?, from: none()?, to: none()?, indices })
    }

    /// The rows of the result: the argument `name` if it was given, and else their count, which waits for a GPU.
    pub fn rows(&self, op: &Operator<'_>, name: &'static str, hint: Option<usize>) -> Result<Size> {
        check::total(op, &self.to, name, hint)
    }

    /// How to move the selected segments into a result of this many rows.
    pub fn segments(&self, rows: Size) -> Segments<'_> {
        Segments::new(&self.to, rows, Starts::Indexed { offsets: &self.from, indices: self.indices })
    }
}
