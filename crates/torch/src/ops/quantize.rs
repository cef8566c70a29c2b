//! The operators of fbgemm-quantize. Whatever its name says, a quantizer takes F32, F16 or BF16.

use super::{number, size, sparse_type};
use crate::call::Call;
use crate::stack::{Operator, operators};
use crate::tensor::TorchTensor;
use fbgemm::quantize::{self, ExponentRounding, Format, Fp8, Minifloat};
use fbgemm::{DType, Device, Error, Result, Tensor};
use fbgemm_core::internal::validate;
use std::sync::atomic::{AtomicU64, Ordering};

pub static GROUPS: &[&[Operator]] = &[OPERATORS];

fn encode(input: &TorchTensor, format: Format) -> Result<Tensor> {
    let call = Call::on("input", input)?;
    quantize::quantize(&call.context, call.view("input", input)?, &format)
}

fn decode(input: &TorchTensor, format: Format, dtype: DType) -> Result<Tensor> {
    let call = Call::on("input", input)?;
    quantize::dequantize(&call.context, call.view("input", input)?, &format, dtype)
}

/// FBGEMM's 8-bit rows differ between its devices.
fn encode_int8(input: &TorchTensor) -> Result<Tensor> {
    encode(input, if input.device("t")? == Device::Cpu { Format::int8() } else { Format::int8_padded() })
}

fn nbit(bits: i64) -> Result<Format> {
    Format::nbit(number("bit_rate", bits)?)
}

fn placed(format: Format, last: bool) -> Format {
    if last { format } else { format.with_parameters_first() }
}

fn fp8(forward: bool) -> Fp8 {
    if forward { Fp8::Forward } else { Fp8::Backward }
}

fn minifloat(bits: i64, bias: i64) -> Result<Minifloat> {
    Minifloat::new(number("ebits", bits)?, number("exponent_bias", bias)?)
}

/// The rule with this number in Python's `RoundingMode`.
pub(super) fn exponent_rounding(rounding: i64, seed: u64) -> Result<ExponentRounding> {
    Ok(match rounding {
        0 => ExponentRounding::Nearest,
        1 => ExponentRounding::Floor,
        2 => ExponentRounding::Even,
        3 => ExponentRounding::Stochastic(seed),
        4 => ExponentRounding::Ceil,
        _ => return Err(Error::invalid("rounding_mode", "from 0 to 4", rounding)),
    })
}

fn mx4(group: i64, exponent_bits: i64, rounding: i64, seed: u64) -> Result<Format> {
    let rounding = exponent_rounding(rounding, seed)?;
    Format::mx4(size("mx_group_size", group)?, number("ebits", exponent_bits)?, rounding)
}

operators! {
    fbgemm "(Tensor t) -> Tensor"
    fn FloatToFused8BitRowwiseQuantized(input: TorchTensor) -> Result<Tensor> { encode_int8(&input) }
    fbgemm "(Tensor t) -> Tensor"
    fn HalfToFused8BitRowwiseQuantized(input: TorchTensor) -> Result<Tensor> { encode_int8(&input) }
    fbgemm "(Tensor t) -> Tensor"
    fn FloatOrHalfToFused8BitRowwiseQuantized(input: TorchTensor) -> Result<Tensor> { encode_int8(&input) }

    fbgemm "(Tensor input) -> Tensor"
    fn Fused8BitRowwiseQuantizedToFloat(input: TorchTensor) -> Result<Tensor> { decode(&input, Format::int8(), DType::F32) }
    fbgemm "(Tensor input) -> Tensor"
    fn Fused8BitRowwiseQuantizedToHalf(input: TorchTensor) -> Result<Tensor> { decode(&input, Format::int8(), DType::F16) }
    fbgemm "(Tensor input) -> Tensor"
    fn Fused8BitRowwiseQuantizedToBfloat16(input: TorchTensor) -> Result<Tensor> { decode(&input, Format::int8(), DType::BF16) }
    fbgemm "(Tensor input, int output_dtype=0, bool scale_bias_last=True, bool quant_padding_float_type=True) -> Tensor"
    fn Fused8BitRowwiseQuantizedToFloatOrHalf(input: TorchTensor, dtype: i64, last: bool, wide: bool) -> Result<Tensor> {
        decode(&input, placed(if wide { Format::int8() } else { nbit(8)? }, last), sparse_type("output_dtype", dtype)?)
    }
    fbgemm "(Tensor input, Tensor D_offsets, int output_dtype) -> Tensor"
    fn Fused8BitRowwiseQuantizedToFloatMixedDim(input: TorchTensor, offsets: TorchTensor, dtype: i64) -> Result<Tensor> {
        let (call, dtype) = (Call::on("input", &input)?, sparse_type("output_dtype", dtype)?);
        quantize::dequantize_mixed(&call.context, call.view("input", &input)?, call.view("D_offsets", &offsets)?, dtype)
    }

    fbgemm "(Tensor input, int bit_rate) -> Tensor"
    fn FloatToFusedNBitRowwiseQuantizedSBHalf(input: TorchTensor, bits: i64) -> Result<Tensor> { encode(&input, nbit(bits)?) }
    fbgemm "(Tensor input, int bit_rate) -> Tensor"
    fn HalfToFusedNBitRowwiseQuantizedSBHalf(input: TorchTensor, bits: i64) -> Result<Tensor> { encode(&input, nbit(bits)?) }
    fbgemm "(Tensor input, int bit_rate) -> Tensor"
    fn FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(input: TorchTensor, bits: i64) -> Result<Tensor> { encode(&input, nbit(bits)?) }
    fbgemm "(Tensor input, int bit_rate, Tensor rowwise_min_max) -> Tensor"
    fn FloatOrHalfToFusedNBitRowwiseQuantizedSBHalfWithRowwiseMinMax(input: TorchTensor, bits: i64, ranges: TorchTensor) -> Result<Tensor> {
        let call = Call::on("input", &input)?;
        quantize::quantize_with_ranges(&call.context, call.view("input", &input)?, call.view("rowwise_min_max", &ranges)?, &nbit(bits)?)
    }

    fbgemm "(Tensor input, int bit_rate) -> Tensor"
    fn FusedNBitRowwiseQuantizedSBHalfToFloat(input: TorchTensor, bits: i64) -> Result<Tensor> { decode(&input, nbit(bits)?, DType::F32) }
    fbgemm "(Tensor input, int bit_rate) -> Tensor"
    fn FusedNBitRowwiseQuantizedSBHalfToHalf(input: TorchTensor, bits: i64) -> Result<Tensor> { decode(&input, nbit(bits)?, DType::F16) }
    fbgemm "(Tensor input, int bit_rate, int output_dtype=0, bool scale_bias_last=True) -> Tensor"
    fn FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(input: TorchTensor, bits: i64, dtype: i64, last: bool) -> Result<Tensor> {
        decode(&input, placed(nbit(bits)?, last), sparse_type("output_dtype", dtype)?)
    }
    fbgemm "(Tensor input, int bit_rate, int output_dtype) -> Tensor"
    fn FusedNBitRowwiseQuantizedSBHalfFrontToFloatOrHalf(input: TorchTensor, bits: i64, dtype: i64) -> Result<Tensor> {
        decode(&input, placed(nbit(bits)?, false), sparse_type("output_dtype", dtype)?)
    }

    fbgemm "(Tensor t, bool forward) -> Tensor"
    fn FloatToFP8RowwiseQuantized(input: TorchTensor, forward: bool) -> Result<Tensor> { encode(&input, Format::fp8_rowwise(fp8(forward))) }
    fbgemm "(Tensor input, bool forward, int output_dtype=0) -> Tensor"
    fn FP8RowwiseQuantizedToFloat(input: TorchTensor, forward: bool, dtype: i64) -> Result<Tensor> {
        decode(&input, Format::fp8_rowwise(fp8(forward)), sparse_type("output_dtype", dtype)?)
    }
    fbgemm "(Tensor t, bool forward, int row_dim) -> Tensor"
    fn FloatToPaddedFP8RowwiseQuantized(input: TorchTensor, forward: bool, group: i64) -> Result<Tensor> {
        encode(&input, Format::fp8_padded(fp8(forward), size("row_dim", group)?)?)
    }
    fbgemm "(Tensor input, bool forward, int row_dim, int output_last_dim=-1, int output_dtype=0) -> Tensor"
    fn PaddedFP8RowwiseQuantizedToFloat(input: TorchTensor, forward: bool, group: i64, width: i64, dtype: i64) -> Result<Tensor> {
        let (format, dtype) = (Format::fp8_padded(fp8(forward), size("row_dim", group)?)?, sparse_type("output_dtype", dtype)?);
        let Ok(width) = usize::try_from(width) else { return decode(&input, format, dtype) };
        let call = Call::on("input", &input)?;
        quantize::dequantize_to_width(&call.context, call.view("input", &input)?, &format, dtype, width)
    }

    fbgemm "(Tensor input, int ebits, int exponent_bias, float max_pos) -> Tensor"
    fn FloatToHFP8Quantized(input: TorchTensor, bits: i64, bias: i64, limit: f64) -> Result<Tensor> {
        encode(&input, Format::hfp8(minifloat(bits, bias)?.with_limit(limit as f32)?))
    }
    fbgemm "(Tensor input, int ebits, int exponent_bias) -> Tensor"
    fn HFP8QuantizedToFloat(input: TorchTensor, bits: i64, bias: i64) -> Result<Tensor> {
        decode(&input, Format::hfp8(minifloat(bits, bias)?), DType::F32)
    }

    // As in FBGEMM, `ebits` and `min_pos` are checked and change no result.
    fbgemm "(Tensor input, int bounding_box_size, int ebits, int mbits, int bias, float min_pos, float max_pos) -> Tensor"
    fn FloatToMSFPQuantized(input: TorchTensor, group: i64, ebits: i64, mbits: i64, bias: i64, least: f64, limit: f64) -> Result<Tensor> {
        if !(1..=8).contains(&ebits) {
            return Err(Error::invalid("ebits", "from 1 to 8", ebits));
        }
        if !(least > 0.0 && least < limit) {
            return Err(Error::invalid("min_pos", format_args!("above 0 and below `max_pos`, {limit}"), least));
        }
        encode(&input, Format::msfp(size("bounding_box_size", group)?, number("mbits", mbits)?, number("bias", bias)?, limit as f32)?)
    }
    // The values are stored as F32, so their format does not matter.
    fbgemm "(Tensor input, int ebits, int mbits, int bias) -> Tensor"
    fn MSFPQuantizedToFloat(input: TorchTensor, _ebits: i64, _mbits: i64, _bias: i64) -> Result<Tensor> {
        decode(&input, Format::msfp(1, 23, 127, f32::MAX)?, DType::F32)
    }

    // FBGEMM keeps the bits in a tensor of type F16.
    fbgemm "(Tensor input) -> Tensor"
    fn FloatToBfloat16Quantized(input: TorchTensor) -> Result<Tensor> {
        let call = Call::on("input", &input)?;
        let input = call.view("input", &input)?;
        // SAFETY: `quantize_into` writes every element, or the tensor is dropped unread.
        let mut bits = unsafe { call.context.uninit(DType::F16, input.shape())? };
        quantize::quantize_into(&call.context, input, &Format::bf16(), &mut bits).map(|()| bits)
    }
    fbgemm "(Tensor input) -> Tensor"
    fn Bfloat16QuantizedToFloat(input: TorchTensor) -> Result<Tensor> {
        let call = Call::on("input", &input)?;
        let input = call.view("input", &input)?;
        validate::dtype("input", &input, &[DType::F16, DType::BF16])?;
        quantize::dequantize(&call.context, input.reinterpret(DType::BF16)?, &Format::bf16(), DType::F32)
    }

    fbgemm "(Tensor input, int scale_bits, int elem_ebits, int elem_mbits, float elem_max_norm, int mx_group_size, \
        int? rounding_mode=None) -> Tensor"
    fn quantize_mx(input: TorchTensor, scale_bits: i64, ebits: i64, mbits: i64, largest: f64, group: i64, rounding: Option<i64>) -> Result<Tensor> {
        static CALLS: AtomicU64 = AtomicU64::new(0);
        let element = (scale_bits, ebits, mbits, largest);
        if element != (8, 2, 3, 6.0) {
            return Err(Error::invalid("scale_bits, elem_ebits, elem_mbits, elem_max_norm", "(8, 2, 3, 6.0)", format_args!("{element:?}")));
        }
        encode(&input, mx4(group, 2, rounding.unwrap_or(2), CALLS.fetch_add(1, Ordering::Relaxed))?)
    }
    fbgemm "(Tensor input, int mx_group_size) -> Tensor"
    fn dequantize_mx(input: TorchTensor, group: i64) -> Result<Tensor> { decode(&input, mx4(group, 2, 2, 0)?, DType::F32) }

    fbgemm_rs "(Tensor input, int group_size, int ebits, int rounding_mode, bool stochastic_casting, int seed) -> Tensor"
    fn quantize_mx4(input: TorchTensor, group: i64, bits: i64, rounding: i64, stochastic: bool, seed: i64) -> Result<Tensor> {
        let format = mx4(group, bits, rounding, seed as u64)?;
        encode(&input, if stochastic { format.with_stochastic_codes(seed as u64)? } else { format })
    }
    fbgemm_rs "(Tensor input, int group_size, int ebits, int output_dtype) -> Tensor"
    fn dequantize_mx4(input: TorchTensor, group: i64, bits: i64, dtype: i64) -> Result<Tensor> {
        decode(&input, mx4(group, bits, 2, 0)?, sparse_type("output_dtype", dtype)?)
    }
}
