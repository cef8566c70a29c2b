//! Launches `unary.cu`.

use super::Batch;
use crate::launch::{THREADS, launch};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result, Tensor, View};
use fbgemm_segments::check::gpu::Checks;
use fbgemm_segments::{DeviceInts, Operator};
use std::ptr::{null, null_mut};

#[derive(Kernel)]
#[kernel(file = "unary.cu", constants(THREADS))]
#[entry(pool_unary(UnaryParams), threads = THREADS)]
#[entry(locate_unary(UnaryParams), threads = THREADS)]
struct UnaryKernel;

#[repr(C)]
#[derive(DeviceType)]
struct UnaryParams {
    checks: Checks,
    tables: DeviceInts,
    offsets: DeviceInts,
    indices: DeviceInts,
    /// This and the sums are for `pool_unary`.
    weights: *const u8,
    sums: *mut u8,
    /// This and the rows are what `locate_unary` writes.
    bag_of_index: *mut u64,
    row_of_index: *mut i64,
    samples: usize,
    rows: usize,
    tasks: usize,
    dtype: DType,
}

impl UnaryParams {
    /// For one task, and without the tensors of either kernel.
    fn new(checks: Checks, batch: &Batch<'_>) -> Self {
        Self {
            checks,
            tables: batch.table_offsets.device(),
            offsets: batch.offsets.device(),
            indices: batch.indices.device(),
            weights: null(),
            sums: null_mut(),
            bag_of_index: null_mut(),
            row_of_index: null_mut(),
            samples: batch.samples,
            rows: batch.rows,
            tasks: 1,
            dtype: DType::F32,
        }
    }
}

pub(super) fn pool(op: &Operator<'_>, batch: &Batch<'_>, weights: View<'_>, sums: &Tensor) -> Result<()> {
    let params = |checks| UnaryParams {
        weights: weights.as_ptr(),
        sums: sums.data(),
        tasks: sums.shape()[0],
        dtype: weights.dtype(),
        ..UnaryParams::new(checks, batch)
    };
    // SAFETY: the kernel clamps offsets and checks indices. Each task has `rows` weights, and a new sum for each bag.
    unsafe { launch(op, UnaryKernel.pool_unary(), sums.view().len().div_ceil(THREADS), params) }
}

pub(super) fn locate(op: &Operator<'_>, batch: &Batch<'_>, bags: &Tensor, rows: &Tensor) -> Result<()> {
    let params = |checks| UnaryParams {
        bag_of_index: bags.data(),
        row_of_index: rows.data(),
        ..UnaryParams::new(checks, batch)
    };
    // SAFETY: the kernel clamps offsets. Both lists are new, and as long as the indices.
    unsafe { launch(op, UnaryKernel.locate_unary(), (batch.samples * batch.tables).div_ceil(THREADS), params) }
}
