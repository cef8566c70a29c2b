//! An operand of a GEMM, with its scales.

use fbgemm_core::View;

#[derive(Clone, Copy, Debug)]
#[expect(clippy::large_enum_variant, reason = "it is built once for a call, and a box would allocate")]
pub(super) enum Codes<'a> {
    Plain,
    Fp4,
    Int4 { scales: View<'a>, zeros: Option<View<'a>>, shuffled: bool },
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Blocks<'a> {
    None,
    Strided { scales: View<'a>, size: [usize; 2], by_group: bool },
    Micro { scales: View<'a>, starts: Option<View<'a>>, columns: Option<usize> },
}

/// An operand of a [`Product`](crate::Product): rows of K elements, with any strides, and what scales them.
///
/// For a batch of matrices, each tensor of scales has the batch's axis in front.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Matrix<'a> {
    pub(super) view: View<'a>,
    pub(super) codes: Codes<'a>,
    pub(super) blocks: Blocks<'a>,
    pub(super) scale: Option<View<'a>>,
}

impl<'a> Matrix<'a> {
    /// Elements of BF16, F16, either FP8 type or I8.
    pub fn new(elements: impl Into<View<'a>>) -> Self {
        Self { view: elements.into(), codes: Codes::Plain, blocks: Blocks::None, scale: None }
    }

    /// Bytes of two E2M1 numbers, the first in the low nibble.
    pub fn fp4(bytes: impl Into<View<'a>>) -> Self {
        Self { codes: Codes::Fp4, ..Self::new(bytes) }
    }

    /// Bytes of two signed integers, the first in the low nibble, which stand for `code * scale + zero`.
    ///
    /// `scales` and `zeros` are `[groups, rows]`, where a row is cut into equal groups whose size is a multiple of 8.
    pub fn int4(bytes: impl Into<View<'a>>, scales: impl Into<View<'a>>, zeros: Option<View<'a>>) -> Self {
        Self { codes: Codes::Int4 { scales: scales.into(), zeros, shuffled: false }, ..Self::new(bytes) }
    }

    /// As [`Matrix::int4`], for the result of [`shuffle_int4`](crate::shuffle_int4).
    pub fn shuffled_int4(bytes: impl Into<View<'a>>, scales: impl Into<View<'a>>, zeros: Option<View<'a>>) -> Self {
        Self { codes: Codes::Int4 { scales: scales.into(), zeros, shuffled: true }, ..Self::new(bytes) }
    }

    /// Multiplies everything by one scale, or each row by its own.
    pub fn with_scale(self, scale: impl Into<View<'a>>) -> Self {
        Self { scale: Some(scale.into()), ..self }
    }

    /// Multiplies each block of `size[0]` rows and `size[1]` columns by its element of the matrix `scales`.
    pub fn with_block_scales(self, scales: impl Into<View<'a>>, size: [usize; 2]) -> Self {
        Self { blocks: Blocks::Strided { scales: scales.into(), size, by_group: false }, ..self }
    }

    /// Multiplies each block of 32 elements by an E8M0 scale (MX), or each block of 16 by an E4M3 one (NVFP4).
    ///
    /// The scales are swizzled into tiles of 128 rows by 4 blocks, as a [`Quantizer`](crate::Quantizer) writes them.
    /// Each group of a grouped GEMM has whole tiles of its own.
    pub fn with_micro_scales(self, scales: impl Into<View<'a>>) -> Self {
        self.micro_scales_from(scales, None, None)
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl<'a> Matrix<'a> {
    /// For groups along M with a scale for every `columns` columns, where each group has its scales transposed.
    pub fn block_scales_by_group(self, scales: impl Into<View<'a>>, columns: usize) -> Self {
        Self { blocks: Blocks::Strided { scales: scales.into(), size: [1, columns], by_group: true }, ..self }
    }

    /// As [`Matrix::with_micro_scales`], for groups along M whose scales begin at the rows `starts`, or for blocks of
    /// 16 or 32 `columns` whatever the scales' type.
    pub fn micro_scales_from(
        self,
        scales: impl Into<View<'a>>,
        starts: Option<View<'a>>,
        columns: Option<usize>,
    ) -> Self {
        Self { blocks: Blocks::Micro { scales: scales.into(), starts, columns }, ..self }
    }
}
