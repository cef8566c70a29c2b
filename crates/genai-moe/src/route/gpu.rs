//! Launches `route.cu`.

use super::{Routes, Work};
use crate::kernels::ROUTE;
use fbgemm_core::Result;
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::{DeviceInts, Operator};

// As in `route.cu`.
const THREADS: u32 = 256;
const LANES: usize = 16;

#[repr(C)]
struct Params {
    valid: DeviceInts,
    scores: *const u8,
    picks: *mut u32,
    results: [*mut i32; 3],
    strides: [usize; 2],
    tokens: u32,
    experts: u32,
    top: u32,
    first: u32,
    end: u32,
    dtype: u32,
}

pub(super) fn run(op: &Operator<'_>, work: &Work<'_>, routes: &Routes) -> Result<()> {
    let Work { scores, top, ref kept, ref valid } = *work;
    let tokens = scores.shape()[0];
    let experts = scores.shape()[1];
    // SAFETY: the scratch memory has room for the picks, which the first kernel writes and the second reads.
    Stream::run(op, |stream| unsafe {
        let picks = stream.scratch(4 * tokens * top)?;
        let params = Params {
            valid: DeviceInts::or_none(valid.0.as_ref()),
            scores: scores.as_ptr(),
            picks: picks.data(),
            results: [&routes.counts, &routes.experts, &routes.tokens].map(|result| result.data()),
            strides: [scores.strides()[0], scores.strides()[1]],
            tokens: tokens as u32,
            experts: experts as u32,
            top: top as u32,
            first: kept.start as u32,
            end: kept.end as u32,
            dtype: scores.dtype() as u32,
        };
        stream.launch_untyped(
            ROUTE.general(),
            "pick_experts",
            Grid::covering(tokens * LANES, THREADS as usize, THREADS),
            &params,
        )?;
        stream.launch_untyped(ROUTE.general(), "list_picks", Grid::covering(experts + 1, 1, THREADS), &params)
    })
}
