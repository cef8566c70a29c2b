//! The operators that leave another's result in an argument, which takes its shape.

use super::quantize::{FloatOrHalfToFused8BitRowwiseQuantized, Fused8BitRowwiseQuantizedToFloatOrHalf};
use super::sparse::sums::lengths_range;
use crate::tensor::TorchTensor;
use fbgemm::{Context, Error, Result, Tensor, View};
use fbgemm_torch_macros::operator;

/// Returns `output`.
///
/// # Safety
/// No view of an argument may be used afterwards: it may lie in the storage that this moves and writes.
unsafe fn store(output: &TorchTensor, result: Tensor) -> Result<TorchTensor> {
    // SAFETY: only the description is used, and only before the tensor changes.
    let old = unsafe { output.view("output")? };
    if old.dtype() != result.dtype() || old.device() != result.device() {
        let expected = format_args!("of type {} on {}", result.dtype(), result.device());
        return Err(Error::invalid("output", expected, format_args!("of type {} on {}", old.dtype(), old.device())));
    }
    if old.shape() != result.shape() {
        let shape: Vec<_> = result.shape().iter().map(|&extent| extent as i64).collect();
        if old.len() == result.view().len() && !old.is_contiguous() {
            let expected = format_args!("of shape {shape:?} or contiguous");
            return Err(Error::invalid("output", expected, format_args!("strided by {:?}", old.strides())));
        }
        // SAFETY: the caller's promise.
        if !unsafe { output.resize(&shape)? } {
            return Err(Error::invalid(
                "output",
                format_args!("of shape {shape:?} or resizable"),
                "in borrowed memory",
            ));
        }
    }
    output.assign("output", &result.into())?;
    output.try_clone()
}

#[operator(fbgemm, device = input, returns = output)]
fn FloatToFused8BitRowwiseQuantizedOut(
    context: &Context,
    #[written] output: &TorchTensor,
    input: View,
) -> Result<TorchTensor> {
    let rows = FloatOrHalfToFused8BitRowwiseQuantized(context, input)?;
    // SAFETY: `input` has had its last use.
    unsafe { store(output, rows) }
}

#[operator(fbgemm, device = input, returns = output)]
fn Fused8BitRowwiseQuantizedToFloatOut(
    context: &Context,
    #[written] output: &TorchTensor,
    input: View,
    #[default(true)] scale_bias_last: bool,
    #[default(true)] quant_padding_float_type: bool,
) -> Result<TorchTensor> {
    const FP32: i64 = 0;
    let values =
        Fused8BitRowwiseQuantizedToFloatOrHalf(context, input, FP32, scale_bias_last, quant_padding_float_type)?;
    // SAFETY: `input` has had its last use.
    unsafe { store(output, values) }
}

/// FBGEMM's schema does not say that it writes `output`.
#[operator(fbgemm, device = t_in, untraceable)]
fn lengths_range_out(
    context: &Context,
    output: &TorchTensor,
    t_in: View,
    #[symbolic]
    #[default(None)]
    shape: Option<Vec<usize>>,
) -> Result<TorchTensor> {
    let ranges = lengths_range(context, t_in, shape)?;
    // SAFETY: `t_in` has had its last use.
    unsafe { store(output, ranges) }
}
