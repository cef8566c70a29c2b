//! The one family of quantizers.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod plan;
mod quantizer;
mod rule;
#[allow(missing_docs)]
mod source;
mod stacked;

pub use quantizer::{Granularity, Quantizer};
pub use source::{Source, Step};

use crate::Matrix;
use crate::formats::{ElementType, FP8_DTYPES};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, FLOATS};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_quantize::ExponentRounding;
use fbgemm_segments::{Ints, Operator};
use plan::{Pass, QuantizePlan, ScaleLayout, ScaleRule};
use source::{Input, Prologue};
use stacked::Stack;
use std::ptr::{null, null_mut};

/// The most elements of a chunk of a block that takes two passes.
const MAX_CHUNK: usize = 8192;
/// The most elements that are normalized together: what 32 lanes hold.
const MAX_NORMALIZED: usize = 1024;
const BOUND_DTYPES: &[DType] = &[DType::F32, DType::F16, DType::BF16, DType::F64, DType::I32, DType::I64];

/// What a [`Quantizer`] gives.
#[derive(Debug)]
pub struct Quantized {
    /// In the input's shape, or half as wide if they come in pairs.
    pub codes: Tensor,
    /// As the format lays them out. A fixed scale gives none.
    pub scales: Option<Tensor>,
    /// For 4-bit integers that have them.
    pub zeros: Option<Tensor>,
    rule: ScaleRule,
    granularity: Granularity,
}

impl Quantized {
    /// The codes and their scales, as an operand of a GEMM. The global factor of NVFP4 is not among them.
    pub fn matrix(&self) -> Matrix<'_> {
        let codes = self.codes.view();
        let plain = Matrix::new(&self.codes);
        let Some(scales) = &self.scales else { return plain };
        match (self.rule, self.granularity) {
            (ScaleRule::Int4 | ScaleRule::Int4Zeros, _) => {
                Matrix::int4(codes, scales, self.zeros.as_ref().map(Tensor::view))
            }
            (ScaleRule::Nvfp4 | ScaleRule::Nvfp4ByAmax | ScaleRule::Mx, _) if codes.dtype() == DType::F4E2M1X2 => {
                Matrix::fp4(codes).with_micro_scales(scales)
            }
            (ScaleRule::Nvfp4 | ScaleRule::Mx, _) => plain.with_micro_scales(scales),
            (_, Granularity::Blocks(size)) => plain.with_block_scales(scales, size),
            (_, Granularity::Column) => {
                let row = scales.view().reshape(&[1, scales.shape()[0]]).unwrap_or(scales.view());
                plain.with_block_scales(row, [usize::MAX, 1])
            }
            _ => plain.with_scale(scales),
        }
    }
}

/// How the input is cut into the blocks that share a scale.
struct Blocks {
    rows: usize,
    columns: usize,
    /// How many blocks there are down a column of the input, and along a row.
    per_column: usize,
    per_row: usize,
    scale_shape: Vec<usize>,
}

/// The address of `count` numbers, or null.
fn address<T>(op: &Operator<'_>, name: &str, view: Option<View<'_>>, dtype: DType, count: usize) -> Result<*const T> {
    view.map_or(Ok(null()), |view| validate::storage(name, &view, dtype, count, op).map(|()| view.as_ptr().cast()))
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
            ScaleRule::Given => &[DType::F8E4M3, DType::F8E5M2, DType::I8, DType::F32, DType::F16, DType::BF16],
            ScaleRule::Fp8 | ScaleRule::Fp8Reciprocal => FP8_DTYPES,
            ScaleRule::Int8 | ScaleRule::Int4 | ScaleRule::Int4Zeros => &[DType::I8],
            _ if self.code_type == ElementType::E2M1 => {
                &[DType::F4E2M1X2, DType::U8, DType::F32, DType::F16, DType::BF16]
            }
            _ => &[DType::F8E4M3, DType::F8E5M2, DType::F4E2M1X2][..],
        };
        validate::one_of("dtype", self.dtype, allowed)?;
        if self.code_type.float().is_some() {
            validate::one_of("dtype", self.dtype, FLOATS)?;
        }
        if self.sizes.is_some() && !matches!(self.granularity, Granularity::Blocks([1, _])) {
            let sentence =
                format_args!("with `m_sizes` a block must have one row, but the granularity is {:?}", self.granularity);
            return Err(Error::bad_argument("block size", sentence));
        }
        if let Some(bound) = &self.upper_bound {
            validate::dtype("scale_ub", bound, BOUND_DTYPES)?;
        }
        if self.seed.is_some() {
            validate::one_of("dtype of stochastic rounding", self.dtype, FP8_DTYPES)?;
        }
        validate::one_of(
            "dtype of the scales",
            self.scale_dtype,
            &[DType::F32, DType::BF16, DType::F8E4M3, DType::F8E8M0],
        )
    }

    fn blocks(&self, input: &Input<'_>, stack: Option<&Stack<'_>>) -> Result<Blocks> {
        let rows = input.rows.count;
        let width = input.rows.width;
        let [block_rows, block_columns] = match self.granularity {
            Granularity::Tensor => [rows.max(1), width.max(1)],
            Granularity::Row => [1, width.max(1)],
            Granularity::Column => [rows.max(1), 1],
            Granularity::Blocks(size) if size.contains(&0) => {
                return Err(Error::invalid("block size", "at least 1", format_args!("{size:?}")));
            }
            Granularity::Blocks(size) => size,
        };
        let per_column = rows.div_ceil(block_rows);
        let per_row = width.div_ceil(block_columns);
        let mut scale_shape = match self.granularity {
            Granularity::Tensor => Vec::new(),
            Granularity::Row => input.shape[..input.shape.len() - 1].to_vec(),
            Granularity::Column => vec![width],
            Granularity::Blocks(_) if self.swizzled => {
                vec![
                    stack.map_or(per_column.next_multiple_of(128), |stack| stack.scale_rows),
                    per_row.next_multiple_of(4),
                ]
            }
            Granularity::Blocks(_) if self.transposed => vec![per_row, per_column],
            Granularity::Blocks(_) => vec![per_column, per_row],
        };
        if self.flat {
            scale_shape = vec![scale_shape.iter().product()];
        }
        Ok(Blocks { rows: block_rows, columns: block_columns, per_column, per_row, scale_shape })
    }

    /// Refuses rows that the kernel cannot index, or that cannot be cut into whole bytes and whole INT4 groups.
    fn check_width(input: &Input<'_>, blocks: &Blocks, stored_type: ElementType) -> Result<()> {
        let width = input.rows.width;
        let shape = &input.shape;
        let packing = stored_type.packing();
        let multiple = if stored_type == ElementType::Int4 { blocks.columns } else { packing };
        let refuse = |sentence| Err(Error::bad_argument("input", sentence));
        if width >= 1 << 30 {
            return refuse(format!("`input` must have fewer than 2^30 columns, but has shape {shape:?}"));
        }
        if !width.is_multiple_of(multiple) {
            return refuse(format!("`input` must have a multiple of {multiple} columns, but has shape {shape:?}"));
        }
        if !blocks.columns.is_multiple_of(packing) {
            return refuse(format!("`input` cannot be packed in pairs with an odd group size of {}", blocks.columns));
        }
        if input.rows.prologue == Prologue::RmsNorm && (blocks.rows > 1 || blocks.columns > MAX_NORMALIZED) {
            let size = [blocks.rows, blocks.columns];
            let expected = format_args!("one row of at most {MAX_NORMALIZED} for a normalization");
            return Err(Error::invalid("block size", expected, format_args!("{size:?}")));
        }
        Ok(())
    }

    fn scale_layout(&self) -> ScaleLayout {
        if self.sizes.is_some() {
            ScaleLayout::ByGroup
        } else if self.swizzled {
            ScaleLayout::Swizzled
        } else {
            ScaleLayout::Strided
        }
    }

    fn quantize(&self, context: &Context, source: &Source<'_>, with_codes: bool) -> Result<Quantized> {
        Operator::run(context, self.name, |op| {
            self.check_types()?;
            let mut input = source.check(op)?;
            let sizes = self.sizes.map(|sizes| Ints::new(op, "m_sizes", sizes)).transpose()?;
            let global_scales = self.given.map_or(1, |given| given.len());
            let stack = self.stack.map(|places| Stack::new(op, places, input.rows.count, global_scales)).transpose()?;
            let blocks = self.blocks(&input, stack.as_ref())?;
            let width = input.rows.width;
            let is_empty = input.rows.count * width == 0;
            let stored_type = if FLOATS.contains(&self.dtype) { ElementType::of(self.dtype) } else { self.code_type };
            Self::check_width(&input, &blocks, stored_type)?;
            let two_passes = blocks.rows > 1 || (self.granularity == Granularity::Tensor && width > MAX_CHUNK);
            let longest_chunk = if two_passes && blocks.columns >= width { MAX_CHUNK } else { blocks.columns };
            let chunk_length = longest_chunk.min(width).max(1);

            let new_scales = |dtype| {
                if self.swizzled || is_empty {
                    return op.zeros(dtype, &blocks.scale_shape);
                }
                // SAFETY: without padding, each scale belongs to a block that has elements, and the passes write it.
                unsafe { op.uninit(dtype, &blocks.scale_shape) }
            };
            let scales = (self.rule != ScaleRule::Given).then(|| new_scales(self.scale_dtype)).transpose()?;
            let mut code_shape = input.shape.clone();
            code_shape[input.shape.len() - 1] = if with_codes { width / stored_type.packing() } else { 0 };
            // SAFETY: the passes write every code.
            let codes = unsafe { op.uninit(self.dtype, &code_shape)? };
            let zeros = (self.rule == ScaleRule::Int4Zeros).then(|| new_scales(DType::F32)).transpose()?;
            let amax = two_passes.then(|| op.zeros(DType::I32, &[blocks.per_column, blocks.per_row])).transpose()?;
            let bound_type = self.upper_bound.map_or(DType::F32, |bound| bound.dtype());
            let mut plan = QuantizePlan {
                codes: if with_codes { codes.data() } else { null_mut() },
                scales: scales.as_ref().map_or(null_mut(), Tensor::data),
                zeros: zeros.as_ref().map_or(null_mut(), Tensor::data),
                amax: amax.as_ref().map_or(null_mut(), Tensor::data),
                upper_bound: address(op, "scale_ub", self.upper_bound, bound_type, 1)?,
                given: address(op, "scale", self.given, DType::F32, if stack.is_some() { global_scales } else { 1 })?,
                seed: address(op, "seed", self.seed, DType::I64, 1)?,
                chunk_length,
                chunks_per_row: width.div_ceil(chunk_length),
                block_rows: blocks.rows,
                block_columns: blocks.columns,
                blocks_per_row: blocks.per_row,
                scale_row_stride: if self.transposed { 1 } else { blocks.per_row },
                scale_column_stride: if self.transposed { blocks.per_column } else { 1 },
                factor: self.factor,
                carry: carry(self.rounding)?,
                code_type: self.code_type,
                stored_type,
                scale_type: ElementType::of(self.scale_dtype),
                bound_type,
                rule: self.rule,
                scale_layout: self.scale_layout(),
                pass: Pass::Single,
            };
            let passes: &[Pass] = match two_passes {
                _ if is_empty => &[],
                true => &[Pass::FindAmax, Pass::UseAmax],
                false => &[Pass::Single],
            };
            for &pass in passes {
                plan.pass = pass;
                // A tensor's one scale is written by its first chunk.
                if pass == Pass::UseAmax && !with_codes && self.granularity == Granularity::Tensor {
                    input.rows.count = 1;
                    plan.chunks_per_row = 1;
                }
                // SAFETY: the input is checked, and the results are new and have the sizes that the plan says.
                unsafe { on_device!(run(op, &input, &plan, sizes.as_ref(), stack.as_ref()))? };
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
        let scales = self.quantize(context, source, false)?.scales;
        scales
            .ok_or_else(|| Error::bad_argument("quantizer", "a quantizer with a fixed scale has no scales to measure"))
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
