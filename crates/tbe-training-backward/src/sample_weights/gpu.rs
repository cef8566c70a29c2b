//! The launcher of `sample_weights.cu`.

use super::Call;
use crate::gradient::GradientParams;
use crate::kernels::SAMPLE_WEIGHTS;
use fbgemm_core::{Context, DType, Result, Tensor};
use fbgemm_gpu::Stream;
use fbgemm_tbe_common::internal::Resolver;
use fbgemm_tbe_common::internal::batch::{BatchParams, DeviceBatch};

#[repr(C)]
struct Params {
    batch: BatchParams,
    rows: Resolver,
    gradient: GradientParams,
    result: *mut f32,
    features: *const u8,
    wide_features: u32,
    table_type: u32,
    gradient_type: u32,
}

pub(super) fn run(context: &Context, call: &Call<'_>, result: &mut Tensor) -> Result<()> {
    Stream::run(context, |stream| {
        let device = DeviceBatch::new(stream, call.batch)?;
        let table_type = call.batch.plan.table_dtype() as u32;
        let gradient_type = call.gradient.dtype() as u32;
        let rows = call.rows;
        let gradient = call.gradient.params();
        let result = result.data();
        let features = call.features.map_or(std::ptr::null(), |features| features.as_ptr());
        let wide_features = call.features.is_some_and(|features| features.dtype() == DType::I64).into();
        let params =
            Params { batch: device.params, rows, gradient, result, features, wide_features, table_type, gradient_type };
        let kernel = SAMPLE_WEIGHTS.with(&[table_type, gradient_type, rows.is_addressed().into()]);
        device.inspect(stream)?;
        // SAFETY: the kernel clamps every offset and index, and the result has an element per lookup.
        unsafe { stream.launch_untyped(kernel, "tbe_sample_weights", device.lookups_grid(stream, 1), &params) }
    })
}
