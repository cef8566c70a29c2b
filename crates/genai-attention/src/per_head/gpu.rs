//! Launches `per_head.cu`.

use super::Job;
use crate::kernels::PER_HEAD;
use crate::places::DevicePlaces;
use crate::writer::{CacheWriter, DeviceWriter};
use fbgemm_core::Result;
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::Operator;

const THREADS: u32 = 256;

#[repr(C)]
struct Params {
    writer: DeviceWriter,
    places: DevicePlaces,
    qkv: *const u8,
    amax: *const f32,
    query_codes: *mut u8,
    query_scales: *mut f32,
    query_heads: u32,
    kv_heads: u32,
    head_dim: u32,
    dtype: u32,
    stores: u32,
}

/// # Safety
/// The job's pointers must be live on the operator's GPU, and nothing else may use what it writes.
pub(super) unsafe fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    Stream::run(op, |stream| {
        let params = Params {
            writer: job.writer.as_ref().map_or(DeviceWriter::NONE, CacheWriter::device),
            places: job.places.device(op, stream),
            qkv: job.qkv.as_ptr(),
            amax: job.amax.as_ptr().cast(),
            query_codes: job.query_codes.at(0),
            query_scales: job.query_scales.at(0),
            query_heads: job.query_heads as u32,
            kv_heads: job.kv_heads as u32,
            head_dim: job.head_dim as u32,
            dtype: job.qkv.dtype() as u32,
            stores: job.writer.is_some().into(),
        };
        let launches = [("find_scales", job.places.tokens() * job.kv_heads), ("encode_heads", job.qkv.len() / 8)];
        launches.into_iter().try_for_each(|(entry, threads)| {
            // SAFETY: the caller's promise, and both kernels check each token's place.
            unsafe {
                stream.launch_untyped(
                    PER_HEAD.general(),
                    entry,
                    Grid::covering(threads, THREADS as usize, THREADS),
                    &params,
                )
            }
        })
    })
}
