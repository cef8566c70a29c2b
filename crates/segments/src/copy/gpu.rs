//! Launches `segments.cu`.

use super::{Segments, Source, Starts};
use crate::check::gpu::{checks, name_id};
use crate::kernels::SEGMENTS;
use crate::{DeviceInts, Ints, Operator, Size};
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::{FaultSink, Grid, Stream};

const THREADS: u32 = 256;
/// Twice the blocks that fit on a multiprocessor, so that they do not all wait for memory at the same time.
const SHARE: usize = 12;
/// As in `tiles.cuh`.
const LARGEST_TILE: usize = 4096;
const SEGMENT_COST: usize = 4;

/// `Tiles` of `tiles.cuh`: segments cut into shares of equal work.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Tiles {
    offsets: DeviceInts,
    segments: usize,
    rows: usize,
    scale: usize,
    count: usize,
    size: u32,
    rows_name: u32,
    per_block: u32,
}

impl Tiles {
    /// The first `segments` segments of `offsets`, which need not have their closing element. They must rise from 0 to
    /// `rows`, and a row has `scale` units of work. There must be a segment, and fewer than 2^60 units.
    ///
    /// The kernel is to be launched with this grid, which has at most `share` blocks for each multiprocessor.
    pub fn new(
        stream: &Stream<'_>,
        offsets: &Ints<'_>,
        segments: usize,
        rows: Size,
        scale: usize,
        share: usize,
    ) -> (Self, Grid) {
        let cost = rows.value * scale + segments * SEGMENT_COST;
        // Each block gets as many tiles as every other. Small inputs get small tiles, so that they still spread out.
        let blocks = share * stream.info().num_sms;
        let size = cost.div_ceil(cost.div_ceil(LARGEST_TILE).next_multiple_of(blocks)).max(LARGEST_TILE / 4);
        let offsets = offsets.device();
        let rows_name = name_id(rows.name);
        let count = cost.div_ceil(size);
        let per_block = count.div_ceil(blocks);
        let tiles = Self {
            offsets,
            segments,
            rows: rows.value,
            scale,
            count,
            size: size as u32,
            rows_name,
            per_block: per_block as u32,
        };
        (tiles, Grid::covering(count, per_block, THREADS))
    }

    pub fn count(&self) -> usize {
        self.count
    }
}

#[repr(C)]
struct Params {
    checks: FaultSink,
    tiles: Tiles,
    starts: DeviceInts,
    indices: DeviceInts,
    from: *const u8,
    to: *mut u8,
    source_rows: usize,
    source_name: u32,
    unit: u32,
}

/// The widest access, up to 16 bytes, that divides all these addresses and sizes.
pub fn vector_bytes(bytes: &[usize]) -> usize {
    1 << bytes.iter().fold(16, |bits, bytes| bits | bytes).trailing_zeros()
}

pub(super) fn run(op: &Operator<'_>, segments: &Segments<'_>, source: Source, result: &Tensor) -> Result<()> {
    let (starts, indices) = match segments.starts {
        Starts::Zero => (DeviceInts::NONE, DeviceInts::NONE),
        Starts::At(starts) => (starts.device(), DeviceInts::NONE),
        Starts::Indexed { offsets, indices } => (offsets.device(), indices.device()),
    };
    let unit = vector_bytes(&[source.width, source.data.addr()]);
    Stream::run(op, |stream| {
        let (tiles, grid) =
            Tiles::new(stream, segments.offsets, segments.count, segments.rows, source.width / unit, SHARE);
        let params = Params {
            checks: checks(op, stream),
            tiles,
            starts,
            indices,
            from: source.data,
            to: result.data(),
            source_rows: source.rows,
            source_name: name_id(source.name),
            unit: unit as u32,
        };
        let entry = match unit {
            _ if source.data.is_null() => "number_segments",
            16 => "copy_segments_16",
            8 => "copy_segments_8",
            4 => "copy_segments_4",
            _ => "copy_segments_narrow",
        };
        // SAFETY: tiles stay inside the result, which has their rows; `fill` has checked the lengths of the lists; and
        // the kernel checks each pick and each read of the source. Both tensors are aligned for the unit.
        unsafe { stream.launch_untyped(SEGMENTS.general(), entry, grid, &params) }
    })
}
