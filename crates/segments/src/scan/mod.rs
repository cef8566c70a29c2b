//! Running sums.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

pub use cpu::short_offsets;

use crate::{Ints, Operator, Segments, Size, Starts, check};
use fbgemm_core::internal::on_device;
use fbgemm_core::{DType, Error, Result, Tensor};

/// Which running sums of `[a, b]` to keep. `scan.cu` knows these by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// `[0, a]`
    Exclusive,
    /// `[a, a + b]`
    Inclusive,
    /// `[0, a, a + b]`
    Complete,
}

/// The running sums of each of `rows` rows of `len` terms.
struct Scan<'a> {
    values: &'a Ints<'a>,
    /// The terms are `values[picks[i]]`, and are also stored in the tensor. There is one row then.
    picks: Option<(&'a Ints<'a>, &'a Tensor)>,
    rows: usize,
    len: usize,
    form: Form,
    /// The terms are lengths of at most this many rows, and so is their sum unless they are picked. There is one row.
    limit: Option<i64>,
    /// Of the type of `values`, or `i64`.
    sums: &'a Tensor,
}

/// The running sums of each of `rows` equal parts of `values`, as a tensor of the same type and this `shape`.
///
/// The shape must have room for exactly the sums. Any values are allowed, and sums wrap.
pub fn cumsum(op: &Operator<'_>, values: &Ints<'_>, rows: usize, form: Form, shape: &[usize]) -> Result<Tensor> {
    let len = values.len().checked_div(rows).unwrap_or(0);
    // SAFETY: both back ends write every sum, and the tensor is dropped unless it has as many elements.
    let sums = unsafe { op.uninit(values.dtype(), shape)? };
    if rows * len != values.len() || sums.view().len() != rows * (len + usize::from(form == Form::Complete)) {
        return Err(Error::invalid("shape", format_args!("that of {rows} rows of sums"), format_args!("{shape:?}")));
    }
    on_device!(run(op, &[Scan { values, picks: None, rows, len, form, limit: None, sums: &sums }]))?;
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
        Self { values, picks: None, rows: 1, len: values.len(), form: Form::Complete, limit, sums }
    }
}

/// Segments that were chosen by index, with repeats and omissions allowed. On a GPU, making one takes one launch.
pub struct Selection<'a> {
    /// `lengths[picks[i]]`, in the type of the lengths.
    pub lengths: Tensor,
    /// The offsets of all segments, as `i64`.
    pub from: Ints<'static>,
    /// The offsets of the chosen segments in the result, as `i64`.
    pub to: Ints<'static>,
    picks: &'a Ints<'a>,
}

impl<'a> Selection<'a> {
    /// Checks `lengths` as [`offsets_of`] does, and that `picks` are indices into them.
    pub fn new(op: &Operator<'_>, lengths: &Ints<'_>, picks: &'a Ints<'a>, rows: usize) -> Result<Self> {
        // SAFETY: both back ends write all three, or fail.
        let (picked, from, to) = unsafe {
            let offsets = |len: usize| op.uninit(DType::I64, &[len + 1]);
            (op.uninit(lengths.dtype(), &[picks.len()])?, offsets(lengths.len())?, offsets(picks.len())?)
        };
        let chosen = Scan { picks: Some((picks, &picked)), len: picks.len(), ..Scan::offsets(lengths, rows, &to) };
        on_device!(run(op, &[Scan::offsets(lengths, rows, &from), chosen]))?;
        let from = Ints::owned(op, lengths.name(), from)?;
        let to = Ints::owned(op, lengths.name(), to)?;
        Ok(Self { lengths: picked, from, to, picks })
    }

    /// A selection in which every pick counts as an empty segment.
    pub fn empty(op: &Operator<'_>, picks: &'a Ints<'a>) -> Result<Self> {
        let none = || Ints::owned(op, "lengths", op.zeros(DType::I64, &[1])?);
        Ok(Self { lengths: op.zeros(DType::I64, &[picks.len()])?, from: none()?, to: none()?, picks })
    }

    /// The rows of the result: the argument `name` if it was given, and else their count, which waits for a GPU.
    pub fn rows(&self, op: &Operator<'_>, name: &'static str, hint: Option<usize>) -> Result<Size> {
        check::total(op, &self.to, name, hint)
    }

    /// How to move the chosen segments into a result of this many rows.
    pub fn segments(&self, rows: Size) -> Segments<'_> {
        Segments::new(&self.to, rows, Starts::Picked { offsets: &self.from, picks: self.picks })
    }
}
