//! Launches `segments.cu`.

use super::{Segments, Source};
use crate::check::gpu::{Checks, checks, name_id};
use crate::{DeviceInts, Ints, Operator, Size};
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::{Stream, grid_stride_blocks};

/// The block size of a kernel that uses [`Tiles`].
pub const TILE_THREADS: usize = 256;
const LARGEST_TILE: usize = 4096;
/// The units of work that a segment costs beside those of its rows.
const SEGMENT_COST: usize = 4;
/// Twice the occupancy, so that the blocks of an SM do not all wait for memory at the same time.
const BLOCKS_PER_SM: usize = 12;

header!("tiles.cuh", types(Tiles), constants(TILE_THREADS, LARGEST_TILE, SEGMENT_COST));

/// Segments cut into tiles of equal work. `tiles.cuh` has the methods.
#[repr(C)]
#[derive(Clone, Copy, Debug, DeviceType)]
pub struct Tiles {
    offsets: DeviceInts,
    segments: usize,
    rows: usize,
    units_per_row: usize,
    count: usize,
    /// The cost of a tile.
    size: u32,
    rows_name: u32,
    per_block: u32,
    /// Whether the closing offset may be below `rows`.
    is_padded: u32,
}

impl Tiles {
    /// The first `segments` segments of `offsets`, which need not have their closing element and must ascend from 0 to
    /// `rows`. There must be a segment, and fewer than 2^60 units of work.
    pub fn new(
        stream: &Stream<'_>,
        offsets: &Ints<'_>,
        segments: usize,
        rows: Size,
        units_per_row: usize,
        blocks_per_sm: usize,
    ) -> Self {
        let cost = rows.value * units_per_row + segments * SEGMENT_COST;
        // Each block gets as many tiles as every other. Small inputs get small tiles, so that they still spread out.
        let blocks = blocks_per_sm * stream.info().num_sms;
        let size = cost.div_ceil(cost.div_ceil(LARGEST_TILE).next_multiple_of(blocks)).max(LARGEST_TILE / 4);
        let count = cost.div_ceil(size);
        Self {
            offsets: offsets.device(),
            segments,
            rows: rows.value,
            units_per_row,
            count,
            size: size as u32,
            rows_name: name_id(rows.name),
            per_block: count.div_ceil(blocks) as u32,
            is_padded: 0,
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// The blocks that the kernel must be launched with.
    pub fn blocks(&self) -> usize {
        grid_stride_blocks(self.count, self.per_block as usize)
    }
}

#[derive(Kernel)]
#[kernel(file = "segments.cu")]
#[entry(copy_segments_16(CopyParams), threads = TILE_THREADS)]
#[entry(copy_segments_8(CopyParams), threads = TILE_THREADS)]
#[entry(copy_segments_4(CopyParams), threads = TILE_THREADS)]
#[entry(copy_segments_narrow(CopyParams), threads = TILE_THREADS)]
#[entry(number_segments(CopyParams), threads = TILE_THREADS)]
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
    let entry = match vector_bytes {
        _ if source.data.is_null() => CopyKernel.number_segments(),
        16 => CopyKernel.copy_segments_16(),
        8 => CopyKernel.copy_segments_8(),
        4 => CopyKernel.copy_segments_4(),
        _ => CopyKernel.copy_segments_narrow(),
    };
    let row_vectors = source.row_bytes / vector_bytes;
    Stream::run(op, |stream| {
        let tiles = Tiles::new(stream, segments.offsets, segments.count, segments.rows, row_vectors, BLOCKS_PER_SM);
        let params = CopyParams {
            checks: checks(op, stream),
            tiles: Tiles { is_padded: segments.is_padded.into(), ..tiles },
            starts: DeviceInts::or_none(segments.starts.list()),
            indices: DeviceInts::or_none(segments.starts.indices()),
            from: source.data,
            to: result.data(),
            source_rows: source.rows,
            source_name: name_id(source.name),
            vector_bytes: vector_bytes as u32,
        };
        // SAFETY: tiles stay inside the result, which has their rows; `fill` has checked the lengths of the lists; and
        // the kernel checks each index and each read of the source. Both tensors are aligned for the vector.
        unsafe { stream.launch(entry, tiles.blocks(), &params) }
    })
}
