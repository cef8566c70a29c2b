//! The one family of quantizers.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod layout;
mod quantizer;
mod rule;
#[allow(missing_docs)]
mod source;

pub use quantizer::{Granularity, Quantizer};
pub use source::{Source, Step};

use crate::Matrix;
use crate::formats::{FP8, Kind};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, FLOATS};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_quantize::ExponentRounding;
use fbgemm_segments::{Ints, Operator};
use layout::{Layout, Order, Pass, Rule};
use source::Input;
use std::ptr::{null, null_mut};

/// The most elements of a stretch of a block that takes two passes.
const LONGEST: usize = 8192;

/// What a [`Quantizer`] gives.
#[derive(Debug)]
pub struct Quantized {
    /// In the input's shape, or half as wide if they come in pairs.
    pub codes: Tensor,
    /// As the format lays them out. A fixed scale gives none.
    pub scales: Option<Tensor>,
    /// For 4-bit integers that have them.
    pub zeros: Option<Tensor>,
    rule: Rule,
    granularity: Granularity,
}

impl Quantized {
    /// The codes and their scales, as an operand of a product. The global factor of NVFP4 is not among them.
    pub fn matrix(&self) -> Matrix<'_> {
        let codes = self.codes.view();
        let plain = Matrix::new(&self.codes);
        let Some(scales) = &self.scales else { return plain };
        match (self.rule, self.granularity) {
            (Rule::Int4 | Rule::Int4Zeros, _) => Matrix::int4(codes, scales, self.zeros.as_ref().map(Tensor::view)),
            (Rule::Nvfp4 | Rule::Nvfp4ByLargest | Rule::Mx, _) if codes.dtype() == DType::F4E2M1X2 => {
                Matrix::fp4(codes).with_micro_scales(scales)
            }
            (Rule::Nvfp4 | Rule::Mx, _) => plain.with_micro_scales(scales),
            (_, Granularity::Blocks(size)) => plain.with_block_scales(scales, size),
            (_, Granularity::Column) => {
                let row = scales.view().reshape(&[1, scales.shape()[0]]).unwrap_or(scales.view());
                plain.with_block_scales(row, [usize::MAX, 1])
            }
            _ => plain.with_scale(scales),
        }
    }
}

/// The address of one number, or null.
fn single<T>(op: &Operator<'_>, name: &str, view: Option<View<'_>>, dtype: DType) -> Result<*const T> {
    view.map_or(Ok(null()), |view| validate::storage(name, &view, dtype, 1, op).map(|()| view.as_ptr().cast()))
}

impl Quantizer<'_> {
    /// Quantizes a tensor with at least one axis, and any strides.
    ///
    /// # Errors
    /// If types or devices do not fit, or rows cannot be cut into whole pairs or whole groups of 4-bit integers.
    pub fn run<'b>(&self, context: &Context, values: impl Into<View<'b>>) -> Result<Quantized> {
        self.run_on(context, &Source::new(values))
    }

    fn check_types(&self) -> Result<()> {
        let allowed = match self.rule {
            Rule::Given => &[DType::F8E4M3, DType::F8E5M2, DType::I8, DType::F32, DType::F16, DType::BF16],
            Rule::Fp8 | Rule::Fp8Reciprocal => FP8,
            Rule::Int8 | Rule::Int4 | Rule::Int4Zeros => &[DType::I8],
            _ if self.kind == Kind::E2M1 => &[DType::F4E2M1X2, DType::U8, DType::F32, DType::F16, DType::BF16],
            _ => &[DType::F8E4M3, DType::F8E5M2, DType::F4E2M1X2][..],
        };
        validate::one_of("dtype", self.dtype, allowed)?;
        if self.kind.float().is_some() {
            validate::one_of("dtype", self.dtype, FLOATS)?;
        }
        if self.sizes.is_some() && !matches!(self.granularity, Granularity::Blocks([1, _])) {
            return Err(Error::invalid(
                "block size",
                "one row beside `m_sizes`",
                format_args!("{:?}", self.granularity),
            ));
        }
        if self.seed.is_some() {
            validate::one_of("dtype of stochastic rounding", self.dtype, FP8)?;
        }
        validate::one_of(
            "dtype of the scales",
            self.scale_dtype,
            &[DType::F32, DType::BF16, DType::F8E4M3, DType::F8E8M0],
        )
    }

    /// The size of a block, and the shape and strides of the scales.
    fn blocks(&self, input: &Input<'_>) -> Result<([usize; 2], Vec<usize>, [usize; 2])> {
        let rows = input.rows.rows;
        let width = input.rows.width;
        Ok(match self.granularity {
            Granularity::Tensor => ([rows.max(1), width.max(1)], Vec::new(), [0, 0]),
            Granularity::Row => ([1, width.max(1)], input.shape[..input.shape.len() - 1].to_vec(), [1, 0]),
            Granularity::Column => ([rows.max(1), 1], vec![width], [0, 1]),
            Granularity::Blocks(size) if size.contains(&0) => {
                return Err(Error::invalid("block size", "at least 1", format_args!("{size:?}")));
            }
            Granularity::Blocks(size) => match (rows.div_ceil(size[0]), width.div_ceil(size[1])) {
                (down, across) if self.tiled => {
                    (size, vec![down.next_multiple_of(128), across.next_multiple_of(4)], [0, 0])
                }
                (down, across) if self.transposed => (size, vec![across, down], [1, down]),
                (down, across) => (size, vec![down, across], [across, 1]),
            },
        })
    }

    fn quantize(&self, context: &Context, source: &Source<'_>, with_codes: bool) -> Result<Quantized> {
        Operator::run(context, self.name, |op| {
            self.check_types()?;
            let mut input = source.check(op)?;
            let sizes = self.sizes.map(|sizes| Ints::new(op, "m_sizes", sizes)).transpose()?;
            let (block, mut scale_shape, scale_strides) = self.blocks(&input)?;
            let rows = input.rows.rows;
            let width = input.rows.width;
            let stored_kind = if FLOATS.contains(&self.dtype) { Kind::of(self.dtype) } else { self.kind };
            let packing = stored_kind.packing();
            let whole = if stored_kind == Kind::Int4 { block[1] } else { stored_kind.packing() };
            if !block[1].is_multiple_of(packing) || !width.is_multiple_of(whole) || width >= 1 << 30 {
                let expected =
                    format_args!("below 2^30 wide, and cut evenly into whole bytes by groups of {}", block[1]);
                return Err(Error::invalid("input", expected, format_args!("of shape {:?}", input.shape)));
            }
            let in_passes = block[0] > 1 || (self.granularity == Granularity::Tensor && width > LONGEST);
            let length = if in_passes && block[1] >= width { width.min(LONGEST) } else { block[1].min(width) }.max(1);
            let mut shape = input.shape.clone();
            shape.splice(shape.len() - 1.., [if with_codes { width / packing } else { 0 }]);

            if self.flat {
                scale_shape = vec![scale_shape.iter().product()];
            }
            let has_gaps = self.tiled || rows * width == 0;
            // SAFETY: the passes write every code, and every scale of a block that has elements.
            let (codes, [scales, zeros]) = unsafe {
                let numbers =
                    |dtype| if has_gaps { op.zeros(dtype, &scale_shape) } else { op.uninit(dtype, &scale_shape) };
                let scales = (self.rule != Rule::Given).then(|| numbers(self.scale_dtype)).transpose()?;
                (
                    op.uninit(self.dtype, &shape)?,
                    [scales, (self.rule == Rule::Int4Zeros).then(|| numbers(DType::F32)).transpose()?],
                )
            };
            let across = width.div_ceil(block[1]);
            let maxima = in_passes.then(|| op.zeros(DType::I32, &[rows.div_ceil(block[0]), across])).transpose()?;
            let mut layout = Layout {
                codes: if with_codes { codes.data() } else { null_mut() },
                scales: scales.as_ref().map_or(null_mut(), Tensor::data),
                zeros: zeros.as_ref().map_or(null_mut(), Tensor::data),
                maxima: maxima.as_ref().map_or(null_mut(), Tensor::data),
                bound: single(op, "scale_ub", self.bound, DType::F32)?,
                given: single(op, "scale", self.given, DType::F32)?,
                seed: single(op, "seed", self.seed, DType::I64)?,
                length,
                stretches: width.div_ceil(length),
                block,
                across,
                scale_strides,
                factor: self.factor,
                carry: carry(self.rounding)?,
                code_kind: self.kind,
                stored_kind,
                scale_kind: Kind::of(self.scale_dtype),
                rule: self.rule,
                order: if sizes.is_some() {
                    Order::ByGroup
                } else if self.tiled {
                    Order::Micro
                } else {
                    Order::Strided
                },
                pass: Pass::Whole,
            };
            let passes: &[_] = if in_passes { &[Pass::FindMaxima, Pass::UseMaxima] } else { &[Pass::Whole] };
            for &pass in passes.iter().filter(|_| rows * width > 0) {
                layout.pass = pass;
                if pass == Pass::UseMaxima && !with_codes && self.granularity == Granularity::Tensor {
                    (input.rows.rows, layout.stretches) = (1, 1);
                }
                // SAFETY: the input is checked, and the results are new and have the sizes that the layout says.
                unsafe { on_device!(run(op, &input, &layout, sizes.as_ref()))? };
            }
            Ok(Quantized { codes, scales, zeros, rule: self.rule, granularity: self.granularity })
        })
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl Quantizer<'_> {
    pub fn run_on(&self, context: &Context, source: &Source<'_>) -> Result<Quantized> {
        self.quantize(context, source, true)
    }

    /// The scales alone.
    pub fn measure(&self, context: &Context, source: &Source<'_>) -> Result<Tensor> {
        self.quantize(context, source, false)?
            .scales
            .ok_or_else(|| Error::invalid("quantizer", "one with scales", "fixed"))
    }
}

/// What to add to a float's bits so that dropping its mantissa rounds it this way.
fn carry(rounding: ExponentRounding) -> Result<u32> {
    match rounding {
        ExponentRounding::Floor => Ok(0),
        ExponentRounding::Even => Ok(1 << 21),
        ExponentRounding::Nearest => Ok((1 << 23) - 0x35_04F4),
        ExponentRounding::Ceil => Ok((1 << 23) - 1),
        _ => Err(Error::invalid("rounding_mode", "nearest, floor, even or ceil", "stochastic")),
    }
}
