//! Launches `padding.cu`.

use super::{Job, MAX_LEVELS, Operation};
use crate::kernels::PADDING;
use crate::offsets::DeviceOffsets;
use fbgemm_core::{Result, View};
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{Operator, vector_bytes};

const THREADS: u32 = 256;

#[repr(C)]
struct Params {
    checks: Checks,
    levels: [DeviceOffsets; MAX_LEVELS],
    max_lengths: [usize; MAX_LEVELS],
    inputs: [*const u8; 3],
    result: *mut u8,
    filler: u64,
    count: usize,
    width: usize,
    slot: usize,
    depth: u32,
    unit: u32,
    operation: u32,
    dtype: u32,
}

pub(super) fn pad(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    launch(op, job, "jagged_pad")
}

pub(super) fn unpad(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    launch(op, job, "jagged_unpad")
}

fn launch(op: &Operator<'_>, job: &Job<'_>, entry: &str) -> Result<()> {
    let inputs = [job.values.as_ref(), job.dense.first(), job.dense.get(1)];
    let inputs = inputs.map(|view| view.map_or(std::ptr::null(), View::as_ptr));
    let unit = vector_bytes(&[job.row_bytes, inputs[0].addr(), inputs[1].addr(), inputs[2].addr()]);
    let depth = job.levels.len();
    let dtype = job.result.dtype();
    let first = job.levels[0].device();
    let count = job.result.view().len() * dtype.size() / unit;
    let kernel = match (depth, job.operation, unit) {
        (1, Operation::Copy, 4..) => PADDING.with(&[unit as u32, Operation::Copy as u32, 0]),
        (1, operation, 16) => PADDING.with(&[16, operation as u32, dtype as u32]),
        _ => PADDING.general(),
    };
    Stream::run(op, |stream| {
        let params = Params {
            checks: checks(op, stream),
            levels: std::array::from_fn(|at| {
                job.levels.get(at).filter(|_| at > 0).map_or(first, |level| level.device())
            }),
            max_lengths: std::array::from_fn(|at| job.max_lengths.get(at).copied().unwrap_or(1)),
            inputs,
            result: job.result.data(),
            filler: job.filler,
            count,
            width: job.row_bytes / unit,
            slot: job.max_lengths[depth - 1] * (job.row_bytes / unit),
            depth: depth as u32,
            unit: unit as u32,
            operation: job.operation as u32,
            dtype: dtype as u32,
        };
        let grid = Grid::covering(count, THREADS as usize * if matches!(unit, 4 | 8) { 8 } else { 4 }, THREADS);
        // SAFETY: the operands' shapes fit the levels, and all are aligned for the unit. The kernel writes `count`
        // units, and reads only rows that clamped offsets give it.
        unsafe { stream.launch_untyped(kernel, entry, grid, &params) }
    })
}
