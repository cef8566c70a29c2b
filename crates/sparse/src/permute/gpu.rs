//! Launches `permute.cu`.

use super::Runs;
use crate::kernels::PERMUTE;
use crate::launch::{THREADS, launch};
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::FaultSink;
use fbgemm_segments::{DeviceInts, Ints, Operator};

#[repr(C)]
struct Totals {
    checks: FaultSink,
    lengths: DeviceInts,
    order: DeviceInts,
    totals: *mut i64,
    chosen: *mut u8,
    count: usize,
    run: usize,
    rows: usize,
    total_blocks: usize,
    blocks: usize,
    lanes: u32,
}

pub(super) fn total_runs(op: &Operator<'_>, runs: &Runs<'_>) -> Result<()> {
    let &Runs { count, run, rows, .. } = runs;
    let lanes = if run > 512 { THREADS } else { (run / 4).next_power_of_two().min(32) };
    let total_blocks = count.div_ceil(THREADS / lanes);
    let blocks = total_blocks + (runs.order.len() * run).div_ceil(8 * THREADS);
    let lengths = runs.lengths.device();
    let order = runs.order.device();
    let totals = runs.totals.data();
    let chosen = runs.chosen.data();
    let lanes = lanes as u32;
    let params =
        |checks| Totals { checks, lengths, order, totals, chosen, count, run, rows, total_blocks, blocks, lanes };
    // SAFETY: the tensors have the sizes that `Runs` gives, and the kernel checks `order` before it follows it.
    unsafe { launch(op, &PERMUTE, "total_runs", blocks, params) }
}

#[repr(C)]
struct Invert {
    checks: FaultSink,
    order: DeviceInts,
    inverse: *mut u8,
    write: u32,
    verify: u32,
}

pub(super) fn invert(op: &Operator<'_>, order: &Ints<'_>, inverse: &Tensor) -> Result<()> {
    let (blocks, steps): (_, &[_]) =
        if order.len() <= 8 * THREADS { (1, &[(1, 1)]) } else { (order.len().div_ceil(THREADS), &[(1, 0), (0, 1)]) };
    steps.iter().try_for_each(|&(write, verify)| {
        let params = |checks| Invert { checks, order: order.device(), inverse: inverse.data(), write, verify };
        // SAFETY: the tensors are alike, and the kernel checks each element before it follows it.
        unsafe { launch(op, &PERMUTE, "invert", blocks, params) }
    })
}
