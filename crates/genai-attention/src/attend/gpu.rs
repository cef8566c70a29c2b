//! Launches `attend.cu` and `combine.cu`.

use super::{Rows, Splits, Work};
use crate::kernels::{ATTEND, COMBINE};
use crate::layout::DeviceLayout;
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::hopper::Clusters;
use fbgemm_gpu::{FaultSink, Grid, Queue};
use fbgemm_segments::check::gpu::checks;
use fbgemm_segments::{DeviceInts, Operator};

// As in the kernels.
const THREADS: u32 = 128;
const COMBINE_THREADS: u32 = 256;
const TILE: usize = 16;

#[repr(C)]
#[derive(Clone, Copy)]
struct Partials {
    of_sequence: *mut u8,
    tallies: *mut u8,
    sums: *mut u8,
}

#[repr(C)]
struct Attend {
    checks: FaultSink,
    layout: DeviceLayout,
    positions: DeviceInts,
    rows: [Rows; 2],
    headers: [Rows; 2],
    head_scales: [*const f32; 2],
    queries: *const u8,
    partials: Partials,
    scale: f32,
    sharing: u32,
    stream_heads: u32,
    streams: u32,
    ranges: u32,
    least: u32,
}

#[repr(C)]
struct Combine {
    partials: Partials,
    output: *mut u8,
    splits: [*mut f32; 2],
    sequences: u32,
    heads: u32,
    width: u32,
    split_count: u32,
    lanes: u32,
}

pub(super) fn run(op: &Operator<'_>, work: &Work<'_>, output: &Tensor, splits: Option<&Splits>) -> Result<()> {
    let (layout, heads) = (&work.layout, work.heads());
    let (sequences, width) = (layout.sequences, layout.width);
    // The registers hold two bands of eight heads only if those are narrow.
    let bands = if work.sharing > 8 && width <= 128 { 2 } else { 1 };
    let resident = if width.div_ceil(64) * bands <= 2 { 4 } else { 3 };
    let streams = layout.heads * work.sharing.div_ceil(8 * bands);
    let values = [bands as u32, layout.format.number(), width as u32, layout.groups as u32, layout.apart.into()];
    Queue::run(op, |queue| {
        if sequences * heads == 0 {
            return Ok(());
        }
        let least = 8;
        let useful = (sequences * (layout.capacity.div_ceil(TILE.min(layout.page_size.max(1))) + 4)).div_ceil(least);
        let ranges = (queue.info().processors * resident / streams).clamp(1, useful);
        let (rows, columns) = ((sequences + ranges) * heads, sequences * heads * width / 4);
        let lanes = ((1 << 17) / columns).min(ranges).clamp(1, 16).next_power_of_two();
        // SAFETY: the scratch memory has room for a part for each sequence and range, which the first kernel writes
        // before the second reads it. Positions and pages are clamped to the cache, whose rows `Rows` describes.
        unsafe {
            let scratch = queue.scratch(rows * (4 * width + 8) + 8 * sequences)?;
            let at = |offset| scratch.data::<u8>().add(offset);
            let partials =
                Partials { sums: at(0), tallies: at(rows * 4 * width), of_sequence: at(rows * (4 * width + 8)) };
            let attend = Attend {
                checks: checks(op, queue),
                layout: layout.device(),
                positions: work.positions.device(),
                rows: work.rows,
                headers: work.headers,
                head_scales: work.head_scales,
                queries: work.queries,
                partials,
                scale: work.scale * std::f32::consts::LOG2_E,
                sharing: work.sharing as u32,
                stream_heads: 8 * bands as u32,
                streams: streams as u32,
                ranges: ranges as u32,
                least: least as u32,
            };
            queue.launch(
                ATTEND.with(&values),
                "attend",
                Grid { blocks: ranges * streams, threads: THREADS },
                &attend,
            )?;
            let combine = Combine {
                partials,
                output: output.data(),
                splits: splits.map_or([std::ptr::null_mut(); 2], |all| [all.sums.data(), all.statistics.data()]),
                sequences: sequences as u32,
                heads: heads as u32,
                width: width as u32,
                split_count: splits.map_or(0, |all| all.sums.shape()[1] as u32),
                lanes: lanes as u32,
            };
            let (blocks, threads) = ((columns * lanes).div_ceil(COMBINE_THREADS as usize), COMBINE_THREADS);
            if queue.info().target.is_hopper() {
                let grid = Clusters { count: blocks as u32, blocks: 1, threads, shared: 0, early: true };
                return queue.launch_clusters(COMBINE.general(), "combine", grid, &combine);
            }
            queue.launch(COMBINE.general(), "combine", Grid { blocks, threads }, &combine)
        }
    })
}
