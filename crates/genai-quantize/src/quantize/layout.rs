//! A checked quantization, as the CPU and the kernel get it.
//!
//! A block is the elements that share a scale. A stretch is the part of a block in one row, or a piece of that.

use crate::formats::{Kind, micro_index};

/// How the range of a block gives its scale. `rule.rs` has the formulas.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rule {
    /// There is no range: values are multiplied by the factor, and divided by the given scale.
    Given,
    Fp8,
    /// As `Fp8`, by a product with the scale's reciprocal.
    Fp8Reciprocal,
    Int8,
    Int4,
    Int4Zeros,
    Nvfp4,
    Mx,
    /// As `Nvfp4`, where what is given is the largest magnitude of all.
    Nvfp4ByLargest,
    /// The scale is the largest magnitude.
    Largest,
}

/// Where the scales lie.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    Strided,
    /// In tiles: see `micro_index`.
    Micro,
    /// Each group of rows has a matrix of blocks by rows.
    ByGroup,
}

/// What a walk over the stretches does.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pass {
    /// Everything, for blocks of one stretch.
    Whole,
    FindMaxima,
    UseMaxima,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    /// These three may be absent.
    pub codes: *mut u8,
    pub scales: *mut u8,
    pub zeros: *mut f32,
    /// The bits of each block's largest magnitude, between the passes.
    pub maxima: *mut u32,
    /// These three are single numbers, and may be absent.
    pub bound: *const f32,
    pub given: *const f32,
    pub seed: *const u64,
    /// The elements of a stretch, and the stretches of a row.
    pub length: usize,
    pub stretches: usize,
    pub block: [usize; 2],
    /// The blocks of a row.
    pub across: usize,
    pub scale_strides: [usize; 2],
    /// For MX, what the largest magnitude is divided by, and what is added to that quotient's bits to round it.
    pub factor: f32,
    pub carry: u32,
    /// The kind that values are rounded to, and the kind that they are stored as. A float holds the code's value.
    pub code_kind: Kind,
    pub stored_kind: Kind,
    pub scale_kind: Kind,
    pub rule: Rule,
    pub order: Order,
    pub pass: Pass,
}

// SAFETY: only the functions that quantize follow the pointers, and their tasks write apart.
unsafe impl Sync for Layout {}
// SAFETY: as above.
unsafe impl Sync for super::source::Rows {}

impl Layout {
    /// Where the scale of a block lies, unless the order is by group.
    pub fn scale_index(&self, down: usize, across: usize) -> usize {
        match self.order {
            Order::Micro => micro_index(down, across, self.across),
            _ => down * self.scale_strides[0] + across * self.scale_strides[1],
        }
    }
}
