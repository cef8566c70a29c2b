//! Launches `gated_norm.cu`.

use super::{DRAW_BITS, MAX_GROUP_WIDTH, NormJob};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::internal::Operator;
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::vector_bytes;

/// The columns of a thread.
const VECTOR: usize = 8;
/// A barrier holds up the whole block, so blocks are small unless a team needs more.
const THREADS: usize = 128;
const WIDE_THREADS: usize = MAX_GROUP_WIDTH / VECTOR;
/// Eight waves of blocks, so that the last one matters little.
const FORWARD_THREADS_PER_SM: usize = 8192;
/// The blocks that an SM has registers for in the backward pass. With a gate, a thread holds two rows of five inputs.
const GATED_BACKWARD_BLOCKS: usize = 4;
const PLAIN_BACKWARD_BLOCKS: usize = 8;
/// A block that adds up partial sums takes this many columns, with 32 threads for each.
const SUMMED_COLUMNS: usize = 8;

#[derive(Kernel)]
#[kernel(file = "gated_norm.cu", constants(VECTOR, THREADS, WIDE_THREADS, DRAW_BITS, SUMMED_COLUMNS))]
#[kernel(constants(GATED_BACKWARD_BLOCKS, PLAIN_BACKWARD_BLOCKS))]
#[entry(gated_norm(NormParams), threads = THREADS)]
#[entry(gated_norm_wide(NormParams), threads = WIDE_THREADS)]
#[entry(gated_norm_backward(NormParams), threads = THREADS)]
#[entry(gated_norm_backward_wide(NormParams), threads = WIDE_THREADS)]
#[entry(add_partial_sums(SumParams), threads = 32 * SUMMED_COLUMNS)]
struct GatedNormKernel {
    #[constant(tested = [DType::BF16])]
    dtype: Option<DType>,
    #[constant(tested = [true])]
    gated: Option<bool>,
    #[constant(tested = [true])]
    concat: Option<bool>,
    #[constant(tested = [true])]
    dropout: Option<bool>,
    /// Every group of every row starts on a multiple of 16 bytes, and is whole vectors.
    #[constant(tested = [true], general = false)]
    aligned: bool,
    #[constant(tested = [64])]
    team: Option<u32>,
}

#[repr(C)]
#[derive(DeviceType)]
struct NormParams {
    job: NormJob,
    /// `[slots, 2, width]`: each slot's sums for the weight and the bias.
    partial_sums: *mut f32,
    /// Slot `s` has the rows `s`, `s + slots` and so on, and a team for each group.
    slots: usize,
    /// The threads of a team: a power of two.
    team: u32,
    /// One over the columns of a group.
    column_share: f32,
}

#[repr(C)]
#[derive(DeviceType)]
struct SumParams {
    partial_sums: *const f32,
    weight: *mut f32,
    bias: *mut f32,
    slots: usize,
    width: usize,
}

struct Config {
    kernel: GatedNormKernel,
    team: usize,
    slots: usize,
    blocks: usize,
}

/// The grid has at most about `most_threads`.
fn config(job: &NormJob, most_threads: usize) -> Config {
    let group_width = job.group_width as usize;
    let groups = job.width as usize / group_width;
    let team = group_width.div_ceil(VECTOR).next_power_of_two();
    let matrices = [job.values, job.gate, job.output, job.values_gradient, job.gate_gradient];
    let is_aligned = matrices.iter().all(|matrix| vector_bytes(&[matrix.data.addr(), matrix.pitch]) == 16);
    let kernel = GatedNormKernel {
        dtype: Some(job.dtype),
        gated: Some(!job.gate.data.is_null()),
        concat: Some(job.concat != 0),
        dropout: Some(!job.seed.is_null()),
        aligned: is_aligned && group_width.is_multiple_of(VECTOR),
        team: Some(team as u32),
    };
    let slots = (most_threads / (team * groups)).min(job.rows.div_ceil(2)).max(1);
    let blocks = grid_stride_blocks(slots * groups * team, if team > THREADS { WIDE_THREADS } else { THREADS });
    Config { kernel, team, slots, blocks }
}

pub(super) fn forward(op: &Operator<'_>, job: &NormJob) -> Result<()> {
    Stream::run(op, |stream| {
        let Config { kernel, team, slots, blocks } = config(job, FORWARD_THREADS_PER_SM * stream.info().num_sms);
        let params = NormParams {
            job: *job,
            partial_sums: std::ptr::null_mut(),
            slots,
            team: team as u32,
            column_share: (job.group_width as f32).recip(),
        };
        let entry = if team > THREADS { kernel.gated_norm_wide() } else { kernel.gated_norm() };
        // SAFETY: the kernel stays inside the job's rows and columns, and only its aligned variant needs alignment.
        unsafe { stream.launch(entry, blocks, &params) }
    })
}

pub(super) fn backward(op: &Operator<'_>, job: &NormJob, weight: &Tensor, bias: &Tensor) -> Result<()> {
    Stream::run(op, |stream| {
        // One wave of blocks, since each slot adds to the second kernel's work.
        let blocks_per_sm = if job.gate.data.is_null() { PLAIN_BACKWARD_BLOCKS } else { GATED_BACKWARD_BLOCKS };
        let Config { kernel, team, slots, blocks } = config(job, blocks_per_sm * THREADS * stream.info().num_sms);
        let width = job.width as usize;
        // SAFETY: the first kernel writes the sums of every slot, even one without rows.
        let sums = unsafe { op.uninit(DType::F32, &[slots, 2, width])? };
        let params = NormParams {
            job: *job,
            partial_sums: sums.data(),
            slots,
            team: team as u32,
            column_share: (job.group_width as f32).recip(),
        };
        let totals = SumParams { partial_sums: sums.data(), weight: weight.data(), bias: bias.data(), slots, width };
        let entry = if team > THREADS { kernel.gated_norm_backward_wide() } else { kernel.gated_norm_backward() };
        // SAFETY: as in the forward pass. The second kernel reads those sums, and writes `width` elements of each gradient.
        unsafe {
            stream.launch(entry, blocks, &params)?;
            stream.launch(kernel.add_partial_sums(), grid_stride_blocks(2 * width, SUMMED_COLUMNS), &totals)
        }
    })
}
