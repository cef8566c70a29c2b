//! Launches `unary.cu`.

use super::Batch;
use crate::kernels::UNARY;
use crate::launch::{THREADS, launch};
use fbgemm_core::{Result, Tensor, View};
use fbgemm_gpu::FaultSink;
use fbgemm_segments::{DeviceInts, Operator};

#[repr(C)]
struct Params {
    checks: FaultSink,
    lists: [DeviceInts; 3],
    /// The weights and the sums, or each index's bag and row.
    tensors: [*const u8; 2],
    samples: usize,
    rows: usize,
    tasks: usize,
    dtype: u32,
}

unsafe fn run(op: &Operator<'_>, entry: &str, batch: &Batch<'_>, tensors: [View<'_>; 2], tasks: usize) -> Result<()> {
    let lists = [&batch.table_offsets, &batch.offsets, &batch.indices].map(|list| list.device());
    let samples = batch.samples;
    let rows = batch.rows;
    let dtype = tensors[0].dtype() as u32;
    let tensors = tensors.map(|view| view.as_ptr());
    let blocks = (samples * batch.tables * tasks).div_ceil(THREADS);
    // SAFETY: the kernels clamp offsets and check indices, and callers pass the tensors that the entry takes.
    unsafe {
        launch(op, &UNARY, entry, blocks, |checks| Params { checks, lists, tensors, samples, rows, tasks, dtype })
    }
}

pub(super) fn pool(op: &Operator<'_>, batch: &Batch<'_>, weights: View<'_>, sums: &Tensor) -> Result<()> {
    // SAFETY: each task has `rows` weights, and a new sum for each bag.
    unsafe { run(op, "pool_unary", batch, [weights, sums.view()], sums.shape()[0]) }
}

pub(super) fn locate(op: &Operator<'_>, batch: &Batch<'_>, bags: &Tensor, rows: &Tensor) -> Result<()> {
    // SAFETY: both lists are new, and as long as the indices.
    unsafe { run(op, "locate_unary", batch, [bags.view(), rows.view()], 1) }
}
