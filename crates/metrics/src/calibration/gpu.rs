//! Launches `calibration.cu`.

use super::{Binning, Calibrated, Job};
use crate::kernels::CALIBRATION;
use fbgemm_core::Result;
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::{DeviceInts, Operator};

const THREADS: u32 = 256;

#[repr(C)]
struct Params {
    binning: Binning,
    feature: [DeviceInts; 2],
    /// The logits, examples, positives and borders.
    inputs: [*const u8; 4],
    results: [*mut u8; 2],
    count: usize,
    types: [u32; 4],
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>, result: &Calibrated) -> Result<()> {
    let inputs = [Some(&job.logits), Some(&job.examples), Some(&job.positives), job.borders.as_ref()];
    let params = Params {
        binning: job.binning,
        feature: job
            .feature
            .as_ref()
            .map_or([DeviceInts::NONE; 2], |feature| [feature.values.device(), feature.offsets.device()]),
        inputs: inputs.map(|input| input.map_or(std::ptr::null(), |input| input.view().as_ptr())),
        results: [result.predictions.data(), result.bins.data()],
        count: job.logits.view().len(),
        types: inputs.map(|input| input.map_or(0, |input| input.view().dtype() as u32)),
    };
    let grid = Grid::covering(params.count, THREADS as usize, THREADS);
    // SAFETY: the kernel keeps bins inside the counts and offsets inside the values, and both results are new.
    Stream::run(op, |stream| unsafe { stream.launch_untyped(CALIBRATION.general(), "calibrate", grid, &params) })
}
