//! A batch as GPU kernels get it. `batch.cuh` is the other side.

use super::{Checked, Segment};
use crate::plan::Feature;
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_gpu::{Grid, Stream};
use std::ptr::null;

/// The size of `Guard` in `batch.cuh`.
const GUARD_BYTES: usize = 32;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct BatchParams {
    indices: *const u8,
    offsets: *const u8,
    pub weights: *const u8,
    features: *const Feature,
    segments: *const Segment,
    guard: *mut u8,
    repaired: *mut u8,
    lookups: u32,
    bags: u32,
    feature_count: u32,
    ranks: u32,
    batch_size: u32,
    output_width: u32,
    wide_indices: u32,
    wide_offsets: u32,
    pooling: u32,
}

/// A checked batch with what kernels need beside it.
pub struct DeviceBatch {
    pub params: BatchParams,
    _guard: Tensor,
    _segments: Option<Tensor>,
}

impl DeviceBatch {
    /// The block size of kernels that call `in_order` or `for_each_lookup`.
    pub const THREADS: u32 = 256;

    pub fn new(stream: &Stream<'_>, batch: &Checked<'_>) -> Result<Self> {
        let (features, _) = batch.plan.constants().get(stream, "features", || (batch.plan.features().to_vec(), ()))?;
        Self::with_features(stream, batch, features)
    }

    /// With other features than the plan's, which must last as long as the batch.
    pub fn with_features(stream: &Stream<'_>, batch: &Checked<'_>, features: *const Feature) -> Result<Self> {
        let plan = batch.plan;
        let segments = (!batch.segments.is_empty()).then(|| stream.upload(&batch.segments)).transpose()?;
        // SAFETY: only kernels see the two guards and the repaired offsets after them.
        let guard = unsafe { stream.scratch(2 * GUARD_BYTES + 4 * (batch.bags + 1))? };
        let params = BatchParams {
            indices: batch.indices.view().as_ptr(),
            offsets: batch.offsets.view().as_ptr(),
            weights: batch.weights.as_ref().map_or(null(), |weights| weights.view().as_ptr()),
            features,
            segments: segments.as_ref().map_or(null(), |segments| segments.data()),
            guard: guard.data(),
            repaired: guard.data::<u8>().wrapping_add(2 * GUARD_BYTES),
            lookups: batch.lookups as u32,
            bags: batch.bags as u32,
            feature_count: plan.feature_count() as u32,
            ranks: batch.ranks as u32,
            batch_size: batch.batch_size as u32,
            output_width: plan.output_width() as u32,
            wide_indices: (batch.indices.view().dtype() == DType::I64).into(),
            wide_offsets: (batch.offsets.view().dtype() == DType::I64).into(),
            pooling: plan.pooling() as u32,
        };
        Ok(Self { params, _guard: guard, _segments: segments })
    }

    /// For kernels that run beside those with `params`. They have their own guard, and would write the same repairs.
    pub(crate) fn second_params(&self) -> BatchParams {
        BatchParams { guard: self.params.guard.wrapping_add(GUARD_BYTES), ..self.params }
    }

    /// The grid of a kernel that takes a thread per offset.
    pub fn offsets_grid(&self, stream: &Stream<'_>) -> Grid {
        Grid::covering(self.params.bags as usize + 1, 4 * Self::THREADS as usize, Self::THREADS)
            .at_most(8 * stream.info().num_sms)
    }

    /// The grid of a kernel that calls `Audit::close`, and nearly always returns at once.
    pub fn recheck_grid(&self, stream: &Stream<'_>) -> Grid {
        self.lookups_grid(stream, 1).at_most(stream.info().num_sms)
    }

    /// The grid of a kernel that walks the lookups, `per_thread` at a time, after `in_order`. It stays small enough
    /// to be resident at once, since each block repeats any repair.
    pub fn lookups_grid(&self, stream: &Stream<'_>, per_thread: usize) -> Grid {
        let work = self.params.lookups.max(self.params.bags) as usize;
        Grid::covering(work, per_thread * Self::THREADS as usize, Self::THREADS).at_most(8 * stream.info().num_sms)
    }
}
