//! The quantizers, and what prepares 4-bit weights.

use super::pair;
use crate::call::Call;
use crate::ops::quantize::exponent_rounding;
use crate::ops::size;
use crate::shim::{self, ABI_VERSION, torch};
use crate::slots::{FromSlot, IntoSlot, ScalarType};
use crate::stack::operators;
use crate::tensor::TorchTensor as T;
use fbgemm::genai::quantize::internal::{Source, Step};
use fbgemm::genai::quantize::{self, Granularity, Quantizer};
use fbgemm::{DType, Error, Result, Tensor, View};

/// A number from torch's generator for the call's device, so that seeds and captured graphs work as they do for torch.
fn seed(call: &Call) -> Result<T> {
    // SAFETY: the operator overwrites the tensor. It takes that and an optional generator, and returns the tensor.
    unsafe {
        let mut stack = [call.context.uninit(DType::I64, &[1])?.into_slot()?, None::<i64>.into_slot()?];
        match torch().shim.torch_call_dispatcher(
            c"aten::random_".as_ptr(),
            c"".as_ptr(),
            stack.as_mut_ptr(),
            ABI_VERSION,
        ) {
            0 => T::take(stack[0]),
            _ => Err(shim::failure("random_")),
        }
    }
}

fn bounded<'a>(call: &Call, quantizer: Quantizer<'a>, bound: &'a Option<T>) -> Result<Quantizer<'a>> {
    Ok(call.optional("scale_ub", bound)?.map_or(quantizer, |bound| quantizer.upper_bound(bound)))
}

fn run(call: &Call, quantizer: Quantizer<'_>, input: &T, stochastic: bool) -> Result<quantize::Quantized> {
    let seed = stochastic.then(|| seed(call)).transpose()?;
    call.optional("seed", &seed)?
        .map_or(quantizer, |seed| quantizer.stochastic(seed))
        .run(&call.context, call.view("input", input)?)
}

fn fp8(input: &T, quantizer: Quantizer<'_>, bound: &Option<T>, stochastic: bool) -> Result<Vec<Tensor>> {
    let call = Call::on("input", input)?;
    pair(run(&call, bounded(&call, quantizer, bound)?, input, stochastic)?).map(|(codes, scales)| vec![codes, scales])
}

/// The scale of the first `rows[0]` rows, or of all.
fn measure(call: &Call, quantizer: Quantizer<'_>, input: &T, rows: &Option<T>, bound: &Option<T>) -> Result<Tensor> {
    let source = Source { valid: call.optional("bs", rows)?, ..Source::new(call.view("input", input)?) };
    bounded(call, quantizer, bound)?.measure(&call.context, &source)
}

fn per_tensor() -> Quantizer<'static> {
    Quantizer::fp8(DType::F8E4M3, Granularity::Tensor)
}

/// Copies a result over an argument with as many bytes.
fn overwrite(call: &Call, name: &'static str, target: &T, result: &Tensor) -> Result<()> {
    call.change(name, target, |target| {
        let (bytes, dtype) = (result.view().len(), target.view().dtype());
        if target.view().len() * dtype.size() != bytes {
            return Err(Error::invalid(
                name,
                format_args!("{bytes} bytes long"),
                format_args!("{dtype}{:?}", target.view().shape()),
            ));
        }
        // SAFETY: these are the result's own bytes, which are aligned for any type.
        let from =
            unsafe { View::from_raw_parts(result.data(), dtype, result.device(), &[bytes / dtype.size()], &[1])? };
        call.context.copy_into(from, target)
    })
}

fn block(extents: &[i64]) -> Result<[usize; 2]> {
    match *extents {
        [] => Ok([1, usize::MAX]),
        [rows, columns] => Ok([size("block_m", rows)?, size("block_k", columns)?]),
        _ => Err(Error::invalid("block", "two numbers or none", format_args!("{extents:?}"))),
    }
}

operators! {
    fbgemm "(Tensor input, Tensor? bs=None, Tensor? scale_ub=None, ScalarType? output_dtype=None, \
        bool stochastic_rounding=False) -> Tensor[]"
    fn quantize_fp8_per_row(input: T, _rows: Option<T>, bound: Option<T>, dtype: Option<ScalarType>, stochastic: bool) -> Result<Vec<Tensor>> {
        let dtype = dtype.map_or(Ok(DType::F8E4M3), |dtype| dtype.dtype("output_dtype"))?;
        fp8(&input, Quantizer::fp8(dtype, Granularity::Row).flat(), &bound, stochastic)
    }

    fbgemm "(Tensor input, Tensor? bs=None, Tensor? scale_ub=None) -> Tensor[]"
    fn quantize_fp8_per_col(input: T, _rows: Option<T>, bound: Option<T>) -> Result<Vec<Tensor>> {
        fp8(&input, Quantizer::fp8(DType::F8E4M3, Granularity::Column), &bound, false)
    }

    fbgemm "(Tensor input, Tensor? bs=None, Tensor? scale_ub=None, bool stochastic_rounding=False) -> Tensor[]"
    fn quantize_fp8_per_tensor(input: T, rows: Option<T>, bound: Option<T>, stochastic: bool) -> Result<Vec<Tensor>> {
        if rows.is_none() {
            return fp8(&input, per_tensor(), &bound, stochastic);
        }
        let call = Call::on("input", &input)?;
        let scale = measure(&call, per_tensor(), &input, &rows, &bound)?;
        Ok(vec![run(&call, Quantizer::fixed(DType::F8E4M3, &scale), &input, stochastic)?.codes, scale])
    }

    fbgemm "(Tensor input, Tensor? bs=None, Tensor? scale_ub=None) -> Tensor"
    fn get_fp8_per_tensor_scale(input: T, rows: Option<T>, bound: Option<T>) -> Result<Tensor> {
        measure(&Call::on("input", &input)?, per_tensor().flat(), &input, &rows, &bound)
    }

    fbgemm "(Tensor input, Tensor scale, Tensor? bs=None, bool stochatic_rounding=False) -> Tensor"
    fn quantize_fp8_per_tensor_fixed_scale(input: T, scale: T, _rows: Option<T>, stochastic: bool) -> Result<Tensor> {
        let call = Call::on("input", &input)?;
        Ok(run(&call, Quantizer::fixed(DType::F8E4M3, call.view("scale", &scale)?), &input, stochastic)?.codes)
    }

    fbgemm "(Tensor X, float scale) -> Tensor"
    fn per_tensor_quantize_i8(input: T, scale: f64) -> Result<Tensor> {
        Ok(run(&Call::on("X", &input)?, by_constant(scale)?, &input, false)?.codes)
    }

    fbgemm "(Tensor X) -> (Tensor, Tensor)"
    fn per_tensor_dynamic_quantize_i8(input: T) -> Result<(Tensor, Tensor)> {
        pair(run(&Call::on("X", &input)?, Quantizer::int8(Granularity::Tensor).scales_as(DType::BF16), &input, false)?)
    }

    fbgemm "(Tensor X1, Tensor X2, float scale) -> Tensor"
    fn silu_mul_quantize_i8(values: T, gate: T, scale: f64) -> Result<Tensor> {
        let call = Call::on("X1", &values)?;
        let source = Source { step: Step::Gate(call.view("X2", &gate)?), ..Source::new(call.view("X1", &values)?) };
        Ok(by_constant(scale)?.run_on(&call.context, &source)?.codes)
    }

    fbgemm "(Tensor(a!) output, Tensor input, Tensor(b!) output_scale, Tensor input_scale) -> ()"
    fn scaled_fp4_quant(codes: T, input: T, scales: T, global: T) -> Result<()> {
        let call = Call::on("input", &input)?;
        let results = pair(run(&call, Quantizer::nvfp4(call.view("input_scale", &global)?), &input, false)?)?;
        overwrite(&call, "output_scale", &scales, &results.1)?;
        overwrite(&call, "output", &codes, &results.0)
    }

    fbgemm "(Tensor input, Tensor? static_scales=None, Tensor? bs=None, Tensor? scale_ub=None) -> Tensor[]"
    fn fake_quantize_nvfp4_per_tensor(input: T, given: Option<T>, rows: Option<T>, bound: Option<T>) -> Result<Vec<Tensor>> {
        let call = Call::on("input", &input)?;
        let largest = match call.optional("static_scales", &given)? {
            Some(given) => call.context.copy(given)?,
            None => measure(&call, Quantizer::largest().flat(), &input, &rows, &bound)?,
        };
        let dtype = call.view("input", &input)?.dtype();
        Ok(vec![run(&call, Quantizer::nvfp4_by_largest(&largest).stored_as(dtype), &input, false)?.codes, largest])
    }

    fbgemm "(Tensor WQ, Tensor w_scale) -> (Tensor, Tensor)"
    fn preshuffle_i4(codes: T, scales: T) -> Result<(Tensor, Tensor)> {
        let call = Call::on("WQ", &codes)?;
        let shuffled = quantize::shuffle_int4(&call.context, call.view("WQ", &codes)?, call.view("w_scale", &scales)?)?;
        Ok((shuffled.codes, shuffled.scales))
    }

    fbgemm_rs "(Tensor input, int[] block, Tensor? scale_ub, Tensor? valid, Tensor? m_sizes, bool transposed) -> (Tensor, Tensor)"
    fn quantize_fp8(
        input: T, extents: Vec<i64>, bound: Option<T>, valid: Option<T>, sizes: Option<T>, transposed: bool,
    ) -> Result<(Tensor, Tensor)> {
        let call = Call::on("input", &input)?;
        let granularity = if extents.is_empty() { Granularity::Row } else { Granularity::Blocks(block(&extents)?) };
        let quantizer = Quantizer::fp8_by_reciprocal(granularity).transposed(transposed).by_group(call.optional("m_sizes", &sizes)?);
        let source = Source { valid: call.optional("zero_start_index_M", &valid)?, ..Source::new(call.view("input", &input)?) };
        pair(bounded(&call, quantizer, &bound)?.run_on(&call.context, &source)?)
    }

    fbgemm_rs "(Tensor input, int group_size, bool with_zeros, bool packed) -> Tensor[]"
    fn quantize_int4(input: T, group: i64, with_zeros: bool, packed: bool) -> Result<Vec<Tensor>> {
        let quantizer = if with_zeros { Quantizer::int4_with_zeros } else { Quantizer::int4 }(size("group_size", group)?);
        let results = run(&Call::on("input", &input)?, if packed { quantizer } else { quantizer.unpacked() }, &input, false)?;
        Ok([Some(results.codes), results.scales, results.zeros].into_iter().flatten().collect())
    }

    fbgemm_rs "(Tensor input, bool fp4, int group_size, int rounding_mode, bool tiled) -> (Tensor, Tensor)"
    fn quantize_mx(input: T, fp4: bool, group: i64, rounding: i64, tiled: bool) -> Result<(Tensor, Tensor)> {
        let quantizer = if fp4 { Quantizer::mx(DType::F4E2M1X2).stored_as(DType::U8) } else { Quantizer::mx(DType::F8E4M3) };
        let quantizer = quantizer.micro_blocks(size("group_size", group)?, exponent_rounding(rounding, 0)?);
        pair(run(&Call::on("input", &input)?, if tiled { quantizer } else { quantizer.transposed(false) }, &input, false)?)
    }

    fbgemm_rs "(Tensor codes) -> Tensor"
    fn pack_int4(codes: T) -> Result<Tensor> {
        let call = Call::on("codes", &codes)?;
        quantize::pack_int4(&call.context, call.view("codes", &codes)?)
    }

    fbgemm_rs "(Tensor codes, Tensor scales, Tensor? column_scales, int[] block, ScalarType dtype) -> Tensor"
    fn rescale(codes: T, scales: T, column_scales: Option<T>, extents: Vec<i64>, dtype: ScalarType) -> Result<Tensor> {
        let call = Call::on("codes", &codes)?;
        let scales = [Some(call.view("scales", &scales)?), call.optional("column_scales", &column_scales)?];
        quantize::internal::rescale(&call.context, call.view("codes", &codes)?, scales, block(&extents)?, dtype.dtype("dtype")?)
    }
}

fn by_constant(scale: f64) -> Result<Quantizer<'static>> {
    let factor = (1.0 / scale) as f32;
    if factor.is_finite() {
        Ok(Quantizer::times(DType::I8, factor))
    } else {
        Err(Error::invalid("scale", "a number other than 0", scale))
    }
}
