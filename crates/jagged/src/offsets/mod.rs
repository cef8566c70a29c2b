//! The offsets of a jagged tensor. `offsets.cuh` is the GPU's side.

use fbgemm_core::{Result, View};
use fbgemm_segments::check;
use fbgemm_segments::{HostInts, Ints, Operator, offsets_of, rows_of};
use std::ops::Range;

/// The rows of the values `name`, which must be on the operator's device.
pub(crate) fn row_count(op: &Operator<'_>, name: &str, values: &View<'_>) -> Result<usize> {
    let (rows, _) = rows_of(op, name, values)?;
    Ok(rows)
}

/// Unchecked offsets with a closing one, which must never fall and be from 0 to `rows`.
pub(crate) struct Offsets<'a> {
    pub list: Ints<'a>,
    pub rows: usize,
    /// Whether the offsets may go beyond `rows`, which cuts their segments.
    pub is_cut: bool,
}

impl<'a> Offsets<'a> {
    pub fn new(op: &Operator<'_>, name: &'static str, offsets: View<'a>, rows: usize) -> Result<Self> {
        Ok(Self { list: Ints::offsets(op, name, offsets)?, rows, is_cut: false })
    }

    /// The offsets of the argument `lengths`.
    pub fn of_lengths(op: &Operator<'_>, lengths: View<'_>, rows: usize) -> Result<Self> {
        Ok(Self { list: offsets_of(op, &Ints::vector(op, "lengths", lengths)?, rows)?, rows, is_cut: false })
    }

    pub fn segments(&self) -> usize {
        self.list.len() - 1
    }

    /// Checks offsets on the CPU.
    pub fn checked(&self, op: &Operator<'_>) -> Result<CheckedOffsets<'_>> {
        check::offsets(op, &self.list, self.highest())?;
        Ok(CheckedOffsets { list: self.list.host()?, rows: self.rows })
    }

    fn highest(&self) -> usize {
        if self.is_cut { i64::MAX as usize } else { self.rows }
    }

    #[cfg(feature = "gpu")]
    pub fn device(&self) -> DeviceOffsets {
        DeviceOffsets { list: self.list.device(), segments: self.segments(), rows: self.rows, highest: self.highest() }
    }
}

#[cfg(feature = "gpu")]
fbgemm_codegen::header!("offsets.cuh", types(DeviceOffsets));

/// [`Offsets`] as a kernel's parameter.
#[cfg(feature = "gpu")]
#[repr(C)]
#[derive(Clone, Copy, fbgemm_codegen::DeviceType)]
pub(crate) struct DeviceOffsets {
    list: fbgemm_segments::DeviceInts,
    segments: usize,
    rows: usize,
    /// The highest offset that is valid.
    highest: usize,
}

/// Offsets on the CPU that never fall, and are read as no higher than their rows.
#[derive(Clone, Copy)]
pub(crate) struct CheckedOffsets<'a> {
    list: HostInts<'a>,
    rows: usize,
}

impl CheckedOffsets<'_> {
    #[inline]
    pub fn segments(self) -> usize {
        self.list.len() - 1
    }

    #[inline]
    pub fn start(self, segment: usize) -> usize {
        self.rows.min(self.list.get(segment) as usize)
    }

    #[inline]
    pub fn range(self, segment: usize) -> Range<usize> {
        self.start(segment)..self.start(segment + 1)
    }

    /// The rows of all segments.
    pub fn span(self) -> Range<usize> {
        self.start(0)..self.start(self.segments())
    }

    /// The first segment that ends after `row`, or the number of segments if none does.
    pub fn segment_at(self, row: usize) -> usize {
        fbgemm_segments::each_int!(self.list, |offsets| {
            offsets[1..].partition_point(|&end| fbgemm_segments::Int::to_i64(end) as usize <= row)
        })
    }

    /// Zeroes the rows of `pitch` bytes that lie outside all segments.
    ///
    /// # Safety
    /// `to` must have the offsets' rows on the CPU, and nothing else may be using them.
    pub unsafe fn zero_outside(self, to: *mut u8, pitch: usize) {
        for part in [0..self.span().start, self.span().end..self.rows] {
            // SAFETY: the caller's promise.
            unsafe { to.add(part.start * pitch).write_bytes(0, part.len() * pitch) };
        }
    }
}
