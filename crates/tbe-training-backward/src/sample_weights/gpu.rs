//! The launcher of `sample_weights.cu`.

use super::Call;
use crate::gradient::GradientParams;
use fbgemm_codegen::{DeviceType, FLOATS, Kernel};
use fbgemm_core::{Context, DType, Result, Tensor};
use fbgemm_gpu::Stream;
use fbgemm_tbe_common::internal::Resolver;
use fbgemm_tbe_common::internal::batch::{BatchParams, DeviceBatch};
use std::ffi::c_void;

#[derive(Kernel)]
#[kernel(file = "sample_weights.cu", constants(THREADS = DeviceBatch::THREADS), common = common)]
#[entry(tbe_sample_weights(SampleWeightsParams), threads = DeviceBatch::THREADS)]
struct SampleWeightsKernel {
    #[constant(tested = FLOATS)]
    table_type: Option<DType>,
    #[constant(tested = FLOATS)]
    gradient_type: Option<DType>,
    /// Whether rows are reached by a list of addresses.
    addressed: Option<bool>,
}

fn common() -> Vec<SampleWeightsKernel> {
    let kernel = |table_type| SampleWeightsKernel {
        table_type: Some(table_type),
        gradient_type: Some(DType::F32),
        addressed: Some(false),
    };
    FLOATS.map(kernel).into()
}

#[repr(C)]
#[derive(DeviceType)]
struct SampleWeightsParams {
    batch: BatchParams,
    rows: Resolver,
    gradient: GradientParams,
    /// Starts as zeros.
    result: *mut f32,
    /// An integer for each feature, or null for all of them.
    requires_grad: *const c_void,
    wide_requires_grad: u32,
    table_dtype: DType,
    gradient_dtype: DType,
}

pub(super) fn run(context: &Context, call: &Call<'_>, result: &mut Tensor) -> Result<()> {
    Stream::run(context, |stream| {
        let device = DeviceBatch::new(stream, call.batch)?;
        let params = SampleWeightsParams {
            batch: device.params,
            rows: call.rows,
            gradient: call.gradient.params(),
            result: result.data(),
            requires_grad: call.features.map_or(std::ptr::null(), |features| features.as_ptr().cast()),
            wide_requires_grad: call.features.is_some_and(|features| features.dtype() == DType::I64).into(),
            table_dtype: call.batch.plan.table_dtype(),
            gradient_dtype: call.gradient.dtype(),
        };
        let kernel = SampleWeightsKernel {
            table_type: Some(params.table_dtype),
            gradient_type: Some(params.gradient_dtype),
            addressed: Some(call.rows.is_addressed()),
        };
        device.inspect(stream)?;
        // SAFETY: the kernel clamps every offset and index, and the result has an element per lookup.
        unsafe { stream.launch(kernel.tbe_sample_weights(), device.lookup_blocks(stream, 1), &params) }
    })
}
