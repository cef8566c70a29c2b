//! Launches `attend.cu`.

use super::{Job, Rows, Splits};
use crate::cache::{KEYS, VALUES};
use crate::device::{DeviceLayout, FormatKind};
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::Stream;
use fbgemm_gpu::hopper::MAX_SHARED;
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Operator};
use std::ptr::null_mut;

const THREADS: u32 = 128;
/// The positions of a tile: the K of the second MMA.
const TILE: usize = 16;
/// The shared memory that a block's warps divide into their rings of tiles.
const RING_BYTES: u32 = 40 * 1024;
/// With the kernel's small variables, and what the driver adds.
const SHARED_BYTES: u32 = RING_BYTES + 2 * 1024;
const MAX_BLOCKS_PER_SM: usize = 3;
/// The tiles that each block must have room for, if that many are to pay.
const LONG_RANGE: usize = 32;

/// The tree that merges the splits of a sequence, of which each range may have one.
const FAN_IN: usize = 16;
const MERGE_LEVELS: usize = 3;
const MAX_RANGES: usize = FAN_IN.pow(MERGE_LEVELS as u32);
/// The largest partial result: 16 heads of 128 elements, each with a maximum and a sum. 8 heads of 256 are less.
const PARTIAL_FLOATS: usize = 16 * (128 + 2);

header!("half2.cuh");
header!("tiles.cuh", types(Rows), constants(THREADS, TILE, RING_BYTES));
header!("merge.cuh", types(Results, Workspace), constants(FAN_IN, MERGE_LEVELS, PARTIAL_FLOATS));
header!("softmax.cuh");

#[derive(Kernel)]
#[kernel(file = "attend.cu", constants(KEYS, VALUES, MAX_BLOCKS_PER_SM), common = common)]
#[entry(attend(AttendParams), threads = THREADS)]
struct AttendKernel {
    /// A block has room for this many times 8 query heads.
    #[constant(tested = [1], general = 2)]
    head_tiles: u32,
    #[constant(tested = [FormatKind::BF16, FormatKind::Fp8, FormatKind::Int4])]
    format: Option<FormatKind>,
    #[constant(tested = [128])]
    head_dim: Option<u32>,
    #[constant(tested = [1])]
    groups: Option<u32>,
    separate_scales: Option<bool>,
    paged: Option<bool>,
    /// Whether rows that are no multiple of 16 bytes follow each other without gaps, as those of a single KV head do.
    flat: Option<bool>,
}

fn common() -> Vec<AttendKernel> {
    let kernel = |(format, flat)| AttendKernel {
        head_tiles: 1,
        format: Some(format),
        head_dim: Some(128),
        groups: Some(if format == FormatKind::BF16 { 0 } else { 1 }),
        separate_scales: Some(false),
        paged: Some(false),
        flat: Some(flat),
    };
    let quantized =
        [FormatKind::Fp8, FormatKind::Int4].into_iter().flat_map(|format| [(format, false), (format, true)]);
    quantized.chain([(FormatKind::BF16, false)]).map(kernel).collect()
}

#[repr(C)]
#[derive(DeviceType)]
struct Results {
    output: *mut u16,
    /// Those of [`Splits`], unless `splits` is zero.
    sums: *mut f32,
    statistics: *mut f32,
    splits: u32,
    heads: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct Workspace {
    /// Two for each block: that of a sequence which began before its range, and that of one which goes on after it.
    /// A partial is its heads' outputs and then their statistics.
    partials: *mut f32,
    /// A counter for each block and level of the tree, which is zero between launches.
    arrivals: *mut u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct AttendParams {
    checks: Checks,
    layout: DeviceLayout,
    positions: DeviceInts,
    rows: Rows,
    headers: Rows,
    head_scales: [*const f32; 2],
    queries: *const u16,
    results: Results,
    workspace: Workspace,
    /// Of the scores, to log2 units.
    scale: f32,
    heads_per_kv: u32,
    heads_per_group: u32,
    /// Over all KV heads. The grid has a block for each head group and range.
    head_groups: u32,
    ranges: u32,
    tiles_per_page: u32,
    is_flat: u32,
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>, output: &Tensor, splits: Option<&Splits>) -> Result<()> {
    let layout = &job.layout;
    let heads = job.heads();
    // The registers hold two tiles of eight heads only if the head dim is small.
    let head_tiles = if job.heads_per_kv > 8 && layout.head_dim <= 128 { 2 } else { 1 };
    let heads_per_group = 8 * head_tiles;
    let head_groups = layout.kv_heads * job.heads_per_kv.div_ceil(heads_per_group);
    let is_flat = !layout.row_bytes.is_multiple_of(16) && job.rows.stride == layout.row_bytes;
    let kernel = AttendKernel {
        head_tiles: head_tiles as u32,
        format: Some(layout.format.kind()),
        head_dim: Some(layout.head_dim as u32),
        groups: Some(layout.groups as u32),
        separate_scales: Some(layout.separate_scales),
        paged: Some(layout.block_table.is_some()),
        flat: Some(is_flat),
    };
    Stream::run(op, |stream| {
        if layout.sequences * heads == 0 {
            return Ok(());
        }
        let num_sms = stream.info().num_sms;
        let tiles_per_page = layout.page_size.div_ceil(TILE);
        let max_tiles = layout.sequences * (layout.capacity / layout.page_size.max(1) * tiles_per_page + 1);
        // Two blocks saturate memory, and leave fewer splits to merge. Only flat rows come faster than they decode them.
        let is_long = max_tiles * head_groups >= LONG_RANGE * num_sms * MAX_BLOCKS_PER_SM;
        let blocks_per_sm = if is_flat && head_tiles == 1 && is_long { MAX_BLOCKS_PER_SM } else { 2 };
        let ranges = (num_sms * blocks_per_sm / head_groups).clamp(1, max_tiles.min(MAX_RANGES));
        // A single range needs no workspace, and several have no more blocks than this.
        let max_blocks = num_sms * MAX_BLOCKS_PER_SM;
        let partial_bytes = max_blocks * 2 * PARTIAL_FLOATS * size_of::<f32>();
        let arrival_bytes = max_blocks * MERGE_LEVELS * size_of::<u32>();
        // SAFETY: the workspace has room for every block, and its counters are zero, as each launch leaves them. The
        // kernel waits before it writes. It clamps positions and pages to the cache, whose rows `Rows` describes.
        unsafe {
            let scratch;
            let workspace =
                if let Some(persistent) = stream.persistent_workspace("attention", partial_bytes + arrival_bytes)? {
                    persistent
                } else {
                    scratch = stream.scratch(partial_bytes + arrival_bytes)?;
                    stream.zero(scratch.data::<u8>().add(partial_bytes), arrival_bytes)?;
                    scratch.data()
                };
            let params = AttendParams {
                checks: checks(op, stream),
                layout: layout.device(),
                positions: job.positions.device(),
                rows: job.rows,
                headers: job.headers,
                head_scales: job.head_scales,
                queries: job.queries.cast(),
                results: Results {
                    output: output.data(),
                    sums: splits.map_or(null_mut(), |splits| splits.sums.data()),
                    statistics: splits.map_or(null_mut(), |splits| splits.statistics.data()),
                    splits: splits.map_or(0, |splits| splits.sums.shape()[1] as u32),
                    heads: heads as u32,
                },
                workspace: Workspace { partials: workspace.cast(), arrivals: workspace.add(partial_bytes).cast() },
                scale: job.scale * std::f32::consts::LOG2_E,
                heads_per_kv: job.heads_per_kv as u32,
                heads_per_group: heads_per_group as u32,
                head_groups: head_groups as u32,
                ranges: ranges as u32,
                tiles_per_page: tiles_per_page as u32,
                is_flat: is_flat.into(),
            };
            let spare_shared = MAX_SHARED / blocks_per_sm as u32 - SHARED_BYTES;
            stream.launch_pdl(kernel.attend(), ranges * head_groups, spare_shared, &params)
        }
    })
}
