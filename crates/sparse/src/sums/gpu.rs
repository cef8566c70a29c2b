//! Launches `sums.cu`.

use crate::launch::{THREADS, launch};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result, Tensor, View};
use fbgemm_segments::check::gpu::Checks;
use fbgemm_segments::{DeviceInts, Ints, Operator, ScanKind};

#[derive(Kernel)]
#[kernel(file = "sums.cu", constants(THREADS))]
#[entry(sum_f32(SegmentSumParams), threads = THREADS)]
#[entry(sum_integers(SegmentSumParams), threads = THREADS)]
#[entry(sum_other_floats(SegmentSumParams), threads = THREADS)]
#[entry(scan_floats(CumsumParams), threads = THREADS)]
struct SumsKernel;

#[repr(C)]
#[derive(DeviceType)]
struct CumsumParams {
    values: *const u8,
    sums: *mut u8,
    rows: usize,
    len: usize,
    kind: ScanKind,
    dtype: DType,
}

pub(super) fn float_cumsum(
    op: &Operator<'_>,
    values: View<'_>,
    rows: usize,
    kind: ScanKind,
    sums: &Tensor,
) -> Result<()> {
    let len = values.len() / rows.max(1);
    let params = CumsumParams { values: values.as_ptr(), sums: sums.data(), rows, len, kind, dtype: values.dtype() };
    // SAFETY: the tensors have these rows of terms and of sums.
    unsafe { launch(op, SumsKernel.scan_floats(), rows, |_| params) }
}

#[repr(C)]
#[derive(DeviceType)]
struct SegmentSumParams {
    checks: Checks,
    offsets: DeviceInts,
    values: *const u8,
    sums: *mut u8,
    rows: usize,
    scale: usize,
    lanes: u32,
    dtype: DType,
}

/// The threads for a segment of this mean length: a part of a warp that takes about four terms each, or a block.
fn lanes_for(mean: usize) -> usize {
    if mean >= 4 * THREADS { THREADS } else { (mean / 6).next_power_of_two().min(32) }
}

pub(super) fn segment_sum(
    op: &Operator<'_>,
    values: View<'_>,
    offsets: &Ints<'_>,
    rows: usize,
    scale: usize,
    sums: &Tensor,
) -> Result<()> {
    let count = offsets.len() - 1;
    let lanes = lanes_for(values.len() / count.max(1));
    let entry = match values.dtype() {
        DType::F32 => SumsKernel.sum_f32(),
        DType::I32 | DType::I64 => SumsKernel.sum_integers(),
        _ => SumsKernel.sum_other_floats(),
    };
    let params = |checks| SegmentSumParams {
        checks,
        offsets: offsets.device(),
        values: values.as_ptr(),
        sums: sums.data(),
        rows,
        scale,
        lanes: lanes as u32,
        dtype: values.dtype(),
    };
    // SAFETY: the kernel clamps each segment to `rows * scale` values, and there is a sum for each.
    unsafe { launch(op, entry, count.div_ceil(THREADS / lanes), params) }
}
