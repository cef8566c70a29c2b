//! Launches `segments.cu`.

use super::{Segments, Source};
use crate::check::gpu::{Checks, checks, name_id};
use crate::{DeviceInts, Operator};
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::{Stream, grid_stride_blocks};

const TILE_THREADS: usize = 256;
const LARGEST_TILE: usize = 4096;
/// The most segments of a chunk, for a kernel that keeps something for each.
const CHUNK_SEGMENTS: usize = 1024;

header!("tiles.cuh", types(Tiles), constants(TILE_THREADS, LARGEST_TILE, CHUNK_SEGMENTS));

/// Segments cut into tiles of bounded work. `tiles.cuh` has the method.
#[repr(C)]
#[derive(Clone, Copy, Debug, DeviceType)]
struct Tiles {
    offsets: DeviceInts,
    segments: usize,
    rows: usize,
    units_per_row: usize,
    chunks: usize,
    windows: usize,
    /// A block takes a task. These many come first and take windows, and each of the others takes a chunk.
    spill_tasks: usize,
    /// The most units of a tile.
    size: u32,
    chunk_segments: u32,
    /// At most one for each warp.
    task_windows: u32,
    rows_name: u32,
    /// Whether the closing offset may be below `rows`.
    is_padded: u32,
}

impl Tiles {
    /// There must be a segment, and fewer than 2^60 units of work. A chunk has at most `most_segments`.
    fn new(stream: &Stream<'_>, all: &Segments<'_>, units_per_row: usize, most_segments: usize) -> Self {
        let &Segments { offsets, count: segments, rows, is_padded, .. } = all;
        let num_sms = stream.info().num_sms;
        let units = rows.value * units_per_row;
        // Small inputs get small tiles, so that they still spread out.
        let size = (units / (8 * num_sms)).next_multiple_of(TILE_THREADS).clamp(LARGEST_TILE / 4, LARGEST_TILE);
        // An eighth of a tile is left for chunks that are longer than the mean.
        let fitting = segments.saturating_mul(size / 8 * 7) / units.max(1);
        let chunk_segments = fitting.clamp(1, most_segments);
        let chunks = segments.div_ceil(chunk_segments);
        let windows = units.div_ceil(size);
        let spills = windows.saturating_sub(1);
        // Chunks of many segments seldom spill, so a block searches for several windows at once.
        let most_windows = if chunk_segments < 8 { 1 } else { TILE_THREADS / stream.info().warp };
        let task_windows = spills.div_ceil(2 * num_sms).clamp(1, most_windows);
        let spill_tasks = spills.div_ceil(task_windows);
        Self {
            offsets: offsets.device(),
            segments,
            rows: rows.value,
            units_per_row,
            chunks,
            windows,
            spill_tasks,
            size: size as u32,
            chunk_segments: chunk_segments as u32,
            task_windows: task_windows as u32,
            rows_name: name_id(rows.name),
            is_padded: is_padded.into(),
        }
    }

    fn blocks(&self) -> usize {
        grid_stride_blocks(self.spill_tasks + self.chunks, 1)
    }
}

#[derive(Kernel)]
#[kernel(file = "segments.cu")]
#[entry(copy_segments_16(CopyParams), threads = TILE_THREADS)]
#[entry(copy_segments_8(CopyParams), threads = TILE_THREADS)]
#[entry(copy_segments_4(CopyParams), threads = TILE_THREADS)]
#[entry(copy_segments_narrow(CopyParams), threads = TILE_THREADS)]
#[entry(number_segments(CopyParams), threads = TILE_THREADS)]
#[entry(number_from_zero(CopyParams), threads = TILE_THREADS)]
struct CopyKernel;

#[repr(C)]
#[derive(DeviceType)]
struct CopyParams {
    checks: Checks,
    tiles: Tiles,
    starts: DeviceInts,
    indices: DeviceInts,
    from: *const u8,
    to: *mut u8,
    source_rows: usize,
    source_name: u32,
    vector_bytes: u32,
}

/// The widest vector, up to 16 bytes, that divides all these addresses and sizes.
pub fn vector_bytes(bytes: &[usize]) -> usize {
    1 << bytes.iter().fold(16, |bits, bytes| bits | bytes).trailing_zeros()
}

pub(super) fn run(op: &Operator<'_>, segments: &Segments<'_>, source: Source, result: &Tensor) -> Result<()> {
    let vector_bytes = vector_bytes(&[source.row_bytes, source.data.addr()]);
    // Unless a number can overflow, segments that start at 0 have no source to check.
    let is_from_zero = source.data.is_null()
        && segments.starts.list().is_none()
        && segments.rows.value <= source.rows
        && !segments.is_padded;
    let entry = match vector_bytes {
        _ if is_from_zero => CopyKernel.number_from_zero(),
        _ if source.data.is_null() => CopyKernel.number_segments(),
        16 => CopyKernel.copy_segments_16(),
        8 => CopyKernel.copy_segments_8(),
        4 => CopyKernel.copy_segments_4(),
        _ => CopyKernel.copy_segments_narrow(),
    };
    let row_vectors = source.row_bytes / vector_bytes;
    Stream::run(op, |stream| {
        let most_segments = if is_from_zero { 2 * CHUNK_SEGMENTS } else { CHUNK_SEGMENTS };
        let tiles = Tiles::new(stream, segments, row_vectors, most_segments);
        let params = CopyParams {
            checks: checks(op, stream),
            tiles,
            starts: DeviceInts::or_none(segments.starts.list()),
            indices: DeviceInts::or_none(segments.starts.indices()),
            from: source.data,
            to: result.data(),
            source_rows: source.rows,
            source_name: name_id(source.name),
            vector_bytes: vector_bytes as u32,
        };
        // SAFETY: tiles stay inside the result, which has their rows; `fill` has checked the lengths of the lists; and
        // the kernel checks each index and each read of the source. Both tensors are aligned for the vector. The
        // kernel first waits for the one before it.
        unsafe { stream.launch_pdl(entry, tiles.blocks(), 0, &params) }
    })
}
