//! The checks of offsets, lengths, indices and size hints, and the errors for what they find.
//!
//! On the CPU a check that returns `Ok` proves its condition, and later loops may rely on it. On a GPU it is a launch
//! that only reports, so a kernel must still clamp what it reads. `checks.cuh` does both, and saves the launch.

#[cfg(feature = "gpu")]
pub mod gpu;

use crate::{Int, Ints, Operator, Size, each_int};
use fbgemm_core::internal::on_device;
use fbgemm_core::{Error, Result};

/// The condition that a value has failed to meet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
#[repr(u32)]
pub enum Violation {
    AtLeast,
    AtMost,
    Exactly,
    /// An index into `bound` things.
    Below,
    /// An entry of a permutation, which is also at another position.
    Distinct,
    /// Lengths add up to `found`, and there are only `bound` rows. There is no position.
    SumAtMost,
    /// A size is `found`, and the data has `bound` rows. There is no position.
    Total,
    /// A tensor has `bound` rows, and a segment ends at `found`. There is no position.
    Rows,
    Multiple,
}

impl Violation {
    /// The error for `name[position]`, which is `found`.
    #[cold]
    pub fn error(self, name: &str, position: usize, found: i64, bound: i64) -> Error {
        let element = |expected| Error::out_of_bounds(name, position as i64, expected, found);
        match self {
            Self::AtLeast => element(format!("at least {bound}")),
            Self::AtMost => element(format!("at most {bound}")),
            Self::Exactly => element(bound.to_string()),
            Self::Below => element(format!("at least 0 and below {bound}")),
            Self::Multiple => element(format!("a multiple of {bound}")),
            Self::Distinct => element("distinct from every other element".into()),
            Self::SumAtMost => {
                Error::bad_argument(name, format_args!("the sum of `{name}` must be at most {bound}, but is {found}"))
            }
            Self::Total => Error::invalid(name, format_args!("{bound}, the total length of the segments"), found),
            Self::Rows => {
                Error::invalid(name, format_args!("at least {found} rows long"), format_args!("{bound} rows long"))
            }
        }
    }
}

/// A size that came as a signed number.
pub fn size(name: &'static str, value: i64) -> Result<Size> {
    usize::try_from(value).map(|value| Size { name, value }).map_err(|_| Error::invalid(name, "at least 0", value))
}

/// The rows that `offsets` span: `hint` if there is one, unchecked, and else the last offset, which waits for a GPU.
pub fn total(op: &Operator<'_>, offsets: &Ints<'_>, name: &'static str, hint: Option<usize>) -> Result<Size> {
    if let Some(value) = hint {
        return Ok(Size { name, value });
    }
    let Some(last) = offsets.len().checked_sub(1) else { return Ok(Size { name, value: 0 }) };
    let total = offsets.read(op, last)?;
    size(name, total).map_err(|_| Violation::AtLeast.error(offsets.name(), last, total, 0))
}

/// `found`, which is `name[position]`, as an index into `count` things.
#[inline(always)]
pub fn index(name: &str, position: usize, found: i64, count: usize) -> Result<usize> {
    if (found as u64) < count as u64 {
        Ok(found as usize)
    } else {
        Err(Violation::Below.error(name, position, found, count as i64))
    }
}

/// `found`, which is `name[position]`, if it is from `low` to `high`.
#[inline(always)]
pub fn within(name: &str, position: usize, found: i64, low: usize, high: usize) -> Result<usize> {
    if found < low as i64 {
        Err(Violation::AtLeast.error(name, position, found, low as i64))
    } else if found as usize > high {
        Err(Violation::AtMost.error(name, position, found, high as i64))
    } else {
        Ok(found as usize)
    }
}

/// What a whole list must be.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
#[repr(u32)]
enum ListKind {
    Indices,
    Lengths,
    Offsets,
    Partition,
}

/// Every element is at least 0 and below `count`.
pub fn indices(op: &Operator<'_>, list: &Ints<'_>, count: usize) -> Result<()> {
    on_device!(run(op, list, ListKind::Indices, count))
}

/// Every element is from 0 to `longest`.
pub fn lengths(op: &Operator<'_>, list: &Ints<'_>, longest: usize) -> Result<()> {
    on_device!(run(op, list, ListKind::Lengths, longest))
}

/// The elements never decrease, and are from 0 to `rows`.
pub fn offsets(op: &Operator<'_>, list: &Ints<'_>, rows: usize) -> Result<()> {
    on_device!(run(op, list, ListKind::Offsets, rows))
}

/// As [`offsets`], and the first is 0 and the last is `rows`.
pub fn partition(op: &Operator<'_>, list: &Ints<'_>, rows: usize) -> Result<()> {
    on_device!(run(op, list, ListKind::Partition, rows))
}

mod cpu {
    use super::{Int, Ints, ListKind, Operator, Result, Violation, each_int};

    pub(super) fn run(op: &Operator<'_>, list: &Ints<'_>, kind: ListKind, bound: usize) -> Result<()> {
        let bound = i64::try_from(bound).unwrap_or(i64::MAX);
        each_int!(list.host()?, |values| run_as(op, list.name(), values, kind, bound))
    }

    fn run_as<T: Int>(op: &Operator<'_>, name: &str, values: &[T], kind: ListKind, bound: i64) -> Result<()> {
        let ordered = matches!(kind, ListKind::Offsets | ListKind::Partition);
        let high = bound - i64::from(kind == ListKind::Indices);
        op.try_ranges(values.len(), 1 << 17, &|range| {
            // The loops without an early exit are vectorised. The one that finds the position runs only after a fault.
            let part = &values[range.start.saturating_sub(1)..range.end];
            let valid = if ordered {
                let ascending = part.iter().zip(&part[1..]).fold(true, |valid, (a, b)| valid & (a <= b));
                ascending && part[0].to_i64() >= 0 && part[part.len() - 1].to_i64() <= high
            } else {
                high >= 0 && part.iter().fold(0, |signs, v| signs | v.to_i64() | high.wrapping_sub(v.to_i64())) >= 0
            };
            if valid {
                return Ok(());
            }
            for at in range {
                let found = values[at].to_i64();
                let low = if ordered && at > 0 { values[at - 1].to_i64().max(0) } else { 0 };
                if kind == ListKind::Indices {
                    super::index(name, at, found, bound as usize)?;
                } else if found < low {
                    return Err(Violation::AtLeast.error(name, at, found, low));
                } else if found > high {
                    return Err(Violation::AtMost.error(name, at, found, high));
                }
            }
            Ok(())
        })?;
        if kind == ListKind::Partition && !values.is_empty() {
            for (at, expected) in [(0, 0), (values.len() - 1, bound)] {
                if values[at].to_i64() != expected {
                    return Err(Violation::Exactly.error(name, at, values[at].to_i64(), expected));
                }
            }
        }
        Ok(())
    }
}
