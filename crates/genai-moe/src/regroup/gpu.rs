//! Launches `regroup.cu`.

use super::Work;
use crate::kernels::REGROUP;
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Operator, vector_bytes};

// As in `regroup.cu`.
const THREADS: u32 = 256;
const TILE: usize = 128;

#[repr(C)]
struct Params {
    checks: Checks,
    counts: DeviceInts,
    from: *const u8,
    to: *mut u8,
    totals: *mut u8,
    starts: *mut u64,
    pitch: usize,
    rows: u32,
    ranks: u32,
    experts: u32,
    first: u32,
    kept: u32,
    padded: u32,
    by_expert: u32,
    unit: u32,
}

pub(super) fn run(op: &Operator<'_>, work: &Work<'_>, result: &Tensor, totals: &Tensor) -> Result<()> {
    let from = work.tokens.as_ptr();
    let to = result.data::<u8>();
    let pitch = work.pitch;
    let unit = vector_bytes(&[pitch, from.addr(), to.addr()]);
    // SAFETY: the scratch memory holds both lists of starts, and the second kernel checks each source against the rows.
    Stream::run(op, |stream| unsafe {
        let starts = stream.scratch(16 * (work.counts.len() + 1))?;
        let params = Params {
            checks: checks(op, stream),
            counts: work.counts.device(),
            from,
            to,
            totals: totals.data(),
            starts: starts.data(),
            pitch,
            rows: work.rows as u32,
            ranks: work.ranks as u32,
            experts: work.experts as u32,
            first: work.kept.start as u32,
            kept: work.kept.len() as u32,
            padded: work.share.is_some().into(),
            by_expert: work.by_expert.into(),
            unit: unit as u32,
        };
        stream.launch_untyped(REGROUP.general(), "find_starts", Grid { blocks: 1, threads: THREADS }, &params)?;
        let tiles = work.rows * (pitch / unit).div_ceil(TILE);
        stream.launch_untyped(
            REGROUP.general(),
            "regroup_rows",
            Grid::covering(tiles, THREADS as usize / 32, THREADS),
            &params,
        )
    })
}
