//! Launches `softmax.cu`.

use super::Job;
use crate::kernels::SOFTMAX;
use crate::offsets::DeviceOffsets;
use fbgemm_core::Result;
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{Operator, vector_bytes};

const THREADS: u32 = 128;

#[repr(C)]
struct Params {
    values: *const u8,
    gradient: *const u8,
    result: *mut u8,
    offsets: DeviceOffsets,
    checks: Checks,
    width: usize,
    max_length: usize,
    across: u32,
    team: u32,
    dtype: u32,
    backward: u32,
}

/// The threads side by side and in all that take a strip of a segment, for rows of `runs` threads' columns.
fn team(runs: usize, wide: bool, job: &Job<'_>, processors: usize) -> (usize, usize) {
    let segments = job.offsets.segments().max(1);
    let length = job.offsets.rows.div_ceil(segments).min(job.max_length);
    let mut across = runs.next_power_of_two().min(if wide { 16 } else { 32 });
    // Few long segments are cut into narrow strips, down to the 32 bytes that memory moves at once.
    while across > if wide { 2 } else { 8 } && segments * runs.div_ceil(across) < 4 * processors && length > 256 {
        across /= 2;
    }
    // With fewer than about eight rows for each thread, combining their sums would be most of the work.
    let team = across * length.div_ceil(8).next_power_of_two();
    (across, if team < THREADS as usize { team.min(32) } else { THREADS as usize })
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let values = job.values.as_ptr();
    let gradient = job.gradient.unwrap_or(job.values).as_ptr();
    let dtype = job.values.dtype();
    let wide = vector_bytes(&[job.width * dtype.size(), values.addr(), gradient.addr()]) == 16;
    let runs = if wide { job.width * dtype.size() / 16 } else { job.width };
    let backward = job.gradient.is_some().into();
    Stream::run(op, |stream| {
        let (across, team) = team(runs, wide, job, stream.info().num_sms);
        let params = Params {
            values,
            gradient,
            result: job.result.data(),
            offsets: job.offsets.device(),
            checks: checks(op, stream),
            width: job.width,
            max_length: job.max_length,
            across: across as u32,
            team: team as u32,
            dtype: dtype as u32,
            backward,
        };
        let threads = (job.offsets.segments() * runs.div_ceil(across) * team).max(job.values.len() / 1024);
        let kernel = SOFTMAX.with(&[dtype as u32, backward, wide.into()]);
        // SAFETY: all three tensors have the offsets' rows, and the kernel stays inside clamped segments. Only the
        // wide variant needs alignment.
        unsafe {
            stream.launch_untyped(kernel, "jagged_softmax", Grid::covering(threads, THREADS as usize, THREADS), &params)
        }
    })
}
