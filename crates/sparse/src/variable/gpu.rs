//! Launches `variable.cu`.

use super::Job;
use crate::launch::{THREADS, launch};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::Result;
use fbgemm_segments::check::gpu::Checks;
use fbgemm_segments::{DeviceInts, Operator};

#[derive(Kernel)]
#[kernel(file = "variable.cu", constants(THREADS))]
#[entry(describe_bags(VariableParams), threads = THREADS)]
struct VariableKernel;

#[repr(C)]
#[derive(DeviceType)]
struct VariableParams {
    checks: Checks,
    first_bags: DeviceInts,
    first_samples: DeviceInts,
    first_outputs: DeviceInts,
    first_columns: DeviceInts,
    outputs: *mut u64,
    words: *mut u32,
    width: i64,
    ranks: usize,
    bags: usize,
    features: u32,
    sample_bits: u32,
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let params = |checks| VariableParams {
        checks,
        first_bags: job.first_bags.device(),
        first_samples: job.first_samples.device(),
        first_outputs: job.first_outputs.device(),
        first_columns: DeviceInts::or_none(job.first_columns.as_ref()),
        outputs: job.outputs.data(),
        words: job.words.data(),
        width: job.width,
        ranks: job.ranks,
        bags: job.bags,
        features: job.features as u32,
        sample_bits: job.sample_bits,
    };
    // SAFETY: the results have an element for each bag, and the lists are read only at features and ranks that exist.
    unsafe { launch(op, VariableKernel.describe_bags(), job.bags.div_ceil(THREADS), params) }
}
