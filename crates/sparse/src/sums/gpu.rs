//! Launches `sums.cu`.

use crate::kernels::SUMS;
use crate::launch::{THREADS, launch};
use fbgemm_core::{DType, Result, Tensor, View};
use fbgemm_gpu::FaultSink;
use fbgemm_segments::{DeviceInts, Ints, Operator, ScanKind};

#[repr(C)]
struct Running {
    values: *const u8,
    sums: *mut u8,
    rows: usize,
    len: usize,
    form: u32,
    dtype: u32,
}

pub(super) fn float_cumsum(
    op: &Operator<'_>,
    values: View<'_>,
    rows: usize,
    form: ScanKind,
    sums: &Tensor,
) -> Result<()> {
    let len = values.len() / rows.max(1);
    let dtype = values.dtype() as u32;
    let params = Running { values: values.as_ptr(), sums: sums.data(), rows, len, form: form as u32, dtype };
    // SAFETY: the tensors have these rows of terms and of sums.
    unsafe { launch(op, &SUMS, "running_floats", rows, |_| params) }
}

#[repr(C)]
struct Segmented {
    checks: FaultSink,
    offsets: DeviceInts,
    values: *const u8,
    sums: *mut u8,
    rows: usize,
    scale: usize,
    lanes: u32,
    dtype: u32,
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
    let dtype = values.dtype();
    let entry = match dtype {
        DType::F32 => "sum_singles",
        DType::I32 | DType::I64 => "sum_integers",
        _ => "sum_other_floats",
    };
    let offsets = offsets.device();
    let values = values.as_ptr();
    let sums = sums.data();
    let dtype = dtype as u32;
    let params = |checks| Segmented { checks, offsets, values, sums, rows, scale, lanes: lanes as u32, dtype };
    // SAFETY: the kernel clamps each segment to `rows * scale` values, and there is a sum for each.
    unsafe { launch(op, &SUMS, entry, count.div_ceil(THREADS / lanes), params) }
}
