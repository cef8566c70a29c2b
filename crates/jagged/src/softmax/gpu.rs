//! Launches `softmax.cu`.

use super::Job;
use crate::offsets::DeviceOffsets;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{Operator, vector_bytes};

const THREADS: u32 = 128;

#[derive(Kernel)]
#[kernel(file = "softmax.cu", constants(THREADS))]
#[entry(jagged_softmax(SoftmaxParams), threads = THREADS)]
struct SoftmaxKernel {
    #[constant(tested = [DType::F32, DType::BF16])]
    dtype: Option<DType>,
    backward: Option<bool>,
    /// Rows start on multiples of 16 bytes, and a thread takes 16 bytes of each.
    #[constant(tested = [true], general = false)]
    vectorized: bool,
}

#[repr(C)]
#[derive(DeviceType)]
struct SoftmaxParams {
    /// In the backward pass, the forward result.
    values: *const u8,
    gradient: *const u8,
    result: *mut u8,
    offsets: DeviceOffsets,
    checks: Checks,
    width: usize,
    max_length: usize,
    team_width: u32,
    team: u32,
    dtype: DType,
    backward: u32,
}

/// The threads that take a strip of a segment. Both numbers are powers of two.
struct Team {
    /// Those that share a row.
    width: usize,
    /// All of them: the block or at most 32 lanes, and at least `width`.
    threads: usize,
}

impl Team {
    fn choose(job: &Job<'_>, row_vectors: usize, vectorized: bool, num_sms: usize) -> Self {
        let segments = job.offsets.segments().max(1);
        let mean_length = job.offsets.rows.div_ceil(segments).min(job.max_length);
        let mut width = row_vectors.next_power_of_two().min(if vectorized { 16 } else { 32 });
        // Few long segments are cut into narrow strips, down to one 32-byte sector.
        let min_width = if vectorized { 2 } else { 8 };
        while width > min_width && segments * row_vectors.div_ceil(width) < 4 * num_sms && mean_length > 256 {
            width /= 2;
        }
        // With fewer than about eight rows for each thread, the reduction would be most of the work.
        let threads = width * mean_length.div_ceil(8).next_power_of_two();
        Self { width, threads: if threads < THREADS as usize { threads.min(32) } else { THREADS as usize } }
    }
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let values = job.values.as_ptr();
    let gradient = job.gradient.unwrap_or(job.values).as_ptr();
    let dtype = job.values.dtype();
    let vectorized = vector_bytes(&[job.width * dtype.size(), values.addr(), gradient.addr()]) == 16;
    let row_vectors = if vectorized { job.width * dtype.size() / 16 } else { job.width };
    let backward = job.gradient.is_some();
    Stream::run(op, |stream| {
        let team = Team::choose(job, row_vectors, vectorized, stream.info().num_sms);
        let params = SoftmaxParams {
            values,
            gradient,
            result: job.result.data(),
            offsets: job.offsets.device(),
            checks: checks(op, stream),
            width: job.width,
            max_length: job.max_length,
            team_width: team.width as u32,
            team: team.threads as u32,
            dtype,
            backward: backward.into(),
        };
        let threads =
            (job.offsets.segments() * row_vectors.div_ceil(team.width) * team.threads).max(job.values.len() / 1024);
        let kernel = SoftmaxKernel { dtype: Some(dtype), backward: Some(backward), vectorized };
        let blocks = grid_stride_blocks(threads, THREADS as usize);
        // SAFETY: all three tensors have the offsets' rows, and the kernel stays inside clamped segments. Only the
        // vectorized variant needs alignment.
        unsafe { stream.launch(kernel.jagged_softmax(), blocks, &params) }
    })
}
