//! Launches `packed_gemm.cu`.

use super::{Job, Part, Unknown};
use crate::bmm::gpu::{THREADS, TILE};
use crate::offsets::DeviceOffsets;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::Operator;
use fbgemm_segments::check::gpu::{Checks, checks};

#[derive(Kernel)]
#[kernel(file = "packed_gemm.cu", constants(THREADS, TILE))]
#[entry(packed_gemm(PackedGemmParams), threads = THREADS)]
struct PackedGemmKernel {
    #[constant(tested = [DType::BF16])]
    dtype: Option<DType>,
    #[constant(tested = [Unknown::ByColumns])]
    unknown: Option<Unknown>,
}

#[repr(C)]
#[derive(DeviceType)]
struct DevicePart {
    data: *mut u8,
    offsets: DeviceOffsets,
}

#[repr(C)]
#[derive(DeviceType)]
struct PackedGemmParams {
    packed: DevicePart,
    by_rows: DevicePart,
    by_columns: DevicePart,
    checks: Checks,
    width: usize,
    max_length: usize,
    /// The blocks that take turns at a segment's tiles.
    splits: usize,
    unknown: Unknown,
    dtype: DType,
}

/// Lengths are not known here. A block gets about a tile of a segment of the mean size, and there are more while the
/// grid is small, in case a few segments hold most of the result.
fn splits(job: &Job<'_>, num_sms: usize) -> usize {
    let result = match job.unknown {
        Unknown::Packed => job.packed.view,
        Unknown::ByRows => job.by_rows.view,
        Unknown::ByColumns => job.by_columns.view,
    };
    let segments = job.packed.offsets.segments().max(1);
    let columns = result.shape().get(1).map_or(TILE, |&width| width.clamp(1, TILE));
    let tiles = result.len().div_ceil(TILE * columns);
    tiles.div_ceil(segments).max((64 * num_sms / segments).min(tiles)).max(1)
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let dtype = job.packed.view.dtype();
    let on_device =
        |part: &Part<'_>| DevicePart { data: part.view.as_ptr().cast_mut(), offsets: part.offsets.device() };
    Stream::run(op, |stream| {
        let splits = splits(job, stream.info().num_sms);
        let params = PackedGemmParams {
            packed: on_device(&job.packed),
            by_rows: on_device(&job.by_rows),
            by_columns: on_device(&job.by_columns),
            checks: checks(op, stream),
            width: job.width(),
            max_length: job.max_length,
            splits,
            unknown: job.unknown,
            dtype,
        };
        let kernel = PackedGemmKernel { dtype: Some(dtype), unknown: Some(job.unknown) };
        let blocks = grid_stride_blocks(job.packed.offsets.segments() * splits, 1);
        // SAFETY: the three offsets are equally long. The kernel stays inside clamped segments, skips those whose sizes
        // do not fit each other, and writes only the unknown, which is new.
        unsafe { stream.launch(kernel.packed_gemm(), blocks, &params) }
    })
}
