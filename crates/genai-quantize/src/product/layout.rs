//! A checked product, as the CPU and the kernels get it. `product.cuh` is the other side.
//!
//! A line is a row of `x` or of `w`, and a place is a position along the sum.

use crate::formats::Kind;
use fbgemm_core::View;

/// Numbers with a stride for each of three axes. They may be absent.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct Numbers {
    pub data: *const u8,
    pub group: usize,
    pub line: usize,
    pub place: usize,
    pub kind: Kind,
}

impl Numbers {
    pub const NONE: Self = Self { data: std::ptr::null(), group: 0, line: 0, place: 0, kind: Kind::F32 };

    pub fn new(view: View<'_>, [group, line, place]: [usize; 3]) -> Self {
        Self { data: view.as_ptr(), group, line, place, kind: Kind::of(view.dtype()) }
    }

    pub fn index(&self, group: usize, line: usize, place: usize) -> usize {
        group * self.group + line * self.line + place * self.place
    }

    /// # Safety
    /// The numbers must be absent, or on the CPU with such an element.
    pub unsafe fn get(&self, group: usize, line: usize, place: usize, absent: f32) -> f32 {
        // SAFETY: the caller's promise.
        if self.data.is_null() { absent } else { unsafe { self.kind.read(self.data, self.index(group, line, place)) } }
    }
}

/// The scales that change along the sum.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scaling {
    None,
    /// A scale, and perhaps a zero point, for each run of 4-bit integers.
    Affine,
    /// Eight bytes for each such run: see `from_table`. The strides count tables.
    Tables,
    Blocks,
    /// Each group's scales are a matrix of blocks by rows, and `scales.line` is the number of blocks.
    BlocksByGroup,
    /// In tiles: see `micro_index`. Where they lie depends on the groups' sizes, so each access is checked.
    Micro,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct Operand {
    /// The strides of packed codes count bytes. Shuffled codes have only that of the group.
    pub codes: Numbers,
    pub scales: Numbers,
    pub zeros: Numbers,
    /// A scale for each line, which is applied after the sum.
    pub outer: Numbers,
    /// In one matrix.
    pub lines: usize,
    pub block_lines: usize,
    pub block_places: usize,
    /// Of micro scales.
    pub scale_count: usize,
    pub scaling: Scaling,
    /// The number by which a kernel names the scales.
    pub name: u32,
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Grouping {
    /// Each group has a whole matrix of each operand.
    Batched,
    /// As `Batched`, but only the first rows of `x` count.
    Padded,
    /// Groups have consecutive rows of `x`.
    Stacked,
    /// Groups have consecutive places of both operands.
    Deep,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub x: Operand,
    pub w: Operand,
    pub bias: Numbers,
    /// A scale for each group.
    pub overall: Numbers,
    pub out: *mut u8,
    pub depth: usize,
    pub groups: usize,
    pub factor: f32,
    pub grouping: Grouping,
    /// Whether the sizes are running sums.
    pub ends: u32,
    pub out_kind: Kind,
    /// Whether the result is added to what `out` holds.
    pub adds: u32,
}

// SAFETY: only the functions that run a product follow the pointers, and their tasks write apart.
unsafe impl Sync for Layout {}

impl Layout {
    /// The matrices of the result.
    pub fn matrices(&self) -> usize {
        if self.grouping == Grouping::Stacked { 1 } else { self.groups }
    }
}
