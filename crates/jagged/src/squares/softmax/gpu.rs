//! Launches `line_softmax.cu`.

use super::{Axis, Job};
use crate::squares::layout::{DeviceSquares, THREADS};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::Stream;
use fbgemm_segments::Operator;
use fbgemm_segments::check::gpu::{Checks, checks};

#[derive(Kernel)]
#[kernel(file = "line_softmax.cu")]
#[entry(line_softmax(LineSoftmaxParams), threads = THREADS)]
struct LineSoftmaxKernel {
    #[constant(tested = [DType::BF16])]
    dtype: Option<DType>,
    #[constant(tested = [false])]
    backward: Option<bool>,
}

#[repr(C)]
#[derive(DeviceType)]
struct LineSoftmaxParams {
    squares: DeviceSquares,
    checks: Checks,
    /// In the backward pass, the forward result.
    values: *const u8,
    gradient: *const u8,
    result: *mut u8,
    dtype: DType,
    backward: u32,
    by_columns: u32,
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let kernel = LineSoftmaxKernel { dtype: Some(job.values.dtype()), backward: Some(job.gradient.is_some()) };
    Stream::run(op, |stream| {
        let params = LineSoftmaxParams {
            squares: job.squares.device(),
            checks: checks(op, stream),
            values: job.values.as_ptr(),
            gradient: job.gradient.unwrap_or(job.values).as_ptr(),
            result: job.result.data(),
            dtype: job.values.dtype(),
            backward: job.gradient.is_some().into(),
            by_columns: (job.axis == Axis::Columns).into(),
        };
        // SAFETY: all three tensors have the offsets' elements, and the kernel takes only squares that lie inside those.
        unsafe { stream.launch(kernel.line_softmax(), job.squares.blocks(), &params) }
    })
}
