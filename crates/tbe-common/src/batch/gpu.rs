//! A batch as GPU kernels get it. `batch.cuh` is the other side.

use super::{Checked, Segment};
use crate::Pooling;
use crate::plan::Feature;
use fbgemm_codegen::{DeviceType, header};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::{Scratch, Stream, grid_stride_blocks};
use std::ffi::c_void;
use std::ptr::null;

header!("batch.cuh", types(BatchParams));

/// The most blocks of the kernels that repair offsets. Each block repeats any repair, so all are resident at once.
const MAX_BLOCKS_PER_SM: usize = 8;

/// What one kernel tells the next about the batch's values: see `bounds.cuh`.
#[repr(C)]
#[derive(DeviceType)]
struct FlagBuffer {
    out_of_bounds: u64,
    unsorted: u64,
    arrived_blocks: u32,
    padding: [u32; 3],
}

#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
pub struct BatchParams {
    indices: *const c_void,
    offsets: *const c_void,
    /// May be null.
    pub weights: *const f32,
    features: *const Feature,
    /// Null if all features have one batch size.
    segments: *const Segment,
    flag_buffer: *mut FlagBuffer,
    /// Room for all offsets.
    repaired_offsets: *mut u32,
    lookups: u32,
    bags: u32,
    feature_count: u32,
    ranks: u32,
    batch_size: u32,
    output_width: u32,
    wide_indices: u32,
    wide_offsets: u32,
    allows_padding: u32,
    pooling: Pooling,
}

/// A checked batch with what kernels need beside it.
pub struct DeviceBatch {
    pub params: BatchParams,
    pub(crate) has_plans_features: bool,
    _scratch: Scratch,
}

impl DeviceBatch {
    /// The block size that the numbers of blocks below are for.
    pub const THREADS: u32 = 256;

    pub fn new(stream: &Stream<'_>, batch: &Checked<'_>) -> Result<Self> {
        let (features, _) = batch.plan.constants().get(stream, "features", || (batch.plan.features().to_vec(), ()))?;
        Ok(Self { has_plans_features: true, ..Self::with_features(stream, batch, features)? })
    }

    /// With other features than the plan's, which must last as long as the batch.
    pub fn with_features(stream: &Stream<'_>, batch: &Checked<'_>, features: *const Feature) -> Result<Self> {
        let plan = batch.plan;
        // The two flag buffers, the segments, and then the repaired offsets.
        let bytes = 2 * size_of::<FlagBuffer>() + size_of_val(&batch.segments[..]) + 4 * (batch.bags + 1);
        let scratch = Scratch::new(stream, bytes)?;
        let flag_buffer = scratch.data::<FlagBuffer>();
        let segments = flag_buffer.wrapping_add(2).cast::<Segment>();
        // SAFETY: the scratch memory has room for them there.
        unsafe { stream.upload_to(segments, &batch.segments)? };
        let params = BatchParams {
            indices: batch.indices.view().as_ptr().cast(),
            offsets: batch.offsets.view().as_ptr().cast(),
            weights: batch.weights.as_ref().map_or(null(), |weights| weights.view().as_ptr().cast()),
            features,
            segments: if batch.segments.is_empty() { null() } else { segments },
            flag_buffer,
            repaired_offsets: segments.wrapping_add(batch.segments.len()).cast(),
            lookups: batch.lookups as u32,
            bags: batch.bags as u32,
            feature_count: plan.feature_count() as u32,
            ranks: batch.ranks as u32,
            batch_size: batch.batch_size as u32,
            output_width: plan.output_width() as u32,
            wide_indices: (batch.indices.view().dtype() == DType::I64).into(),
            wide_offsets: (batch.offsets.view().dtype() == DType::I64).into(),
            allows_padding: plan.allows_padding().into(),
            pooling: plan.pooling(),
        };
        Ok(Self { params, has_plans_features: false, _scratch: scratch })
    }

    /// For kernels on a second stream. They have their own flag buffer, and would write the same repaired offsets.
    pub(crate) fn side_stream_params(&self) -> BatchParams {
        BatchParams { flag_buffer: self.params.flag_buffer.wrapping_add(1), ..self.params }
    }

    /// The blocks of a grid-stride kernel over the offsets.
    pub fn offset_blocks(&self, stream: &Stream<'_>) -> usize {
        let blocks = grid_stride_blocks(self.params.bags as usize + 1, 4 * Self::THREADS as usize);
        blocks.min(MAX_BLOCKS_PER_SM * stream.info().num_sms)
    }

    /// The blocks of a kernel that calls `repair_offsets` and then `for_each_lookup`, with `per_thread` at a time.
    pub fn lookup_blocks(&self, stream: &Stream<'_>, per_thread: usize) -> usize {
        let work = self.params.lookups.max(self.params.bags) as usize;
        grid_stride_blocks(work, per_thread * Self::THREADS as usize).min(MAX_BLOCKS_PER_SM * stream.info().num_sms)
    }

    /// The blocks of a kernel that calls `BoundsReport::recheck`, and nearly always returns at once.
    pub fn recheck_blocks(&self, stream: &Stream<'_>) -> usize {
        self.lookup_blocks(stream, 1).min(stream.info().num_sms)
    }
}
