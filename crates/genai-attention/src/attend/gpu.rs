//! Launches `attend.cu`.

use super::{Job, Rows, Splits};
use crate::CacheFormat;
use crate::kernels::ATTEND;
use crate::layout::DeviceLayout;
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::hopper::MAX_SHARED;
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Operator};

// As in the kernel. Its shared memory includes what the driver adds.
const THREADS: u32 = 128;
const TILE: usize = 16;
const SHARED: u32 = 42 * 1024;
const MERGE_LEVELS: usize = 3;
const PARTIAL_FLOATS: usize = 2080;

/// The most blocks on a multiprocessor.
const MAX_BLOCKS_PER_SM: usize = 3;
/// The most partials that the levels can join.
const MAX_RANGES: usize = 4096;

#[repr(C)]
struct Params {
    checks: Checks,
    layout: DeviceLayout,
    positions: DeviceInts,
    rows: Rows,
    headers: Rows,
    head_scales: [*const f32; 2],
    queries: *const u8,
    output: *mut u8,
    splits: [*mut f32; 2],
    split_count: u32,
    heads: u32,
    partials: *mut u8,
    arrivals: *mut u8,
    scale: f32,
    heads_per_kv: u32,
    heads_per_group: u32,
    head_groups: u32,
    ranges: u32,
    tiles_per_page: u32,
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>, output: &Tensor, splits: Option<&Splits>) -> Result<()> {
    let layout = &job.layout;
    let heads = job.heads();
    // The registers hold two head_tiles of eight heads only if those are narrow.
    let head_tiles = if job.heads_per_kv > 8 && layout.head_dim <= 128 { 2 } else { 1 };
    let head_groups = layout.kv_heads * job.heads_per_kv.div_ceil(8 * head_tiles);
    // Two blocks keep memory busy, and leave fewer partials to join.
    let blocks_per_sm = if layout.format == CacheFormat::BF16 && head_tiles == 1 { 2 } else { MAX_BLOCKS_PER_SM };
    let format = layout.format.number();
    let paged = layout.block_table.is_some().into();
    let kernel = ATTEND.with(&[
        head_tiles as u32,
        format,
        layout.head_dim as u32,
        layout.groups as u32,
        layout.separate_scales.into(),
        paged,
    ]);
    Stream::run(op, |stream| {
        if layout.sequences * heads == 0 {
            return Ok(());
        }
        let num_sms = stream.info().num_sms;
        let tiles_per_page = layout.page_size.div_ceil(TILE);
        let max_tiles = layout.sequences * (layout.capacity / layout.page_size.max(1) * tiles_per_page + 1);
        let ranges = (num_sms * blocks_per_sm / head_groups).clamp(1, max_tiles.min(MAX_RANGES));
        // A single range needs no workspace, and several have no more blocks than this.
        let [partial_bytes, arrival_bytes] =
            [8 * PARTIAL_FLOATS, 4 * MERGE_LEVELS].map(|bytes| num_sms * MAX_BLOCKS_PER_SM * bytes);
        // SAFETY: the workspace has room for every block, and its counts are zero, as each launch leaves them. The kernel
        // waits before it writes. It clamps positions and pages to the cache, whose rows `Rows` describes.
        unsafe {
            let own;
            let workspace = if let Some(kept) = stream.kept("attention", partial_bytes + arrival_bytes)? {
                kept
            } else {
                own = stream.scratch(partial_bytes + arrival_bytes)?;
                stream.zero(own.data::<u8>().add(partial_bytes), arrival_bytes)?;
                own.data()
            };
            let params = Params {
                checks: checks(op, stream),
                layout: layout.device(),
                positions: job.positions.device(),
                rows: job.rows,
                headers: job.headers,
                head_scales: job.head_scales,
                queries: job.queries,
                output: output.data(),
                splits: splits.map_or([std::ptr::null_mut(); 2], |all| [all.sums.data(), all.statistics.data()]),
                split_count: splits.map_or(0, |all| all.sums.shape()[1] as u32),
                heads: heads as u32,
                partials: workspace,
                arrivals: workspace.add(partial_bytes),
                scale: job.scale * std::f32::consts::LOG2_E,
                heads_per_kv: job.heads_per_kv as u32,
                heads_per_group: 8 * head_tiles as u32,
                head_groups: head_groups as u32,
                ranges: ranges as u32,
                tiles_per_page: tiles_per_page as u32,
            };
            let grid = Grid { blocks: ranges * head_groups, threads: THREADS };
            let spare = MAX_SHARED / blocks_per_sm as u32 - SHARED;
            stream.launch_pdl_untyped(kernel, "attend", grid, spare, &params)
        }
    })
}
