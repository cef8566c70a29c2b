//! Where the squares are, and their division into tasks. `squares.cuh` is the GPU's side.

#[cfg(feature = "gpu")]
use crate::offsets::DeviceOffsets;
use crate::offsets::Offsets;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Result, View};
use fbgemm_segments::Operator;
use fbgemm_segments::check::Violation;
use std::ops::Range;

/// The elements that a task takes on the CPU.
const TASK_ELEMENTS: usize = 1 << 15;
/// No square has a longer side, so that a side's square cannot overflow.
pub(super) const LONGEST_SIDE: usize = 1 << 31;

/// A contiguous form of the vector `name`.
pub(super) fn vector<'a>(op: &Operator<'_>, name: &str, view: View<'a>) -> Result<Dense<'a>> {
    validate::device(name, &view, op)?;
    validate::axes::<1>(name, &view)?;
    Dense::new(op, view)
}

/// Unchecked squares.
pub(super) struct Squares<'a> {
    pub offsets: Offsets<'a>,
    /// As many segments, each of which must be empty or have one row more than its square.
    pub sources: Option<Offsets<'a>>,
    /// A longer side is an error.
    pub max_side: usize,
}

/// A checked square.
#[derive(Clone, Copy)]
pub(super) struct Square {
    pub segment: usize,
    pub start: usize,
    pub side: usize,
    /// The first row of its segment of the sources.
    pub source: usize,
}

impl<'a> Squares<'a> {
    pub fn new(op: &Operator<'_>, name: &'static str, offsets: View<'a>, elements: usize) -> Result<Self> {
        Ok(Self { offsets: Offsets::new(op, name, offsets, elements)?, sources: None, max_side: LONGEST_SIDE })
    }

    pub fn at_most(self, side: usize) -> Self {
        Self { max_side: side.min(LONGEST_SIDE), ..self }
    }

    /// Checks the squares on the CPU.
    pub fn checked(&self, op: &Operator<'_>) -> Result<Vec<Square>> {
        let offsets = self.offsets.checked(op)?;
        let sources = self.sources.as_ref().map(|sources| sources.checked(op)).transpose()?;
        let square = |segment| {
            let Range { start, end } = offsets.range(segment);
            let source = sources.map(|sources| sources.range(segment));
            let side = source.as_ref().map_or((end - start).isqrt(), |source| source.len().saturating_sub(1));
            let due = start + side.min(self.max_side).pow(2);
            if end != due || side > self.max_side {
                let violation = if side > self.max_side { Violation::AtMost } else { Violation::Exactly };
                return Err(violation.error(self.offsets.list.name(), segment + 1, end as i64, due as i64));
            }
            Ok(Square { segment, start, side, source: source.map_or(0, |source| source.start) })
        };
        (0..offsets.segments()).map(square).collect()
    }

    /// Checks the squares, and calls `each` in parallel with disjoint ranges of their rows that cover them all.
    pub fn for_each_band(&self, op: &Operator<'_>, each: &(dyn Fn(Square, Range<usize>) + Sync)) -> Result<()> {
        let squares = self.checked(op)?;
        op.parallel_ranges(self.offsets.rows, TASK_ELEMENTS, &|elements| {
            let first = squares.partition_point(|square| square.start + square.side.pow(2) <= elements.start);
            let touched = squares[first..].iter().take_while(|square| square.start < elements.end);
            for &square in touched.filter(|square| square.side > 0) {
                // A row belongs to the task that has its first element.
                let row_at = |element: usize| element.saturating_sub(square.start).div_ceil(square.side);
                each(square, row_at(elements.start)..row_at(elements.end).min(square.side));
            }
        });
        Ok(())
    }

    #[cfg(feature = "gpu")]
    pub fn device(&self) -> DeviceSquares {
        DeviceSquares {
            offsets: self.offsets.device(),
            sources: self.sources.as_ref().unwrap_or(&self.offsets).device(),
            max_side: self.max_side,
            has_sources: self.sources.is_some().into(),
        }
    }

    /// The blocks of a kernel that calls `for_each_band`.
    #[cfg(feature = "gpu")]
    pub fn blocks(&self) -> usize {
        let work = self.offsets.rows.max(8 * self.offsets.segments());
        fbgemm_gpu::grid_stride_blocks(work, THREADS / 32 * GROUP_ELEMENTS)
    }
}

#[cfg(feature = "gpu")]
pub(super) const THREADS: usize = 128;
/// The elements that a group of 32 lanes takes after each search.
#[cfg(feature = "gpu")]
const GROUP_ELEMENTS: usize = 2048;

#[cfg(feature = "gpu")]
fbgemm_codegen::header!("squares.cuh", types(DeviceSquares), constants(THREADS, GROUP_ELEMENTS));

/// [`Squares`] as a kernel's parameter.
#[cfg(feature = "gpu")]
#[repr(C)]
#[derive(Clone, Copy, fbgemm_codegen::DeviceType)]
pub(super) struct DeviceSquares {
    offsets: DeviceOffsets,
    sources: DeviceOffsets,
    max_side: usize,
    has_sources: u32,
}
