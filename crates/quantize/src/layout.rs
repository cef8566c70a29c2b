//! Where each group's values, codes and parameters lie. `layout.cuh` is the GPU's side.

use crate::Format;
use crate::codec::Kind;
use fbgemm_core::{Error, Result};
use fbgemm_segments::{HostInts, Ints};
use std::fmt::Display;

/// Formats without groups are worked on in chunks of this many values.
const CHUNK: usize = 512;

/// A quantized row is one record per group, and a record is the group's codes and its parameters.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(crate) struct Layout {
    pub(crate) rows: usize,
    /// The values in a row.
    pub(crate) width: usize,
    pub(crate) row_bytes: usize,
    /// The groups in a row.
    pub(crate) groups: usize,
    /// The values in each group but the last.
    pub(crate) group_size: usize,
    /// The codes that a record has room for, or zero if that is as many as its group has values.
    pub(crate) slots: usize,
    /// The bytes from one record to the next, or zero if [`GroupOffsets`] say.
    pub(crate) record: usize,
    pub(crate) parameters_first: usize,
}

/// Groups of uneven size. Group `k` starts at column `list[k] - skew * k`, and the list has a closing entry.
pub(crate) struct GroupOffsets<'a> {
    pub(crate) list: &'a Ints<'a>,
    pub(crate) skew: usize,
}

/// [`GroupOffsets`] on the CPU that rise from the first column to the last.
#[derive(Clone, Copy)]
pub(crate) struct CheckedOffsets<'a> {
    list: HostInts<'a>,
    skew: usize,
}

/// Where one group lies in the two tensors.
pub(crate) struct GroupSpan {
    /// The index of its first value.
    pub(crate) value: usize,
    /// The number of its values.
    pub(crate) count: usize,
    /// The codes that it has room for.
    pub(crate) slots: usize,
    /// The bytes at which its codes and its parameters start.
    pub(crate) codes: usize,
    pub(crate) parameters: usize,
}

/// The rows of a shape, and the extent of its last axis. A scalar is a row of one.
pub(crate) fn rows_and_width(shape: &[usize]) -> (usize, usize) {
    let Some((&width, outer)) = shape.split_last() else { return (1, 1) };
    (outer.iter().fold(1, |rows, &extent| extent.saturating_mul(rows)), width)
}

pub(crate) fn with_width(shape: &[usize], width: usize) -> Vec<usize> {
    if shape.is_empty() && width == 1 { Vec::new() } else { [&shape[..shape.len().max(1) - 1], &[width]].concat() }
}

fn bad_shape(shape: &[usize], rule: impl Display) -> Error {
    Error::bad_argument("input", format_args!("`input` has shape {shape:?}, but {rule}"))
}

impl Layout {
    pub(crate) fn of_values(format: &Format, shape: &[usize]) -> Result<Self> {
        let (rows, width) = rows_and_width(shape);
        let kind = format.codec.kind;
        if width > 1 << 56 {
            return Err(bad_shape(shape, "a row may have at most 2^56 values"));
        }
        let group_size = format.group_size.unwrap_or(width);
        let groups = format.group_size.map_or(1, |size| width.div_ceil(size));
        let slots = match format.group_size {
            Some(_) if kind == Kind::Msfp => 0,
            Some(size) => size,
            None => width.next_multiple_of(format.multiple),
        };
        if !(slots * kind.bits()).is_multiple_of(8) {
            let per_byte = 8 / kind.bits();
            return Err(bad_shape(
                shape,
                format_args!("a row needs a multiple of {per_byte} values to fill whole bytes"),
            ));
        }
        let record = slots.max(group_size) * kind.bits() / 8 + kind.parameter_bytes();
        let row_bytes = if kind == Kind::Msfp { 4 * width } else { groups * record };
        Ok(Self {
            rows,
            width,
            row_bytes,
            groups,
            group_size,
            slots,
            record,
            parameters_first: format.parameters_first.into(),
        })
    }

    /// With all padding counted as values.
    pub(crate) fn of_codes(format: &Format, shape: &[usize]) -> Result<Self> {
        let (rows, len) = rows_and_width(shape);
        let kind = format.codec.kind;
        let bytes = len * format.dtype().size();
        let parameters = kind.parameter_bytes();
        let width = match format.group_size {
            Some(group) if kind != Kind::Msfp => {
                let record = group * kind.bits() / 8 + parameters;
                if !bytes.is_multiple_of(record) {
                    return Err(bad_shape(shape, format_args!("a row must hold whole groups of {record} bytes")));
                }
                (bytes / record).saturating_mul(group)
            }
            _ => {
                let short = || {
                    bad_shape(shape, format_args!("a row needs at least the {parameters} bytes of a scale and a bias"))
                };
                bytes.checked_sub(parameters).ok_or_else(short)?.saturating_mul(8) / kind.bits()
            }
        };
        Self::of_values(&Format { multiple: 1, ..*format }, &[rows, width])
    }

    /// For 8-bit rows with `groups` groups of uneven size, which [`GroupOffsets`] give.
    pub(crate) fn mixed(rows: usize, width: usize, groups: usize) -> Self {
        let group_size = width.div_ceil(groups.max(1));
        Self {
            rows,
            width,
            row_bytes: width + 8 * groups,
            groups,
            group_size,
            slots: 0,
            record: 0,
            parameters_first: 0,
        }
    }

    /// For an elementwise format, the same bytes as one row of equal chunks, which balances the work.
    pub(crate) fn simplified(self, kind: Kind) -> Self {
        if !kind.is_elementwise() {
            return self;
        }
        let width = self.rows * self.width;
        let record = CHUNK * kind.bits() / 8;
        let row_bytes = self.rows * self.row_bytes;
        let groups = width.div_ceil(CHUNK);
        Self { rows: 1, width, row_bytes, groups, group_size: CHUNK, slots: 0, record, ..self }
    }

    /// Group `k` of a row.
    #[inline(always)]
    pub(crate) fn locate(&self, kind: Kind, offsets: Option<CheckedOffsets<'_>>, row: usize, k: usize) -> GroupSpan {
        let [start, end] = match offsets {
            Some(CheckedOffsets { list, skew }) => [k, k + 1].map(|k| list.get(k) as usize - skew * k),
            None => [k * self.group_size, self.width.min((k + 1) * self.group_size)],
        };
        let slots = if self.slots == 0 { end - start } else { self.slots };
        let record = row * self.row_bytes + if self.record == 0 { start + 8 * k } else { k * self.record };
        let parameters_first = self.parameters_first != 0;
        let codes = if parameters_first { record + kind.parameter_bytes() } else { record };
        let parameters = if parameters_first { record } else { record + slots * kind.bits() / 8 };
        GroupSpan { value: row * self.width + start, count: end - start, slots, codes, parameters }
    }

    /// What group `k` records as its padding. Before the last group that is about minus the groups that follow.
    pub(crate) fn padding(&self, k: usize) -> i32 {
        let rest = self.width - k * self.group_size;
        let ahead = if self.rows == 1 { self.groups - 1 - k } else { rest / self.group_size };
        if rest <= self.group_size { (self.group_size - rest) as i32 } else { -(ahead.min(i32::MAX as usize) as i32) }
    }

    /// Runs `task` in parallel on ranges of groups, numbered through all rows.
    pub(crate) fn for_ranges(
        &self,
        op: &fbgemm_segments::Operator<'_>,
        task: &(dyn Fn(std::ops::Range<usize>) -> Result<()> + Sync),
    ) -> Result<()> {
        op.try_ranges(self.rows * self.groups, (1usize << 16).div_ceil(self.group_size + 16), task)
    }
}

impl GroupOffsets<'_> {
    /// The offsets on the CPU, if they rise from the first column to the last.
    pub(crate) fn checked(&self, width: usize) -> Result<CheckedOffsets<'_>> {
        let list = self.list.host()?;
        let mut floor = 0;
        for k in 0..list.len() {
            let skipped = (self.skew * k) as i64;
            let clamped = match k {
                _ if k == list.len() - 1 => width as i64,
                0 => 0,
                _ => list.get(k).saturating_sub(skipped).clamp(floor, width as i64),
            };
            if list.get(k) != clamped + skipped {
                return Err(self.bad_offset(k, list.get(k), clamped + skipped));
            }
            floor = clamped;
        }
        Ok(CheckedOffsets { list, skew: self.skew })
    }

    fn bad_offset(&self, position: usize, found: i64, nearest: i64) -> Error {
        // Without a skew, the offsets are a prefix sum that the operator made, and only the total can be wrong.
        if self.skew == 0 { bad_width(found, nearest) } else { bad_offset(position as i64, found, nearest) }
    }
}

pub(crate) fn bad_width(actual: i64, given: i64) -> Error {
    Error::invalid("output_last_dim", format_args!("{actual}, the values in a row"), given)
}

/// `nearest` is the good offset that is closest to the one that was found.
pub(crate) fn bad_offset(position: i64, found: i64, nearest: i64) -> Error {
    let expected = format_args!("{nearest}, for the offsets to rise by 8 or more from 0 to the bytes of a row");
    Error::out_of_bounds("D_offsets", position, expected, found)
}
