//! Launches `route.cu`.

use super::{CheckedRouter, Routes};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::{DeviceInts, Operator};

const THREADS: usize = 256;
const LANES_PER_TOKEN: usize = 16;

#[derive(Kernel)]
#[kernel(file = "route.cu", constants(THREADS, LANES_PER_TOKEN))]
#[entry(select_top_k(RouteParams), threads = THREADS)]
#[entry(list_by_expert(RouteParams), threads = THREADS)]
struct RouteKernel;

#[repr(C)]
#[derive(DeviceType)]
struct RouteParams {
    valid: DeviceInts,
    scores: *const u8,
    /// The experts of each token, from the first kernel to the second.
    choices: *mut u32,
    /// These three are the results.
    counts: *mut u32,
    expert_indices: *mut u32,
    token_indices: *mut u32,
    token_stride: usize,
    expert_stride: usize,
    tokens: u32,
    experts: u32,
    top_k: u32,
    first_kept: u32,
    end_kept: u32,
    dtype: DType,
}

pub(super) fn run(op: &Operator<'_>, router: &CheckedRouter<'_>, routes: &Routes) -> Result<()> {
    let CheckedRouter { scores, tokens, experts, top_k, ref kept, ref valid } = *router;
    // SAFETY: the scratch memory has room for the choices, which the first kernel writes and the second reads.
    Stream::run(op, |stream| unsafe {
        let choices = stream.scratch(size_of::<u32>() * tokens * top_k)?;
        let params = RouteParams {
            valid: DeviceInts::or_none(valid.list.as_ref()),
            scores: scores.as_ptr(),
            choices: choices.data(),
            counts: routes.counts.data(),
            expert_indices: routes.experts.data(),
            token_indices: routes.tokens.data(),
            token_stride: scores.strides()[0],
            expert_stride: scores.strides()[1],
            tokens: tokens as u32,
            experts: experts as u32,
            top_k: top_k as u32,
            first_kept: kept.start as u32,
            end_kept: kept.end as u32,
            dtype: scores.dtype(),
        };
        stream.launch(RouteKernel.select_top_k(), grid_stride_blocks(tokens * LANES_PER_TOKEN, THREADS), &params)?;
        stream.launch(RouteKernel.list_by_expert(), grid_stride_blocks(experts + 1, 1), &params)
    })
}
