//! The quantizers, and what prepares 4-bit weights.

use super::codes_and_scales;
use crate::arguments::{TensorArg, TensorArgMut};
use crate::shim::{self, ABI_VERSION, torch};
use crate::slots::{FromSlot, IntoSlot};
use crate::tensor::TorchTensor;
use fbgemm::genai::quantize::internal::{Source, Step};
use fbgemm::genai::quantize::{self, Granularity, Quantized, Quantizer};
use fbgemm::{Context, DType, Error, Result, Tensor, View};
use fbgemm_torch_macros::operator;

/// A number from torch's generator for the context's device, so that seeds and CUDA graphs work as they do for torch.
fn random_seed(context: &Context) -> Result<TorchTensor> {
    // SAFETY: the operator overwrites the tensor. It takes that and an optional generator, and returns the tensor.
    unsafe {
        let mut stack = [context.uninit(DType::I64, &[1])?.into_slot()?, None::<i64>.into_slot()?];
        match torch().shim.torch_call_dispatcher(
            c"aten::random_".as_ptr(),
            c"".as_ptr(),
            stack.as_mut_ptr(),
            ABI_VERSION,
        ) {
            0 => TorchTensor::take(stack[0]),
            _ => Err(shim::failure("random_")),
        }
    }
}

fn run(context: &Context, quantizer: Quantizer<'_>, input: View<'_>, stochastic: bool) -> Result<Quantized> {
    if !stochastic {
        return quantizer.run(context, input);
    }
    let seed = random_seed(context)?;
    // SAFETY: nothing else has the new tensor.
    quantizer.stochastic(unsafe { seed.view("seed")? }).run(context, input)
}

fn bounded<'a>(quantizer: Quantizer<'a>, scale_ub: Option<View<'a>>) -> Quantizer<'a> {
    scale_ub.map_or(quantizer, |bound| quantizer.upper_bound(bound))
}

fn into_list(quantized: Quantized) -> Vec<Tensor> {
    [Some(quantized.codes), quantized.scales, quantized.zeros].into_iter().flatten().collect()
}

/// The scale of the first `valid_rows[0]` rows, or of all.
fn measure(
    context: &Context,
    quantizer: Quantizer<'_>,
    input: View<'_>,
    valid_rows: Option<View<'_>>,
) -> Result<Tensor> {
    quantizer.measure(context, &Source { valid: valid_rows, ..Source::new(input) })
}

fn fp8_per_tensor(scale_ub: Option<View<'_>>) -> Quantizer<'_> {
    bounded(Quantizer::fp8(DType::F8E4M3, Granularity::Tensor), scale_ub)
}

fn int8_with_scale(scale: f64) -> Result<Quantizer<'static>> {
    let factor = (1.0 / scale) as f32;
    if !factor.is_finite() {
        return Err(Error::invalid("scale", "a number other than 0", scale));
    }
    Ok(Quantizer::times(DType::I8, factor))
}

/// Copies a result over an argument with as many bytes.
fn overwrite(context: &Context, argument: TensorArgMut<'_>, result: &Tensor) -> Result<()> {
    argument.change(context, |target| {
        let bytes = result.view().len();
        let dtype = target.view().dtype();
        if target.view().len() * dtype.size() != bytes {
            let found = format!("{dtype}{:?}", target.view().shape());
            return Err(Error::invalid(argument.name, format_args!("{bytes} bytes long"), found));
        }
        // SAFETY: these are the result's own bytes, which are aligned for any type.
        let source =
            unsafe { View::from_raw_parts(result.data(), dtype, result.device(), &[bytes / dtype.size()], &[1])? };
        context.copy_into(source, target)
    })
}

/// No extents mean whole rows.
fn block_shape(block: &[usize]) -> Result<[usize; 2]> {
    match *block {
        [] => Ok([1, usize::MAX]),
        [rows, columns] => Ok([rows, columns]),
        _ => Err(Error::invalid("block", "two numbers or none", format_args!("{block:?}"))),
    }
}

#[operator(fbgemm)]
fn quantize_fp8_per_row(
    context: &Context,
    input: View,
    #[default(None)] _bs: Option<TensorArg>,
    #[default(None)] scale_ub: Option<View>,
    #[default(None)] output_dtype: Option<DType>,
    #[default(false)] stochastic_rounding: bool,
) -> Result<Vec<Tensor>> {
    let quantizer = Quantizer::fp8(output_dtype.unwrap_or(DType::F8E4M3), Granularity::Row).flat();
    run(context, bounded(quantizer, scale_ub), input, stochastic_rounding).map(into_list)
}

#[operator(fbgemm, fake = [like(input, float8_e4m3fn), empty(input, [input.shape[-1]], float32)])]
fn quantize_fp8_per_col(
    context: &Context,
    input: View,
    #[default(None)] _bs: Option<TensorArg>,
    #[default(None)] scale_ub: Option<View>,
) -> Result<Vec<Tensor>> {
    bounded(Quantizer::fp8(DType::F8E4M3, Granularity::Column), scale_ub).run(context, input).map(into_list)
}

#[operator(fbgemm, fake = [like(input, float8_e4m3fn), empty(input, [], float32)])]
fn quantize_fp8_per_tensor(
    context: &Context,
    input: View,
    #[default(None)] bs: Option<View>,
    #[default(None)] scale_ub: Option<View>,
    #[default(false)] stochastic_rounding: bool,
) -> Result<Vec<Tensor>> {
    if bs.is_none() {
        return run(context, fp8_per_tensor(scale_ub), input, stochastic_rounding).map(into_list);
    }
    let scale = measure(context, fp8_per_tensor(scale_ub), input, bs)?;
    let quantized = run(context, Quantizer::fixed(DType::F8E4M3, &scale), input, stochastic_rounding)?;
    Ok(vec![quantized.codes, scale])
}

#[operator(fbgemm, fake = empty(input, [1], float32))]
fn get_fp8_per_tensor_scale(
    context: &Context,
    input: View,
    #[default(None)] bs: Option<View>,
    #[default(None)] scale_ub: Option<View>,
) -> Result<Tensor> {
    measure(context, fp8_per_tensor(scale_ub).flat(), input, bs)
}

/// The spelling in the schema is FBGEMM's.
#[operator(fbgemm, fake = like(input, float8_e4m3fn))]
fn quantize_fp8_per_tensor_fixed_scale(
    context: &Context,
    input: View,
    scale: View,
    #[default(None)] _bs: Option<TensorArg>,
    #[name("stochatic_rounding")]
    #[default(false)]
    stochastic_rounding: bool,
) -> Result<Tensor> {
    Ok(run(context, Quantizer::fixed(DType::F8E4M3, scale), input, stochastic_rounding)?.codes)
}

#[operator(fbgemm, fake = like(X, int8))]
fn per_tensor_quantize_i8(context: &Context, X: View, scale: f64) -> Result<Tensor> {
    Ok(int8_with_scale(scale)?.run(context, X)?.codes)
}

#[operator(fbgemm, fake = (like(X, int8), empty(X, [], bfloat16)))]
fn per_tensor_dynamic_quantize_i8(context: &Context, X: View) -> Result<(Tensor, Tensor)> {
    codes_and_scales(Quantizer::int8(Granularity::Tensor).scales_as(DType::BF16).run(context, X)?)
}

#[operator(fbgemm, fake = like(X1, int8))]
fn silu_mul_quantize_i8(context: &Context, X1: View, X2: View, scale: f64) -> Result<Tensor> {
    let source = Source { step: Step::Gate(X2), ..Source::new(X1) };
    Ok(int8_with_scale(scale)?.run_on(context, &source)?.codes)
}

#[operator(fbgemm, device = input, fake = ())]
fn scaled_fp4_quant(
    context: &Context,
    output: TensorArgMut,
    input: View,
    output_scale: TensorArgMut,
    input_scale: View,
) -> Result<()> {
    let (codes, scales) = codes_and_scales(Quantizer::nvfp4(input_scale).run(context, input)?)?;
    overwrite(context, output_scale, &scales)?;
    overwrite(context, output, &codes)
}

#[operator(fbgemm)]
fn fake_quantize_nvfp4_per_tensor(
    context: &Context,
    input: View,
    #[default(None)] static_scales: Option<View>,
    #[default(None)] bs: Option<View>,
    #[default(None)] scale_ub: Option<View>,
) -> Result<Vec<Tensor>> {
    let amax = match static_scales {
        Some(static_scales) => context.copy(static_scales)?,
        None => measure(context, bounded(Quantizer::largest(Granularity::Tensor).flat(), scale_ub), input, bs)?,
    };
    let rounded = Quantizer::nvfp4_by_largest(&amax).stored_as(input.dtype()).run(context, input)?;
    Ok(vec![rounded.codes, amax])
}

#[operator(fbgemm)]
fn preshuffle_i4(context: &Context, WQ: View, w_scale: View) -> Result<(Tensor, Tensor)> {
    let shuffled = quantize::shuffle_int4(context, WQ, w_scale)?;
    Ok((shuffled.codes, shuffled.scales))
}

#[operator(fbgemm_rs)]
fn quantize_fp8(
    context: &Context,
    input: View,
    block: Vec<usize>,
    scale_ub: Option<View>,
    #[name("valid")] zero_start_index_M: Option<View>,
    m_sizes: Option<View>,
    transposed: bool,
) -> Result<(Tensor, Tensor)> {
    let granularity = if block.is_empty() { Granularity::Row } else { Granularity::Blocks(block_shape(&block)?) };
    let quantizer = Quantizer::fp8_by_reciprocal(granularity).transposed(transposed).by_group(m_sizes);
    let source = Source { valid: zero_start_index_M, ..Source::new(input) };
    codes_and_scales(bounded(quantizer, scale_ub).run_on(context, &source)?)
}

/// By rows or as a whole, dividing by scales that take no largest magnitude to be below `least_amax`.
#[operator(fbgemm_rs)]
fn quantize_fp8_above(
    context: &Context,
    input: View,
    by_rows: bool,
    least_amax: f64,
    scale_ub: Option<View>,
    zero_start_index_M: Option<View>,
) -> Result<(Tensor, Tensor)> {
    // The scale and its reciprocal must be normal numbers.
    if !(1e-30..=1e30).contains(&least_amax) {
        return Err(Error::invalid("eps_opt", "from 1e-30 to 1e30", least_amax));
    }
    let granularity = if by_rows { Granularity::Row } else { Granularity::Tensor };
    let quantizer = Quantizer::fp8(DType::F8E4M3, granularity).least_amax(least_amax as f32);
    let source = Source { valid: zero_start_index_M, ..Source::new(input) };
    codes_and_scales(bounded(quantizer, scale_ub).run_on(context, &source)?)
}

#[operator(fbgemm_rs)]
fn quantize_int4(
    context: &Context,
    input: View,
    group_size: usize,
    with_zeros: bool,
    packed: bool,
) -> Result<Vec<Tensor>> {
    let mut quantizer = if with_zeros { Quantizer::int4_with_zeros(group_size) } else { Quantizer::int4(group_size) };
    if !packed {
        quantizer = quantizer.unpacked();
    }
    quantizer.run(context, input).map(into_list)
}

#[operator(fbgemm_rs, fake = empty(codes, [*codes.shape[..-1], codes.shape[-1] / 2]))]
fn pack_int4(context: &Context, codes: View) -> Result<Tensor> {
    quantize::pack_int4(context, codes)
}

#[operator(fbgemm_rs, fake = like(codes, dtype))]
fn rescale(
    context: &Context,
    codes: View,
    scales: View,
    column_scales: Option<View>,
    block: Vec<usize>,
    dtype: DType,
) -> Result<Tensor> {
    quantize::internal::rescale(context, codes, [Some(scales), column_scales], block_shape(&block)?, dtype)
}
