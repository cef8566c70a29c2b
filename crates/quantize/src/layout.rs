//! Where each group's values, codes and parameters lie. `layout.cuh` is the GPU's side.

use crate::Format;
use crate::codec::Kind;
use fbgemm_core::{Error, Result};
use fbgemm_segments::{HostInts, Ints};

/// Formats without groups are worked on in pieces of this many values.
const PIECE: usize = 512;

/// A quantized row is one record per group, and a record is the group's codes and its parameters.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) rows: usize,
    /// The values in a row.
    pub(crate) width: usize,
    pub(crate) row_bytes: usize,
    /// The groups in a row, and the values in each but the last.
    pub(crate) groups: usize,
    pub(crate) group: usize,
    /// The codes that a record has room for, or zero if that is as many as its group has values.
    pub(crate) slots: usize,
    /// The bytes from one record to the next, or zero if [`Borders`] say.
    pub(crate) record: usize,
    pub(crate) parameters_first: usize,
}

/// Groups of uneven size. Group `k` starts at column `list[k] - skew * k`, and the list has a closing entry.
pub(crate) struct Borders<'a> {
    pub(crate) list: &'a Ints<'a>,
    pub(crate) skew: usize,
}

/// One group.
pub(crate) struct Place {
    /// Its first value, and their number.
    pub(crate) value: usize,
    pub(crate) count: usize,
    pub(crate) slots: usize,
    /// The bytes at which its codes and its parameters start.
    pub(crate) codes: usize,
    pub(crate) parameters: usize,
}

/// The rows of a shape, and the extent of its last axis. A scalar is a row of one.
pub(crate) fn split(shape: &[usize]) -> (usize, usize) {
    shape.split_last().map_or((1, 1), |(&width, rest)| (rest.iter().fold(1, |rows, &n| n.saturating_mul(rows)), width))
}

pub(crate) fn with_width(shape: &[usize], width: usize) -> Vec<usize> {
    if shape.is_empty() && width == 1 { Vec::new() } else { [&shape[..shape.len().max(1) - 1], &[width]].concat() }
}

impl Layout {
    pub(crate) fn of_values(format: &Format, shape: &[usize]) -> Result<Self> {
        let (rows, width) = split(shape);
        let kind = format.codec.kind;
        let wrong = |expected: &str| Error::invalid("input", expected, format_args!("of shape {shape:?}"));
        if width > 1 << 56 {
            return Err(wrong("at most 2^56 wide"));
        }
        let (groups, group, slots) = match format.group {
            Some(group) => (width.div_ceil(group), group, if kind == Kind::Msfp { 0 } else { group }),
            None => (1, width, width.next_multiple_of(format.multiple)),
        };
        if !(slots * kind.bits()).is_multiple_of(8) {
            return Err(wrong(&format!("a multiple of {} wide, to fill whole bytes", 8 / kind.bits())));
        }
        let record = slots.max(group) * kind.bits() / 8 + kind.parameter_bytes();
        let row_bytes = if kind == Kind::Msfp { 4 * width } else { groups * record };
        Ok(Self {
            rows,
            width,
            row_bytes,
            groups,
            group,
            slots,
            record,
            parameters_first: format.parameters_first.into(),
        })
    }

    /// With all padding counted as values.
    pub(crate) fn of_codes(format: &Format, shape: &[usize]) -> Result<Self> {
        let (rows, len) = split(shape);
        let kind = format.codec.kind;
        let bytes = len * format.dtype().size();
        let parameters = kind.parameter_bytes();
        let wrong = |expected| Error::invalid("input", expected, format_args!("of shape {shape:?}"));
        let width = match format.group {
            Some(group) if kind != Kind::Msfp => {
                let record = group * kind.bits() / 8 + parameters;
                if !bytes.is_multiple_of(record) {
                    return Err(wrong(format!("rows of whole groups, which have {record} bytes")));
                }
                (bytes / record).saturating_mul(group)
            }
            _ => {
                let short = || wrong(format!("rows with at least the {parameters} bytes of a scale and a bias"));
                bytes.checked_sub(parameters).ok_or_else(short)?.saturating_mul(8) / kind.bits()
            }
        };
        Self::of_values(&Format { multiple: 1, ..*format }, &[rows, width])
    }

    /// For 8-bit rows with `groups` groups of uneven size, which [`Borders`] give.
    pub(crate) fn mixed(rows: usize, width: usize, groups: usize) -> Self {
        let group = width.div_ceil(groups.max(1));
        Self { rows, width, row_bytes: width + 8 * groups, groups, group, slots: 0, record: 0, parameters_first: 0 }
    }

    /// The same bytes as the kernels go through them best.
    pub(crate) fn simplified(self, kind: Kind) -> Self {
        if !kind.is_elementwise() {
            return self;
        }
        let width = self.rows * self.width;
        let record = PIECE * kind.bits() / 8;
        let row_bytes = self.rows * self.row_bytes;
        let groups = width.div_ceil(PIECE);
        Self { rows: 1, width, row_bytes, groups, group: PIECE, slots: 0, record, ..self }
    }

    /// Group `k` of a row. The borders have been checked.
    #[inline(always)]
    pub(crate) fn place(&self, kind: Kind, borders: Option<(HostInts<'_>, usize)>, row: usize, k: usize) -> Place {
        let [start, end] = match borders {
            Some((list, skew)) => [k, k + 1].map(|k| list.get(k) as usize - skew * k),
            None => [k * self.group, self.width.min((k + 1) * self.group)],
        };
        let slots = if self.slots == 0 { end - start } else { self.slots };
        let record = row * self.row_bytes + if self.record == 0 { start + 8 * k } else { k * self.record };
        let (codes, parameters) = match self.parameters_first {
            0 => (record, record + slots * kind.bits() / 8),
            _ => (record + kind.parameter_bytes(), record),
        };
        Place { value: row * self.width + start, count: end - start, slots, codes, parameters }
    }

    /// What group `k` records as its padding. Before the last group that is about minus the groups that follow.
    pub(crate) fn padding(&self, k: usize) -> i32 {
        let rest = self.width - k * self.group;
        let ahead = if self.rows == 1 { self.groups - 1 - k } else { rest / self.group };
        if rest <= self.group { (self.group - rest) as i32 } else { -(ahead.min(i32::MAX as usize) as i32) }
    }

    /// Runs `task` in parallel on ranges of groups, numbered through all rows.
    pub(crate) fn for_ranges(
        &self,
        op: &fbgemm_segments::Operator<'_>,
        task: &(dyn Fn(std::ops::Range<usize>) -> Result<()> + Sync),
    ) -> Result<()> {
        op.try_ranges(self.rows * self.groups, (1usize << 16).div_ceil(self.group + 16), task)
    }
}

impl Borders<'_> {
    /// The borders on the CPU, if they rise from the first column to the last.
    pub(crate) fn checked(&self, width: usize) -> Result<(HostInts<'_>, usize)> {
        let list = self.list.host()?;
        let mut floor = 0;
        for k in 0..list.len() {
            let skipped = (self.skew * k) as i64;
            let held = match k {
                _ if k == list.len() - 1 => width as i64,
                0 => 0,
                _ => list.get(k).saturating_sub(skipped).clamp(floor, width as i64),
            };
            if list.get(k) != held + skipped {
                return Err(bad_border([self.skew as i64, k as i64, list.get(k), held + skipped]));
            }
            floor = held;
        }
        Ok((list, self.skew))
    }
}

/// Words the skew, a position, the border there and the nearest good one. Without a skew, the borders are sums that
/// the operator made, and only the last can be wrong.
pub(crate) fn bad_border([skew, position, found, nearest]: [i64; 4]) -> Error {
    if skew == 0 {
        return Error::invalid("output_last_dim", format_args!("{found}, the values in a row"), nearest);
    }
    let expected = format_args!("{nearest}, for the offsets to rise by 8 or more from 0 to the bytes of a row");
    Error::out_of_bounds("D_offsets", position, expected, found)
}
