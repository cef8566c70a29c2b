//! Launches `reductions.cu`: the small steps that only some calls need.

use super::mask::{IntervalSummary, SUMMARY_TOKENS};
use super::problem::{Problem, Score};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::Operator;

const THREADS: usize = 256;
/// The lanes that share a row's delta.
const DELTA_LANES: usize = 8;

#[derive(Kernel)]
#[kernel(file = "reductions.cu", constants(THREADS, DELTA_LANES))]
#[entry(summarize_intervals(Problem), threads = THREADS)]
#[entry(find_deltas(Problem), threads = THREADS)]
#[entry(sum_heads(SumParams), threads = THREADS)]
struct ReductionKernel;

#[repr(C)]
#[derive(DeviceType)]
struct SumParams {
    terms: *const u8,
    sums: *mut u8,
    count: usize,
    per_head: usize,
    heads: u32,
    dtype: DType,
}

/// If the caller has given intervals, fills in the rule's summaries, which last as long as the result.
pub(super) fn summarize_intervals(stream: &Stream<'_>, problem: &mut Problem) -> Result<Option<Tensor>> {
    if !problem.has_intervals() {
        return Ok(None);
    }
    let rule = &mut problem.rule;
    let per_head = (problem.queries.tokens as usize).div_ceil(SUMMARY_TOKENS) * rule.intervals as usize;
    let is_shared = rule.strides[0] == 0;
    let count = per_head * if is_shared { problem.heads.min(1) } else { problem.heads } as usize;
    // SAFETY: only kernels see the memory, which has a summary for each chunk. The bounds cover every query token.
    unsafe {
        let memory = stream.scratch(count * size_of::<IntervalSummary>())?;
        rule.summaries = memory.data();
        rule.summaries_per_head = if is_shared { 0 } else { per_head };
        stream.launch(ReductionKernel.summarize_intervals(), grid_stride_blocks(count, THREADS), problem)?;
        Ok(Some(memory))
    }
}

/// In the backward pass of a softmax, fills in the deltas, which last as long as the result.
pub(super) fn find_deltas(stream: &Stream<'_>, problem: &mut Problem) -> Result<Option<Tensor>> {
    if problem.score != Score::Softmax || !problem.is_backward() {
        return Ok(None);
    }
    let count = problem.queries.tokens as usize * problem.heads as usize;
    // SAFETY: only kernels see the memory, which has a float for each row of the output and of its gradient.
    unsafe {
        let memory = stream.scratch(count * size_of::<f32>())?;
        problem.deltas = memory.data();
        stream.launch(ReductionKernel.find_deltas(), grid_stride_blocks(count, THREADS / DELTA_LANES), problem)?;
        Ok(Some(memory))
    }
}

/// Adds up `terms` over its second axis.
pub(super) fn sum_heads(op: &Operator<'_>, terms: &Tensor, sums: &Tensor) -> Result<()> {
    let shape = terms.shape();
    let params = SumParams {
        terms: terms.data(),
        sums: sums.data(),
        count: sums.view().len(),
        per_head: shape[2] * shape[3],
        heads: shape[1] as u32,
        dtype: terms.dtype(),
    };
    // SAFETY: `sums` has the shape of `terms`, with one head.
    unsafe { Stream::open(op)?.launch(ReductionKernel.sum_heads(), grid_stride_blocks(params.count, THREADS), &params) }
}
