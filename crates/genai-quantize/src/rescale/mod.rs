//! Multiplying codes by their scales.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::formats::ElementType;
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense, FLOATS};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::Operator;

const CODES: &[DType] = &[DType::F8E4M3, DType::F8E5M2, DType::I8, DType::F32, DType::F16, DType::BF16];

/// All tensors are contiguous.
#[repr(C)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct RescaleParams {
    codes: *const u8,
    /// These two may be null.
    block_scales: *const u8,
    column_scales: *const u8,
    result: *mut u8,
    rows: usize,
    width: usize,
    block_rows: usize,
    block_columns: usize,
    code_type: ElementType,
    block_scale_type: ElementType,
    column_scale_type: ElementType,
    result_type: ElementType,
}

// SAFETY: only the two `run` functions follow the pointers, and their tasks write apart.
unsafe impl Sync for RescaleParams {}

/// Each code times the scale of its block, as F32, F16 or BF16. All axes but the last count rows.
///
/// `scales` has an element for each block of `block[0]` rows and `block[1]` columns, in row-major order. A block may be
/// larger than the codes, as `[1, usize::MAX]` is for a scale in each row.
///
/// # Errors
/// If a tensor's type, shape or device does not fit.
///
/// ```
/// use fbgemm_core::{Context, DType, View};
/// use fbgemm_genai_quantize::dequantize;
///
/// let context = Context::cpu();
/// let codes = View::from(&[1i8, 2, 3, 4]).reshape(&[2, 2])?;
/// let values = dequantize(&context, codes, &[0.5f32, 10.0], [1, usize::MAX], DType::F32)?;
/// assert_eq!(context.to_vec::<f32>(&values)?, [0.5, 1.0, 30.0, 40.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn dequantize<'a>(
    context: &Context,
    codes: impl Into<View<'a>>,
    scales: impl Into<View<'a>>,
    block: [usize; 2],
    dtype: DType,
) -> Result<Tensor> {
    rescale(context, codes.into(), [Some(scales.into()), None], block, dtype)
}

/// As [`dequantize`]. `scales` has those of the blocks, and then one for each column. Either may be absent.
pub fn rescale(
    context: &Context,
    codes: View<'_>,
    scales: [Option<View<'_>>; 2],
    block: [usize; 2],
    dtype: DType,
) -> Result<Tensor> {
    Operator::run(context, "dequantize", |op| {
        validate::device("codes", &codes, op)?;
        validate::dtype("codes", &codes, CODES)?;
        validate::one_of("dtype", dtype, FLOATS)?;
        if block.contains(&0) {
            return Err(Error::invalid("block size", "at least 1", format_args!("{block:?}")));
        }
        let (&width, leading) = codes.shape().split_last().unwrap_or((&1, &[]));
        let rows: usize = leading.iter().product();
        // SAFETY: both back ends write every element, and nothing is returned if they do not run.
        let result = unsafe { op.uninit(dtype, codes.shape())? };
        if codes.is_empty() {
            return Ok(result);
        }
        let [block_rows, block_columns] = block;
        let [block_scales, column_scales] = scales;
        let block_scales = checked_scales(op, block_scales, rows.div_ceil(block_rows) * width.div_ceil(block_columns))?;
        let column_scales = checked_scales(op, column_scales, width)?;
        let codes = Dense::new(op, codes)?;
        let address = |scales: &Option<Dense<'_>>| scales.as_ref().map_or(std::ptr::null(), |it| it.view().as_ptr());
        let element_type = |scales: &Option<Dense<'_>>| {
            scales.as_ref().map_or(ElementType::F32, |it| ElementType::of(it.view().dtype()))
        };
        let params = RescaleParams {
            codes: codes.view().as_ptr(),
            block_scales: address(&block_scales),
            column_scales: address(&column_scales),
            result: result.data(),
            rows,
            width,
            block_rows: block_rows.min(rows),
            block_columns: block_columns.min(width),
            code_type: ElementType::of(codes.view().dtype()),
            block_scale_type: element_type(&block_scales),
            column_scale_type: element_type(&column_scales),
            result_type: ElementType::of(dtype),
        };
        // SAFETY: each tensor has been checked to have these elements, and the result is new.
        unsafe { on_device!(run(op, &params))? };
        Ok(result)
    })
}

fn checked_scales<'a>(op: &Operator<'_>, scales: Option<View<'a>>, len: usize) -> Result<Option<Dense<'a>>> {
    let Some(scales) = scales else { return Ok(None) };
    validate::device("scales", &scales, op)?;
    validate::dtype("scales", &scales, FLOATS)?;
    validate::len("scales", &scales, len)?;
    Dense::new(op, scales).map(Some)
}
