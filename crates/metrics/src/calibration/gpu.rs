//! Launches `calibration.cu`.

use super::{Binning, Calibrated, Job};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::internal::validate::Dense;
use fbgemm_core::{DType, Result};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::{DeviceInts, Operator};
use std::ffi::c_void;

const THREADS: u32 = 256;

#[derive(Kernel)]
#[kernel(file = "calibration.cu", constants(THREADS))]
#[entry(calibrate(CalibrationParams), threads = THREADS)]
struct CalibrationKernel;

#[repr(C)]
#[derive(DeviceType)]
struct CalibrationParams {
    binning: Binning,
    /// The feature, if there is one.
    values: DeviceInts,
    offsets: DeviceInts,
    logits: *const c_void,
    examples: *const c_void,
    positives: *const c_void,
    /// Null for even bins.
    borders: *const c_void,
    predictions: *mut c_void,
    bins: *mut i64,
    count: usize,
    logit_type: DType,
    example_type: DType,
    positive_type: DType,
    border_type: DType,
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>, result: &Calibrated) -> Result<()> {
    let feature = job.feature.as_ref();
    let borders = job.borders.as_ref().map(Dense::view);
    let params = CalibrationParams {
        binning: job.binning,
        values: DeviceInts::or_none(feature.map(|feature| &feature.values)),
        offsets: DeviceInts::or_none(feature.map(|feature| &feature.offsets)),
        logits: job.logits.view().as_ptr().cast(),
        examples: job.examples.view().as_ptr().cast(),
        positives: job.positives.view().as_ptr().cast(),
        borders: borders.map_or(std::ptr::null(), |borders| borders.as_ptr().cast()),
        predictions: result.predictions.data(),
        bins: result.bins.data(),
        count: job.logits.view().len(),
        logit_type: job.logits.view().dtype(),
        example_type: job.examples.view().dtype(),
        positive_type: job.positives.view().dtype(),
        border_type: borders.map_or(DType::F32, |borders| borders.dtype()),
    };
    let blocks = grid_stride_blocks(params.count, THREADS as usize);
    // SAFETY: the kernel keeps bins inside the counts and offsets inside the values, and both results are new.
    Stream::run(op, |stream| unsafe { stream.launch(CalibrationKernel.calibrate(), blocks, &params) })
}
