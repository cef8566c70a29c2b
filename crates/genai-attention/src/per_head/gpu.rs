//! Launches `per_head.cu`.

use super::{HEADROOM, Job, MAX_AMAX};
use crate::device::{DevicePlaces, DeviceWriter};
use crate::writer::CacheWriter;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::Operator;

const THREADS: usize = 256;

#[derive(Kernel)]
#[kernel(file = "per_head.cu", constants(THREADS, HEADROOM, MAX_AMAX))]
#[entry(find_scales(PerHeadParams), threads = THREADS)]
#[entry(encode_heads(PerHeadParams), threads = THREADS)]
struct PerHeadKernel;

#[repr(C)]
#[derive(DeviceType)]
struct PerHeadParams {
    writer: DeviceWriter,
    places: DevicePlaces,
    qkv: *const u8,
    amax: *const f32,
    query_codes: *mut u8,
    query_scales: *mut f32,
    query_heads: u32,
    kv_heads: u32,
    head_dim: u32,
    dtype: DType,
    stores: u32,
}

/// # Safety
/// The job's pointers must be live on the operator's GPU, and nothing else may use what it writes.
pub(super) unsafe fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    Stream::run(op, |stream| {
        let params = PerHeadParams {
            writer: job.writer.as_ref().map_or(DeviceWriter::NONE, CacheWriter::device),
            places: job.places.device(op, stream),
            qkv: job.qkv.as_ptr(),
            amax: job.amax.as_ptr().cast(),
            query_codes: job.query_codes.at(0),
            query_scales: job.query_scales.at(0),
            query_heads: job.query_heads as u32,
            kv_heads: job.kv_heads as u32,
            head_dim: job.head_dim as u32,
            dtype: job.qkv.dtype(),
            stores: job.writer.is_some().into(),
        };
        let scale_blocks = grid_stride_blocks(job.places.tokens() * job.kv_heads, THREADS);
        let encode_blocks = grid_stride_blocks(job.qkv.len() / 8, THREADS);
        // SAFETY: the caller's promise, and both kernels check each token's sequence, position and page.
        unsafe {
            stream.launch(PerHeadKernel.find_scales(), scale_blocks, &params)?;
            stream.launch(PerHeadKernel.encode_heads(), encode_blocks, &params)
        }
    })
}
