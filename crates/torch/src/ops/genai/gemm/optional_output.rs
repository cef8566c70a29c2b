//! FBGEMM's GEMMs that may write into an argument and return it, and those with micro scales.

use super::general::Description;
use crate::arguments::{OperatorName, TensorArgMut};
use crate::aten::Geometry;
use crate::tensor::TorchTensor;
use fbgemm::{Context, DType, Error, Result, Tensor, View};
use fbgemm_torch_macros::operator;

/// Returns `output`, or else a new tensor.
fn run(context: &Context, description: Description, output: Option<TensorArgMut>) -> Result<TorchTensor> {
    match output {
        Some(output) => write(context, description, output, false),
        None => description.gemm().run(context).map(TorchTensor::from),
    }
}

/// Returns `output`, in the result's shape if it is flat or empty.
fn write(context: &Context, description: Description, output: TensorArgMut, accumulate: bool) -> Result<TorchTensor> {
    let shape = output.change(context, |output| description.gemm().write_to(context, output, accumulate))?;
    let shape: Vec<_> = shape.into_iter().map(|extent| extent as i64).collect();
    let given = output.tensor.geometry(output.name)?;
    if given.shape == shape {
        return output.tensor.try_clone();
    }
    let mut geometry = Geometry::contiguous(&shape);
    if geometry.span() > 1 {
        geometry.strides.iter_mut().for_each(|stride| *stride *= given.strides[0]);
    }
    // SAFETY: the GEMM has checked that `output` is as empty as the result, or has its elements along one axis.
    unsafe { output.tensor.alias(&geometry) }
}

/// What has too few axes stays as it is, for the GEMM to refuse.
fn transposed(matrices: View) -> View {
    matrices.transpose().unwrap_or(matrices)
}

/// Pairs of FP4 codes come in any type of one byte. The GEMM refuses other types.
fn fp4(codes: View) -> View {
    codes.reinterpret(DType::U8).unwrap_or(codes)
}

/// Micro scales often come as plain bytes, or several to a wider element, so the caller says what they are.
fn micro_scales<'a>(name: &str, scales: View<'a>, is_mx: bool) -> Result<View<'a>> {
    let dtype = if is_mx { DType::F8E8M0 } else { DType::F8E4M3 };
    let scales = if scales.shape().is_empty() { scales.reshape(&[1])? } else { scales };
    let per_element = scales.dtype().size();
    if per_element == 1 {
        return scales.reinterpret(dtype);
    }
    let last = scales.shape().len() - 1;
    if scales.strides()[last] != 1 {
        let sentence = format_args!("`{name}` has several scales to an element, so its last axis must be contiguous");
        return Err(Error::bad_argument(name, sentence));
    }
    let mut shape = scales.shape().to_vec();
    let mut strides: Vec<_> = scales.strides().iter().map(|stride| stride * per_element).collect();
    shape[last] *= per_element;
    strides[last] = 1;
    // SAFETY: the new view has the bytes of the old, and every byte is a scale.
    unsafe { View::from_raw_parts(scales.as_ptr(), dtype, scales.device(), &shape, &strides) }
}

impl<'a> Description<'a> {
    fn with_micro_scales(self, x_scale: View<'a>, w_scale: View<'a>, is_mx: bool) -> Result<Self> {
        let x_scale = Some(micro_scales("x_scale", x_scale, is_mx)?);
        let w_scale = Some(micro_scales("w_scale", w_scale, is_mx)?);
        Ok(Self { x_scale, w_scale, ..self })
    }

    /// `w` comes transposed. The groups share out M if it is a stack, and otherwise K.
    fn by_offsets(name: &'a str, x: View<'a>, w: View<'a>, offsets: View<'a>) -> Self {
        let grouping = if w.shape().len() == 3 { "row ends" } else { "column ends" };
        Self { sizes: Some(offsets), grouping, ..Self::new(name, x, transposed(w)) }
    }
}

#[operator(fbgemm)]
fn f8f8bf16_cublas(
    context: &Context,
    name: OperatorName,
    A: View,
    B: View,
    #[default(None)] Ainvs: Option<View>,
    #[default(None)] Binvs: Option<View>,
    #[default(true)] use_fast_accum: bool,
    #[default(None)] output: Option<TensorArgMut>,
) -> Result<TorchTensor> {
    let gemm = Description { x_scale: Ainvs, w_scale: Binvs, fast: use_fast_accum, ..Description::new(name, A, B) };
    run(context, gemm, output)
}

#[operator(fbgemm)]
fn f8f8bf16_rowwise_batched(
    context: &Context,
    name: OperatorName,
    XQ: View,
    WQ: View,
    x_scale: View,
    w_scale: View,
    #[default(None)] bias: Option<View>,
    #[default(true)] use_fast_accum: bool,
    #[default(None)] output: Option<TensorArgMut>,
) -> Result<TorchTensor> {
    let gemm = Description {
        x_scale: Some(x_scale),
        w_scale: Some(w_scale),
        bias,
        fast: use_fast_accum,
        ..Description::new(name, XQ, WQ)
    };
    run(context, gemm, output)
}

#[operator(fbgemm, also = [bf16bf16bf16_grouped_grad])]
fn bf16bf16bf16_grouped_stacked(
    context: &Context,
    name: OperatorName,
    X: View,
    W: View,
    M_sizes: View,
    #[default(None)] out: Option<TensorArgMut>,
    #[default(None)] num_sms: Option<usize>,
) -> Result<TorchTensor> {
    run(context, Description { sizes: Some(M_sizes), num_sms, ..Description::new(name, X, W) }, out)
}

#[operator(fbgemm)]
fn bf16bf16bf16_grouped_wgrad(
    context: &Context,
    name: OperatorName,
    X: View,
    W: View,
    M_sizes: View,
    #[default(None)] output: Option<TensorArgMut>,
    #[default(false)] output_accum: bool,
    #[default(None)] num_sms: Option<usize>,
) -> Result<TorchTensor> {
    let operands = Description::new(name, transposed(X), transposed(W));
    let description = Description { sizes: Some(M_sizes), grouping: "columns", num_sms, ..operands };
    if !output_accum {
        return run(context, description, output);
    }
    let output = output.ok_or_else(|| Error::invalid("output", "a tensor under `output_accum`", "None"))?;
    write(context, description, output, true)
}

#[operator(fbgemm)]
fn f4f4bf16(
    context: &Context,
    name: OperatorName,
    XQ: View,
    WQ: View,
    x_scale: View,
    w_scale: View,
    #[default(None)] output: Option<TensorArgMut>,
    #[default(None)] global_scale: Option<View>,
) -> Result<TorchTensor> {
    let gemm = Description { scale: global_scale, ..Description::new(name, fp4(XQ), fp4(WQ)) };
    run(context, gemm.with_micro_scales(x_scale, w_scale, global_scale.is_none())?, output)
}

#[operator(fbgemm, fake = empty(XQ, [*XQ.shape[..-1], WQ.shape[-2]], bfloat16))]
fn f4f4bf16_grouped_stacked(
    context: &Context,
    name: OperatorName,
    XQ: View,
    WQ: View,
    x_scale: View,
    w_scale: View,
    M_sizes: View,
    #[default(None)] global_scale: Option<View>,
    #[default(None)] starting_row_after_padding: Option<View>,
    #[default(true)] use_mx: bool,
) -> Result<Tensor> {
    let description = Description {
        sizes: Some(M_sizes),
        scale: global_scale,
        starts: starting_row_after_padding,
        ..Description::new(name, fp4(XQ), fp4(WQ))
    };
    description.with_micro_scales(x_scale, w_scale, use_mx)?.gemm().run(context)
}

#[operator(fbgemm)]
fn f4f4bf16_grouped_mm(
    context: &Context,
    name: OperatorName,
    XQ: View,
    WQ: View,
    x_scale: View,
    w_scale: View,
    offsets: View,
    #[default(None)] output: Option<TensorArgMut>,
    #[default(None)] global_scale: Option<View>,
) -> Result<TorchTensor> {
    let is_mx = match x_scale.dtype() {
        DType::F8E8M0 => true,
        DType::F8E4M3 => false,
        _ => global_scale.is_none(),
    };
    let gemm = Description { scale: global_scale, ..Description::by_offsets(name, fp4(XQ), fp4(WQ), offsets) };
    run(context, gemm.with_micro_scales(x_scale, w_scale, is_mx)?, output)
}

#[operator(fbgemm)]
fn mx8mx8bf16_grouped_mm(
    context: &Context,
    name: OperatorName,
    XQ: View,
    WQ: View,
    x_scale: View,
    w_scale: View,
    offsets: View,
    #[default(None)] output: Option<TensorArgMut>,
) -> Result<TorchTensor> {
    run(context, Description::by_offsets(name, XQ, WQ, offsets).with_micro_scales(x_scale, w_scale, true)?, output)
}
