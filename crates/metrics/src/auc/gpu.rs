//! Launches `auc.cu`.

use super::{Curve, Job};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Operator};
use std::ffi::c_void;

const THREADS: u32 = 256;
const PER_THREAD: usize = 8;
/// The samples that a block reduces at a time.
const CHUNK: usize = THREADS as usize * PER_THREAD;

#[derive(Kernel)]
#[kernel(file = "auc.cu", constants(THREADS, PER_THREAD, CHUNK))]
#[entry(auc_partial(AucParams), threads = THREADS)]
#[entry(auc_reduce(AucParams), threads = THREADS)]
struct AucKernel;

#[repr(C)]
#[derive(DeviceType)]
struct AucParams {
    checks: Checks,
    order: DeviceInts,
    labels: *const c_void,
    weights: *const c_void,
    /// `[task][chunk]`
    chunks: *mut Curve,
    areas: *mut c_void,
    tasks: usize,
    samples: usize,
    label_type: DType,
    weight_type: DType,
    area_type: DType,
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>, areas: &Tensor) -> Result<()> {
    let &Job { order, labels, weights, tasks, samples } = job;
    let count = tasks * samples.div_ceil(CHUNK);
    // SAFETY: the first kernel checks `order` before it follows it, and writes the `count` curves that
    // the second reads. Only they see the scratch memory.
    Stream::run(op, |stream| unsafe {
        let chunks = stream.scratch(count * size_of::<Curve>())?;
        let params = AucParams {
            checks: checks(op, stream),
            order: order.device(),
            labels: labels.as_ptr().cast(),
            weights: weights.as_ptr().cast(),
            chunks: chunks.data(),
            areas: areas.data(),
            tasks,
            samples,
            label_type: labels.dtype(),
            weight_type: weights.dtype(),
            area_type: areas.dtype(),
        };
        stream.launch(AucKernel.auc_partial(), grid_stride_blocks(count, 1), &params)?;
        stream.launch(AucKernel.auc_reduce(), grid_stride_blocks(tasks, 1), &params)
    })
}
