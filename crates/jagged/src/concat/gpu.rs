//! Launches `concat.cu`.

use super::Job;
use crate::offsets::DeviceOffsets;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{Operator, vector_bytes};

const THREADS: usize = 256;
/// The vectors that a tile should have. A thread then copies eight for each search that it may make.
const TILE_VECTORS: usize = 8 * THREADS;

#[derive(Kernel)]
#[kernel(file = "concat.cu", constants(THREADS))]
#[entry(concat_or_split(ConcatParams), threads = THREADS)]
struct ConcatKernel;

#[repr(C)]
#[derive(DeviceType)]
struct DeviceSide {
    data: *mut u8,
    /// The other side's, unless `has_offsets`.
    offsets: DeviceOffsets,
    length: usize,
    rows: usize,
    has_offsets: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct ConcatParams {
    left: DeviceSide,
    right: DeviceSide,
    checks: Checks,
    joined: *mut u8,
    /// Null for a split.
    joined_offsets: *mut u8,
    row_vectors: usize,
    /// At most the block size.
    tile_rows: u32,
    vector_bytes: u32,
    wide_offsets: u32,
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let sides = &job.sides.each;
    let [left, right] = [0, 1].map(|at| {
        let side = &sides[at];
        let offsets = side.offsets.as_ref().or(sides[1 - at].offsets.as_ref()).expect("one side has offsets").device();
        let has_offsets = side.offsets.is_some().into();
        DeviceSide { data: job.parts[at], offsets, length: side.length, rows: side.rows, has_offsets }
    });
    let vector_bytes = vector_bytes(&[job.row_bytes, job.joined.addr(), job.parts[0].addr(), job.parts[1].addr()]);
    let row_vectors = job.row_bytes / vector_bytes;
    let tile_rows = (TILE_VECTORS / row_vectors.max(1)).clamp(1, THREADS);
    let blocks = grid_stride_blocks(if row_vectors == 0 { 0 } else { job.sides.rows() }, tile_rows)
        .max(grid_stride_blocks(job.sides.segments, 4 * THREADS));
    Stream::run(op, |stream| {
        let params = ConcatParams {
            left,
            right,
            checks: checks(op, stream),
            joined: job.joined,
            joined_offsets: job.offsets.map_or(std::ptr::null_mut(), |offsets| offsets.data()),
            row_vectors,
            tile_rows: tile_rows as u32,
            vector_bytes: vector_bytes as u32,
            wide_offsets: (job.sides.offsets_type == DType::I64).into(),
        };
        // SAFETY: each tensor has its side's rows, or those of both, and is aligned for the vector. The kernel reads
        // rows only of clamped segments.
        unsafe { stream.launch(ConcatKernel.concat_or_split(), blocks, &params) }
    })
}
