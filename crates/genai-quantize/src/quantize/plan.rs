//! A checked quantization, as the CPU and the kernel get it.
//!
//! A block is the elements that share a scale, and its amax is their largest magnitude. A chunk is the part of a block
//! that lies in one row, or a piece of that.

use crate::formats::{ElementType, micro_index};
use fbgemm_core::DType;

/// How the range of a block gives its scale. `rule.rs` has the formulas.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) enum ScaleRule {
    /// There is no range: values are multiplied by the factor, and divided by the given scale.
    Given,
    Fp8,
    /// As `Fp8`, by a product with the scale's reciprocal.
    Fp8Reciprocal,
    Int8,
    Int4,
    Int4Zeros,
    // The kernel relies on the rules that only multiply coming last.
    Nvfp4,
    Mx,
    /// As `Nvfp4`, where what is given is the tensor's amax.
    Nvfp4ByAmax,
    /// As `Nvfp4`, with the power of two that MXFP4 would take.
    Nvfp4PowerOfTwo,
    /// The scale is the amax.
    Amax,
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) enum ScaleLayout {
    Strided,
    /// See `micro_index`.
    Swizzled,
    /// Each group of rows has a matrix of blocks by rows.
    ByGroup,
}

/// What a walk over the chunks does.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) enum Pass {
    /// Everything, for blocks of one chunk.
    Single,
    FindAmax,
    UseAmax,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) struct QuantizePlan {
    /// These three may be null.
    pub codes: *mut u8,
    pub scales: *mut u8,
    pub zeros: *mut f32,
    /// The bits of each block's amax, between the passes.
    pub amax: *mut u32,
    /// These three are single numbers, and may be null. A stack may be given one for each group.
    pub upper_bound: *const u8,
    pub given: *const f32,
    pub seed: *const u64,
    pub chunk_length: usize,
    pub chunks_per_row: usize,
    pub block_rows: usize,
    pub block_columns: usize,
    pub blocks_per_row: usize,
    pub scale_row_stride: usize,
    pub scale_column_stride: usize,
    /// What `ScaleRule::Given` multiplies by, what MX divides the amax by, or the least amax of `ScaleRule::Fp8`.
    pub factor: f32,
    /// What MX adds to that quotient's bits to round it.
    pub carry: u32,
    /// The type that values are rounded to, and the type that they are stored as. A float holds the code's value.
    pub code_type: ElementType,
    pub stored_type: ElementType,
    pub scale_type: ElementType,
    pub bound_type: DType,
    pub rule: ScaleRule,
    pub scale_layout: ScaleLayout,
    pub pass: Pass,
}

// SAFETY: only the functions that quantize follow the pointers, and their tasks write apart.
unsafe impl Sync for QuantizePlan {}

impl QuantizePlan {
    /// Infinity if there is none.
    ///
    /// # Safety
    /// The plan must describe live memory on the CPU.
    pub unsafe fn read_upper_bound(&self) -> f32 {
        let bound = self.upper_bound;
        // SAFETY: the caller's promise, and the bound is one number of this type.
        unsafe {
            match self.bound_type {
                _ if bound.is_null() => f32::INFINITY,
                DType::F64 => bound.cast::<f64>().read() as f32,
                DType::I32 => bound.cast::<i32>().read() as f32,
                DType::I64 => bound.cast::<i64>().read() as f32,
                float => ElementType::of(float).read(bound, 0),
            }
        }
    }

    /// Where the scale of a block lies, unless the layout is by group.
    pub fn scale_index(&self, block_row: usize, block_column: usize) -> usize {
        match self.scale_layout {
            ScaleLayout::Swizzled => micro_index(block_row, block_column, self.blocks_per_row),
            _ => block_row * self.scale_row_stride + block_column * self.scale_column_stride,
        }
    }
}
