//! The operators of fbgemm-quantize. Whatever its name says, a quantizer takes F32, F16 or BF16.

use fbgemm::quantize::{self, ExponentRounding, Format, Fp8, Minifloat, dequantize, quantize};
use fbgemm::{Context, DType, Device, Error, Result, Tensor, View};
use fbgemm_core::internal::validate;
use fbgemm_torch_macros::operator;
use std::sync::atomic::{AtomicU64, Ordering};

/// The floating-point type with this number in Python's `SparseType`.
fn sparse_type(output_dtype: i64) -> Result<DType> {
    match output_dtype {
        0 => Ok(DType::F32),
        1 => Ok(DType::F16),
        5 => Ok(DType::BF16),
        _ => Err(Error::invalid("output_dtype", "0, 1 or 5, for FP32, FP16 or BF16", output_dtype)),
    }
}

/// The rule with this number in Python's `RoundingMode`.
pub(super) fn exponent_rounding(rounding_mode: i64, seed: u64) -> Result<ExponentRounding> {
    Ok(match rounding_mode {
        0 => ExponentRounding::Nearest,
        1 => ExponentRounding::Floor,
        2 => ExponentRounding::Even,
        3 => ExponentRounding::Stochastic(seed),
        4 => ExponentRounding::Ceil,
        _ => return Err(Error::invalid("rounding_mode", "from 0 to 4", rounding_mode)),
    })
}

fn with_scale_bias_last(format: Format, last: bool) -> Format {
    if last { format } else { format.with_parameters_first() }
}

fn fp8(forward: bool) -> Fp8 {
    if forward { Fp8::Forward } else { Fp8::Backward }
}

/// FBGEMM's 8-bit rows differ between its devices.
#[operator(fbgemm, also = [FloatToFused8BitRowwiseQuantized, HalfToFused8BitRowwiseQuantized])]
pub(super) fn FloatOrHalfToFused8BitRowwiseQuantized(context: &Context, t: View) -> Result<Tensor> {
    let format = if t.device() == Device::Cpu { Format::int8() } else { Format::int8_padded() };
    quantize(context, t, &format)
}

#[operator(fbgemm)]
fn Fused8BitRowwiseQuantizedToFloat(context: &Context, input: View) -> Result<Tensor> {
    dequantize(context, input, &Format::int8(), DType::F32)
}

#[operator(fbgemm)]
fn Fused8BitRowwiseQuantizedToHalf(context: &Context, input: View) -> Result<Tensor> {
    dequantize(context, input, &Format::int8(), DType::F16)
}

#[operator(fbgemm)]
fn Fused8BitRowwiseQuantizedToBfloat16(context: &Context, input: View) -> Result<Tensor> {
    dequantize(context, input, &Format::int8(), DType::BF16)
}

#[operator(fbgemm)]
pub(super) fn Fused8BitRowwiseQuantizedToFloatOrHalf(
    context: &Context,
    input: View,
    #[default(0)] output_dtype: i64,
    #[default(true)] scale_bias_last: bool,
    #[default(true)] quant_padding_float_type: bool,
) -> Result<Tensor> {
    let format = if quant_padding_float_type { Format::int8() } else { Format::nbit(8)? };
    dequantize(context, input, &with_scale_bias_last(format, scale_bias_last), sparse_type(output_dtype)?)
}

#[operator(fbgemm)]
fn Fused8BitRowwiseQuantizedToFloatMixedDim(
    context: &Context,
    input: View,
    D_offsets: View,
    output_dtype: i64,
) -> Result<Tensor> {
    quantize::dequantize_mixed(context, input, D_offsets, sparse_type(output_dtype)?)
}

#[operator(fbgemm, also = [FloatToFusedNBitRowwiseQuantizedSBHalf, HalfToFusedNBitRowwiseQuantizedSBHalf])]
fn FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(context: &Context, input: View, bit_rate: u32) -> Result<Tensor> {
    quantize(context, input, &Format::nbit(bit_rate)?)
}

#[operator(fbgemm)]
fn FloatOrHalfToFusedNBitRowwiseQuantizedSBHalfWithRowwiseMinMax(
    context: &Context,
    input: View,
    bit_rate: u32,
    rowwise_min_max: View,
) -> Result<Tensor> {
    quantize::quantize_with_ranges(context, input, rowwise_min_max, &Format::nbit(bit_rate)?)
}

#[operator(fbgemm)]
fn FusedNBitRowwiseQuantizedSBHalfToFloat(context: &Context, input: View, bit_rate: u32) -> Result<Tensor> {
    dequantize(context, input, &Format::nbit(bit_rate)?, DType::F32)
}

#[operator(fbgemm)]
fn FusedNBitRowwiseQuantizedSBHalfToHalf(context: &Context, input: View, bit_rate: u32) -> Result<Tensor> {
    dequantize(context, input, &Format::nbit(bit_rate)?, DType::F16)
}

#[operator(fbgemm)]
fn FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(
    context: &Context,
    input: View,
    bit_rate: u32,
    #[default(0)] output_dtype: i64,
    #[default(true)] scale_bias_last: bool,
) -> Result<Tensor> {
    let format = with_scale_bias_last(Format::nbit(bit_rate)?, scale_bias_last);
    dequantize(context, input, &format, sparse_type(output_dtype)?)
}

#[operator(fbgemm)]
fn FusedNBitRowwiseQuantizedSBHalfFrontToFloatOrHalf(
    context: &Context,
    input: View,
    bit_rate: u32,
    output_dtype: i64,
) -> Result<Tensor> {
    dequantize(context, input, &Format::nbit(bit_rate)?.with_parameters_first(), sparse_type(output_dtype)?)
}

#[operator(fbgemm)]
fn FloatToFP8RowwiseQuantized(context: &Context, t: View, forward: bool) -> Result<Tensor> {
    quantize(context, t, &Format::fp8_rowwise(fp8(forward)))
}

#[operator(fbgemm)]
fn FP8RowwiseQuantizedToFloat(
    context: &Context,
    input: View,
    forward: bool,
    #[default(0)] output_dtype: i64,
) -> Result<Tensor> {
    dequantize(context, input, &Format::fp8_rowwise(fp8(forward)), sparse_type(output_dtype)?)
}

#[operator(fbgemm)]
fn FloatToPaddedFP8RowwiseQuantized(context: &Context, t: View, forward: bool, row_dim: usize) -> Result<Tensor> {
    quantize(context, t, &Format::fp8_padded(fp8(forward), row_dim)?)
}

/// A negative `output_last_dim` is unknown.
#[operator(fbgemm)]
fn PaddedFP8RowwiseQuantizedToFloat(
    context: &Context,
    input: View,
    forward: bool,
    row_dim: usize,
    #[default(-1)] output_last_dim: i64,
    #[default(0)] output_dtype: i64,
) -> Result<Tensor> {
    let format = Format::fp8_padded(fp8(forward), row_dim)?;
    let dtype = sparse_type(output_dtype)?;
    match usize::try_from(output_last_dim) {
        Ok(columns) => quantize::dequantize_to_width(context, input, &format, dtype, columns),
        Err(_) => dequantize(context, input, &format, dtype),
    }
}

#[operator(fbgemm, fake = like(input, uint8))]
fn FloatToHFP8Quantized(
    context: &Context,
    input: View,
    ebits: u32,
    exponent_bias: i32,
    max_pos: f64,
) -> Result<Tensor> {
    let element = Minifloat::new(ebits, exponent_bias)?.with_limit(max_pos as f32)?;
    quantize(context, input, &Format::hfp8(element))
}

#[operator(fbgemm, fake = like(input, float32))]
fn HFP8QuantizedToFloat(context: &Context, input: View, ebits: u32, exponent_bias: i32) -> Result<Tensor> {
    dequantize(context, input, &Format::hfp8(Minifloat::new(ebits, exponent_bias)?), DType::F32)
}

/// As in FBGEMM, `ebits` and `min_pos` are checked and change no result.
#[operator(fbgemm, fake = like(input, float32))]
fn FloatToMSFPQuantized(
    context: &Context,
    input: View,
    bounding_box_size: usize,
    ebits: i64,
    mbits: u32,
    bias: i32,
    min_pos: f64,
    max_pos: f64,
) -> Result<Tensor> {
    if !(1..=8).contains(&ebits) {
        return Err(Error::invalid("ebits", "from 1 to 8", ebits));
    }
    if !(min_pos > 0.0 && min_pos < max_pos) {
        return Err(Error::invalid("min_pos", format_args!("above 0 and below `max_pos`, {max_pos}"), min_pos));
    }
    quantize(context, input, &Format::msfp(bounding_box_size, mbits, bias, max_pos as f32)?)
}

/// The values are stored as F32, so their format does not matter.
#[operator(fbgemm, fake = like(input, float32))]
fn MSFPQuantizedToFloat(context: &Context, input: View, _ebits: i64, _mbits: i64, _bias: i64) -> Result<Tensor> {
    dequantize(context, input, &Format::msfp(1, 23, 127, f32::MAX)?, DType::F32)
}

/// FBGEMM keeps the bits in a tensor of type F16.
#[operator(fbgemm, fake = like(input, float16))]
fn FloatToBfloat16Quantized(context: &Context, input: View) -> Result<Tensor> {
    // SAFETY: `quantize_into` writes every element, or the tensor is dropped unread.
    let mut bits = unsafe { context.uninit(DType::F16, input.shape())? };
    quantize::quantize_into(context, input, &Format::bf16(), &mut bits)?;
    Ok(bits)
}

#[operator(fbgemm, fake = like(input, float32))]
fn Bfloat16QuantizedToFloat(context: &Context, input: View) -> Result<Tensor> {
    validate::dtype("input", &input, &[DType::F16, DType::BF16])?;
    dequantize(context, input.reinterpret(DType::BF16)?, &Format::bf16(), DType::F32)
}

fn require_mx4(given: (i64, i64, i64, f64)) -> Result<()> {
    if given != (8, 2, 3, 6.0) {
        let names = "`scale_bits`, `elem_ebits`, `elem_mbits` and `elem_max_norm`";
        let sentence = format_args!("the only format is MX4, so {names} must be (8, 2, 3, 6.0), but are {given:?}");
        return Err(Error::bad_argument("scale_bits", sentence));
    }
    Ok(())
}

/// A group's exponent is rounded down. `rounding_mode` is that of the elements, which go to the nearest code.
#[operator(fbgemm)]
fn quantize_mx_cuda(
    context: &Context,
    input: View,
    scale_bits: i64,
    elem_ebits: i64,
    elem_mbits: i64,
    elem_max_norm: f64,
    mx_group_size: usize,
    #[default(false)] _flush_fp32_subnorms: bool,
    #[default(0)] rounding_mode: i64,
) -> Result<Tensor> {
    require_mx4((scale_bits, elem_ebits, elem_mbits, elem_max_norm))?;
    if rounding_mode != 0 {
        return Err(Error::invalid("rounding_mode", "0, for the nearest code", rounding_mode));
    }
    quantize(context, input, &Format::mx4(mx_group_size, 2, ExponentRounding::Floor)?)
}

#[operator(fbgemm)]
fn dequantize_mx_cuda(
    context: &Context,
    input: View,
    mx_group_size: usize,
    #[default(0)] output_dtype: i64,
) -> Result<Tensor> {
    dequantize_mx4(context, input, mx_group_size, 2, output_dtype)
}

#[operator(fbgemm)]
fn quantize_mx(
    context: &Context,
    input: View,
    scale_bits: i64,
    elem_ebits: i64,
    elem_mbits: i64,
    elem_max_norm: f64,
    mx_group_size: usize,
    #[default(None)] rounding_mode: Option<i64>,
) -> Result<Tensor> {
    static CALLS: AtomicU64 = AtomicU64::new(0);
    require_mx4((scale_bits, elem_ebits, elem_mbits, elem_max_norm))?;
    let seed = CALLS.fetch_add(1, Ordering::Relaxed);
    let rounding = rounding_mode.map_or(Ok(ExponentRounding::Even), |mode| exponent_rounding(mode, seed))?;
    quantize(context, input, &Format::mx4(mx_group_size, 2, rounding)?)
}

#[operator(fbgemm)]
fn dequantize_mx(context: &Context, input: View, mx_group_size: usize) -> Result<Tensor> {
    dequantize(context, input, &Format::mx4(mx_group_size, 2, ExponentRounding::Even)?, DType::F32)
}

#[operator(fbgemm_rs)]
fn quantize_mx4(
    context: &Context,
    input: View,
    group_size: usize,
    ebits: u32,
    rounding_mode: i64,
    stochastic_casting: bool,
    seed: i64,
) -> Result<Tensor> {
    let mut format = Format::mx4(group_size, ebits, exponent_rounding(rounding_mode, seed as u64)?)?;
    if stochastic_casting {
        format = format.with_stochastic_codes(seed as u64)?;
    }
    quantize(context, input, &format)
}

#[operator(fbgemm_rs)]
fn dequantize_mx4(context: &Context, input: View, group_size: usize, ebits: u32, output_dtype: i64) -> Result<Tensor> {
    dequantize(context, input, &Format::mx4(group_size, ebits, ExponentRounding::Even)?, sparse_type(output_dtype)?)
}
