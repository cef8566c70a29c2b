//! Launches `stack.cu`.

use super::{NVFP4_RANGE, RowPlaces, TILE_ROWS};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{Result, Tensor, View};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Ints, Operator};
use std::ffi::c_void;

const THREADS: usize = 256;

#[derive(Kernel)]
#[kernel(file = "stack.cu", constants(THREADS, TILE_ROWS))]
#[entry(locate_rows(LocateParams), threads = THREADS)]
#[entry(find_global_scales(GlobalScaleParams), threads = THREADS)]
#[entry(swizzle_scales(SwizzleParams), threads = THREADS)]
struct StackKernel;

#[repr(C)]
#[derive(DeviceType)]
struct StackedRows {
    checks: Checks,
    sizes: DeviceInts,
    rows: usize,
}

impl StackedRows {
    fn new(op: &Operator<'_>, stream: &Stream<'_>, sizes: &Ints<'_>, rows: usize) -> Self {
        Self { checks: checks(op, stream), sizes: sizes.device(), rows }
    }
}

#[repr(C)]
#[derive(DeviceType)]
struct LocateParams {
    stack: StackedRows,
    starts: *mut c_void,
    groups: *mut c_void,
    within: *mut c_void,
}

#[repr(C)]
#[derive(DeviceType)]
struct GlobalScaleParams {
    stack: StackedRows,
    amax: *const f32,
    scales: *mut f32,
    range: f32,
}

#[repr(C)]
#[derive(DeviceType)]
struct SwizzleParams {
    stack: StackedRows,
    scales: *const u8,
    tiles: *mut u8,
    columns: usize,
}

/// # Safety
/// The lists must have the type of `sizes` and their lengths for these rows, and nothing else may be using them.
pub(super) unsafe fn locate_rows(
    op: &Operator<'_>,
    sizes: &Ints<'_>,
    rows: usize,
    places: &RowPlaces<Tensor>,
) -> Result<()> {
    let blocks = grid_stride_blocks(rows + sizes.len() + 1, THREADS);
    Stream::run(op, |stream| {
        let params = LocateParams {
            stack: StackedRows::new(op, stream, sizes, rows),
            starts: places.starts.data(),
            groups: places.groups.data(),
            within: places.within.data(),
        };
        // SAFETY: the caller's promise, and the kernel checks the sizes.
        unsafe { stream.launch(StackKernel.locate_rows(), blocks, &params) }
    })
}

/// # Safety
/// `amax` must be contiguous `f32`. `scales` must have one for each group, and nothing else may be using it.
pub(super) unsafe fn global_scales(op: &Operator<'_>, sizes: &Ints<'_>, amax: View<'_>, scales: &Tensor) -> Result<()> {
    if sizes.is_empty() {
        return Ok(());
    }
    Stream::run(op, |stream| {
        let params = GlobalScaleParams {
            stack: StackedRows::new(op, stream, sizes, amax.len()),
            amax: amax.as_ptr().cast(),
            scales: scales.data(),
            range: NVFP4_RANGE,
        };
        // SAFETY: the caller's promise, and the kernel checks the sizes.
        unsafe { stream.launch(StackKernel.find_global_scales(), sizes.len(), &params) }
    })
}

/// # Safety
/// `tiles` must have room for the contiguous matrix `scales` in any groups, and nothing else may be using it.
pub(super) unsafe fn swizzle_scales(
    op: &Operator<'_>,
    sizes: &Ints<'_>,
    scales: View<'_>,
    tiles: &Tensor,
) -> Result<()> {
    let rows = scales.shape()[0];
    let blocks = grid_stride_blocks(rows + 1, THREADS / 32);
    Stream::run(op, |stream| {
        let params = SwizzleParams {
            stack: StackedRows::new(op, stream, sizes, rows),
            scales: scales.as_ptr(),
            tiles: tiles.data(),
            columns: scales.shape()[1],
        };
        // SAFETY: the caller's promise, and the kernel checks the sizes.
        unsafe { stream.launch(StackKernel.swizzle_scales(), blocks, &params) }
    })
}
