//! The FP8 convolution.

use crate::aten::{Geometry, contiguous_strides};
use crate::tensor::TorchTensor;
use fbgemm::genai::quantize::Convolution;
use fbgemm::{Context, Error, Result, View};
use fbgemm_core::internal::validate;
use fbgemm_torch_macros::operator;

const CHANNELS_TO_END: [usize; 5] = [0, 2, 3, 4, 1];
const CHANNELS_TO_FRONT: [usize; 5] = [0, 4, 1, 2, 3];

/// Callers give the channels as the last axis, or as the second one of a tensor in `torch.channels_last_3d`. The shapes
/// tell which, and where both would fit, the strides do. The fake kernel has the same rule.
fn has_channels_first(activation: &View<'_>, filter: &View<'_>) -> bool {
    let fits = |axis: usize| activation.shape()[axis] == filter.shape()[axis];
    let is_innermost = activation.shape()[1] > 1 && activation.strides()[1] == 1;
    fits(1) && (!fits(4) || is_innermost)
}

fn with_channels_last(view: View<'_>) -> Result<View<'_>> {
    let shape = CHANNELS_TO_END.map(|axis| view.shape()[axis]);
    let strides = CHANNELS_TO_END.map(|axis| view.strides()[axis]);
    // SAFETY: the new view has the elements of the old.
    unsafe { View::from_raw_parts(view.as_ptr(), view.dtype(), view.device(), &shape, &strides) }
}

fn triple(name: &str, numbers: &[usize]) -> Result<[usize; 3]> {
    numbers.try_into().map_err(|_| Error::invalid(name, "three numbers", format_args!("{numbers:?}")))
}

#[operator(fbgemm)]
fn f8f8bf16_conv(
    context: &Context,
    activation: View,
    filter: View,
    scale: View,
    padding: Vec<usize>,
    stride: Vec<usize>,
    dilation: Vec<usize>,
) -> Result<TorchTensor> {
    validate::axes::<5>("activation", &activation)?;
    validate::axes::<5>("filter", &filter)?;
    let channels_first = has_channels_first(&activation, &filter);
    let convolution = if channels_first {
        Convolution::new(with_channels_last(activation)?, with_channels_last(filter)?)
    } else {
        Convolution::new(activation, filter)
    };
    let result = convolution
        .scale(scale)
        .padding(triple("padding", &padding)?)
        .stride(triple("stride", &stride)?)
        .dilation(triple("dilation", &dilation)?)
        .run(context)?;
    if !channels_first {
        return Ok(result.into());
    }
    let shape: Vec<_> = result.shape().iter().map(|&extent| extent as i64).collect();
    let strides = contiguous_strides(&shape);
    let permuted = |numbers: &[i64]| CHANNELS_TO_FRONT.map(|axis| numbers[axis]).to_vec();
    // SAFETY: the alias has the result's elements.
    unsafe {
        TorchTensor::from(result).alias(&Geometry { shape: permuted(&shape), strides: permuted(&strides), offset: 0 })
    }
}
