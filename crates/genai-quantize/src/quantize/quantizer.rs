//! What a quantizer is told.

use super::plan::ScaleRule;
use crate::formats::ElementType;
use crate::stack::RowPlaces;
use fbgemm_core::{DType, View};
use fbgemm_quantize::ExponentRounding;

/// Which elements share a scale. All axes but the last count rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Granularity {
    /// The scale has no axes.
    Tensor,
    /// The scales have the input's axes but the last.
    Row,
    /// There is a scale for each position along the last axis.
    Column,
    /// The scales are a matrix, with an element for each block of this many rows and columns.
    Blocks([usize; 2]),
}

/// Turns F32, F16 or BF16 values into codes and scales, so that a value is about its code times its scale.
///
/// Codes are rounded to nearest, with ties to even, and saturate. NaN does not count towards a scale:
/// its code is NaN in FP8, and zero in the other formats.
///
/// ```
/// use fbgemm_core::{Context, DType, View};
/// use fbgemm_genai_quantize::{Granularity, Quantizer};
///
/// let context = Context::cpu();
/// let rows = View::from(&[896.0f32, 2.0, -448.0, 0.0]).reshape(&[2, 2])?;
/// let quantized = Quantizer::fp8(DType::F8E4M3, Granularity::Row).run(&context, rows)?;
/// assert_eq!(quantized.codes.view().as_bytes()?, [0x7E, 0x38, 0xFE, 0]);
/// assert_eq!(context.to_vec::<f32>(&quantized.scales.unwrap())?, [2.0, 1.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Quantizer<'a> {
    pub(super) name: &'static str,
    pub(super) rule: ScaleRule,
    pub(super) granularity: Granularity,
    /// What values are rounded to, and how they and their scales are stored.
    pub(super) code_type: ElementType,
    pub(super) dtype: DType,
    pub(super) scale_dtype: DType,
    pub(super) factor: f32,
    pub(super) rounding: ExponentRounding,
    pub(super) upper_bound: Option<View<'a>>,
    pub(super) given: Option<View<'a>>,
    pub(super) seed: Option<View<'a>>,
    /// These five say how the scales are laid out.
    pub(super) stack: Option<RowPlaces<View<'a>>>,
    pub(super) transposed: bool,
    pub(super) sizes: Option<View<'a>>,
    pub(super) swizzled: bool,
    pub(super) flat: bool,
}

impl<'a> Quantizer<'a> {
    fn new(rule: ScaleRule, dtype: DType, granularity: Granularity) -> Self {
        Self {
            name: "quantize",
            rule,
            granularity,
            code_type: ElementType::of(dtype),
            dtype,
            scale_dtype: DType::F32,
            factor: 1.0,
            rounding: ExponentRounding::Ceil,
            upper_bound: None,
            given: None,
            seed: None,
            stack: None,
            transposed: false,
            sizes: None,
            swizzled: false,
            flat: false,
        }
    }

    /// To either FP8 type. The largest magnitude (amax) becomes the largest code.
    pub fn fp8(dtype: DType, granularity: Granularity) -> Self {
        Self::new(ScaleRule::Fp8, dtype, granularity).least_amax(1.0 / 512.0)
    }

    /// To I8. The largest magnitude becomes 127.
    pub fn int8(granularity: Granularity) -> Self {
        Self::new(ScaleRule::Int8, DType::I8, granularity)
    }

    /// To pairs of 4-bit integers, with a scale for every `group` columns. The largest magnitude becomes 8.
    ///
    /// The scales are `[groups, rows]`, as [`Matrix::int4`](crate::Matrix::int4) takes them.
    pub fn int4(group: usize) -> Self {
        Self {
            code_type: ElementType::Int4,
            transposed: true,
            ..Self::new(ScaleRule::Int4, DType::I8, Granularity::Blocks([1, group]))
        }
    }

    /// As [`Quantizer::int4`], with zero points, so that the codes span each group's range.
    pub fn int4_with_zeros(group: usize) -> Self {
        Self { rule: ScaleRule::Int4Zeros, ..Self::int4(group) }
    }

    /// To pairs of FP4 numbers, with an E4M3 scale for every 16 columns, after multiplying by the one `f32` of `global`.
    ///
    /// `448 * 6 / max|value|` uses the scales' whole range.
    pub fn nvfp4(global: impl Into<View<'a>>) -> Self {
        Self::nvfp4_of(Some(global.into()), 16)
    }

    /// To FP8 or pairs of FP4 numbers, with a power of two for every 32 columns that no code overflows under.
    pub fn mx(dtype: DType) -> Self {
        let factor = match dtype {
            DType::F8E4M3 => 448.0,
            DType::F8E5M2 => 57344.0,
            _ => 4.0,
        };
        Self {
            scale_dtype: DType::F8E8M0,
            factor,
            swizzled: true,
            ..Self::new(ScaleRule::Mx, dtype, Granularity::Blocks([1, 32]))
        }
    }

    /// To FP8 or I8, by a scale that is known: one `f32`.
    #[doc(alias = "static")]
    pub fn fixed(dtype: DType, scale: impl Into<View<'a>>) -> Self {
        Self { given: Some(scale.into()), ..Self::times(dtype, 1.0) }
    }

    /// Takes no magnitude to be above this one number, a float, `i32` or `i64`. Larger values get the largest code.
    #[doc(alias = "scale_ub")]
    pub fn upper_bound(self, bound: impl Into<View<'a>>) -> Self {
        Self { upper_bound: Some(bound.into()), ..self }
    }

    /// Rounds to one of the two nearest FP8 codes, so that the mean is right. The noise comes from one `i64` and the
    /// element's position.
    pub fn stochastic(self, seed: impl Into<View<'a>>) -> Self {
        Self { seed: Some(seed.into()), ..self }
    }
}

/// The variations that FBGEMM's operators have.
#[doc(hidden)]
impl<'a> Quantizer<'a> {
    /// Only multiplies by a constant. With a type of floats, it only converts.
    pub fn times(dtype: DType, factor: f32) -> Self {
        Self { factor, ..Self::new(ScaleRule::Given, dtype, Granularity::Blocks([1, 2048])) }
    }

    /// To E4M3, through the scale's reciprocal, and with a lower floor under the scale.
    pub fn fp8_by_reciprocal(granularity: Granularity) -> Self {
        Self::new(ScaleRule::Fp8Reciprocal, DType::F8E4M3, granularity)
    }

    /// Each scale is the largest magnitude.
    pub fn largest(granularity: Granularity) -> Self {
        Self::new(ScaleRule::Amax, DType::F8E4M3, granularity)
    }

    /// For [`Quantizer::fp8`]: takes no block's largest magnitude to be below this.
    pub fn least_amax(self, factor: f32) -> Self {
        Self { factor, ..self }
    }

    /// As [`Quantizer::nvfp4`], for blocks of any width. Without a global scale, that is 1.
    pub fn nvfp4_of(global: Option<View<'a>>, columns: usize) -> Self {
        let plain = Self::new(ScaleRule::Nvfp4, DType::F4E2M1X2, Granularity::Blocks([1, columns]));
        Self { scale_dtype: DType::F8E4M3, given: global, swizzled: true, ..plain }
    }

    /// As [`Quantizer::nvfp4_of`], with scales that are powers of two.
    pub fn nvfp4_by_powers_of_two(global: Option<View<'a>>, columns: usize) -> Self {
        Self { rule: ScaleRule::Nvfp4PowerOfTwo, ..Self::nvfp4_of(global, columns) }
    }

    /// As [`Quantizer::nvfp4_of`], for groups of rows. Each has whole tiles of scales, and may have its own global
    /// scale. Rows that no group has become zero.
    pub fn nvfp4_stacked(global: Option<View<'a>>, columns: usize, places: RowPlaces<View<'a>>) -> Self {
        Self { stack: Some(places), ..Self::nvfp4_of(global, columns) }
    }

    /// As [`Quantizer::nvfp4`], with the global scale that suits this largest magnitude.
    pub fn nvfp4_by_largest(largest: impl Into<View<'a>>) -> Self {
        Self { rule: ScaleRule::Nvfp4ByAmax, ..Self::nvfp4(largest) }
    }

    /// The scales have one axis.
    pub fn flat(self) -> Self {
        Self { flat: true, ..self }
    }

    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    /// A byte for each 4-bit integer, and a last group that may be short.
    pub fn unpacked(self) -> Self {
        Self { code_type: ElementType::I8, ..self }
    }

    /// Stores pairs of FP4 numbers as plain bytes, or their values as floats.
    pub fn stored_as(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    pub fn scales_as(self, scale_dtype: DType) -> Self {
        Self { scale_dtype, ..self }
    }

    /// Scales for blocks as a plain matrix, or as its transpose.
    pub fn transposed(self, transposed: bool) -> Self {
        Self { transposed, swizzled: false, ..self }
    }

    /// The scales of each group of rows are transposed on their own.
    pub fn by_group(self, sizes: Option<View<'a>>) -> Self {
        Self { sizes, ..self }
    }

    pub fn micro_blocks(self, columns: usize, rounding: ExponentRounding) -> Self {
        Self { granularity: Granularity::Blocks([1, columns]), rounding, ..self }
    }
}
