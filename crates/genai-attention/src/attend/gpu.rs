//! Launches `attend.cu`.

use super::{Rows, Splits, Work};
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
const LEVELS: usize = 3;
const PART_FLOATS: usize = 2080;

/// The most blocks on a multiprocessor.
const BLOCKS_PER_SM: usize = 3;
/// The most parts that the levels can join.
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
    parts: *mut u8,
    arrivals: *mut u8,
    scale: f32,
    sharing: u32,
    stream_heads: u32,
    streams: u32,
    ranges: u32,
    page_tiles: u32,
}

pub(super) fn run(op: &Operator<'_>, work: &Work<'_>, output: &Tensor, splits: Option<&Splits>) -> Result<()> {
    let layout = &work.layout;
    let heads = work.heads();
    // The registers hold two bands of eight heads only if those are narrow.
    let bands = if work.sharing > 8 && layout.width <= 128 { 2 } else { 1 };
    let streams = layout.heads * work.sharing.div_ceil(8 * bands);
    // Two blocks keep memory busy, and leave fewer parts to join.
    let resident = if layout.format == CacheFormat::BF16 && bands == 1 { 2 } else { BLOCKS_PER_SM };
    let format = layout.format.number();
    let paged = layout.table.is_some().into();
    let kernel =
        ATTEND.with(&[bands as u32, format, layout.width as u32, layout.groups as u32, layout.apart.into(), paged]);
    Stream::run(op, |stream| {
        if layout.sequences * heads == 0 {
            return Ok(());
        }
        let processors = stream.info().num_sms;
        let page_tiles = layout.page_size.div_ceil(TILE);
        let most_tiles = layout.sequences * (layout.capacity / layout.page_size.max(1) * page_tiles + 1);
        let ranges = (processors * resident / streams).clamp(1, most_tiles.min(MAX_RANGES));
        // A single range needs no board, and several have no more blocks than this.
        let [part_bytes, arrival_bytes] = [8 * PART_FLOATS, 4 * LEVELS].map(|bytes| processors * BLOCKS_PER_SM * bytes);
        // SAFETY: the board has room for every block, and its counts are zero, as each launch leaves them. The kernel
        // waits before it writes. It clamps positions and pages to the cache, whose rows `Rows` describes.
        unsafe {
            let own;
            let board = if let Some(kept) = stream.kept("attention", part_bytes + arrival_bytes)? {
                kept
            } else {
                own = stream.scratch(part_bytes + arrival_bytes)?;
                stream.zero(own.data::<u8>().add(part_bytes), arrival_bytes)?;
                own.data()
            };
            let params = Params {
                checks: checks(op, stream),
                layout: layout.device(),
                positions: work.positions.device(),
                rows: work.rows,
                headers: work.headers,
                head_scales: work.head_scales,
                queries: work.queries,
                output: output.data(),
                splits: splits.map_or([std::ptr::null_mut(); 2], |all| [all.sums.data(), all.statistics.data()]),
                split_count: splits.map_or(0, |all| all.sums.shape()[1] as u32),
                heads: heads as u32,
                parts: board,
                arrivals: board.add(part_bytes),
                scale: work.scale * std::f32::consts::LOG2_E,
                sharing: work.sharing as u32,
                stream_heads: 8 * bands as u32,
                streams: streams as u32,
                ranges: ranges as u32,
                page_tiles: page_tiles as u32,
            };
            let grid = Grid { blocks: ranges * streams, threads: THREADS };
            let spare = MAX_SHARED / resident as u32 - SHARED;
            stream.launch_pdl_untyped(kernel, "attend", grid, spare, &params)
        }
    })
}
