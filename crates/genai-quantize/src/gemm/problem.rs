//! A checked GEMM, as the CPU and the kernels get it: `x` is `[M, K]`, `w` is `[N, K]`, and the output is `[M, N]`.

use crate::formats::ElementType;
use fbgemm_core::View;

#[cfg(feature = "gpu")]
fbgemm_codegen::header!("problem.cuh", types(super::gpu::GemmParams));

/// In elements.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) struct Strides {
    pub group: usize,
    pub row: usize,
    pub k: usize,
}

impl Strides {
    pub const ZERO: Self = Self { group: 0, row: 0, k: 0 };
}

/// A tensor of `[groups, rows, K]`, or a null pointer if there is none.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) struct Strided {
    pub data: *const u8,
    pub strides: Strides,
    pub element_type: ElementType,
}

// SAFETY: nothing writes through the pointer.
unsafe impl Sync for Strided {}

impl Strided {
    pub const NONE: Self = Self { data: std::ptr::null(), strides: Strides::ZERO, element_type: ElementType::F32 };

    pub fn new(view: View<'_>, strides: Strides) -> Self {
        Self { data: view.as_ptr(), strides, element_type: ElementType::of(view.dtype()) }
    }

    pub fn index(&self, group: usize, row: usize, k: usize) -> usize {
        group * self.strides.group + row * self.strides.row + k * self.strides.k
    }

    /// # Safety
    /// The tensor must be absent, or on the CPU with such an element.
    pub unsafe fn get(&self, group: usize, row: usize, k: usize, absent: f32) -> f32 {
        if self.data.is_null() {
            return absent;
        }
        // SAFETY: the caller's promise.
        unsafe { self.element_type.read(self.data, self.index(group, row, k)) }
    }
}

/// The scales that change along K.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) enum Scaling {
    None,
    /// A scale, and perhaps a zero point, for each quantization group of 4-bit integers.
    Affine,
    /// A lookup table of eight bytes for each such group: see `from_table`. The strides count tables.
    Tables,
    Blocks,
    /// Each group's scales are a matrix of blocks by rows, and `scales.strides.row` is the number of blocks.
    BlocksByGroup,
    /// Swizzled: see `micro_index`. Where they lie depends on the groups' sizes, so each access is checked.
    Micro,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) struct Operand {
    /// The strides of packed codes count bytes. Shuffled codes have only that of the group.
    pub codes: Strided,
    pub scales: Strided,
    pub zeros: Strided,
    /// These are applied in the epilogue.
    pub row_scales: Strided,
    /// M or N, in one matrix.
    pub rows: usize,
    /// The extents of the block that one of `scales` is for.
    pub block_rows: usize,
    pub block_k: usize,
    /// How many micro scales there are.
    pub scale_count: usize,
    pub scaling: Scaling,
    /// The number by which a kernel's report names the scales.
    pub scales_name: u32,
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) enum Grouping {
    /// Each group has a whole matrix of each operand.
    Batched,
    /// As `Batched`, but only the first rows of `x` count.
    Padded,
    /// Groups have consecutive rows of `x`.
    AlongM,
    /// Groups have consecutive columns of both operands, as in a weight gradient.
    AlongK,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) struct Problem {
    pub x: Operand,
    pub w: Operand,
    pub bias: Strided,
    pub group_scales: Strided,
    pub out: *mut u8,
    pub k: usize,
    pub groups: usize,
    pub factor: f32,
    pub grouping: Grouping,
    /// Whether the groups' sizes come as their inclusive prefix sums.
    pub sizes_are_ends: u32,
    pub out_type: ElementType,
    /// Whether the result is added to what `out` holds.
    pub accumulate: u32,
}

// SAFETY: only the functions that run a GEMM write to `out`, and their tasks write apart.
unsafe impl Sync for Problem {}

impl Problem {
    /// The matrices of the output.
    pub fn matrices(&self) -> usize {
        if self.grouping == Grouping::AlongM { 1 } else { self.groups }
    }
}
