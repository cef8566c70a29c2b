//! Launches `per_head.cu`.

use super::Job;
use crate::kernels::PER_HEAD;
use crate::places::DevicePlaces;
use crate::store::{DeviceStore, Store};
use fbgemm_core::Result;
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::Operator;

const THREADS: u32 = 256;

#[repr(C)]
struct Params {
    store: DeviceStore,
    places: DevicePlaces,
    from: *const u8,
    largest: *const u8,
    codes: *mut u8,
    scales: *mut f32,
    shape: [u32; 3],
    dtype: u32,
    stores: u32,
}

/// # Safety
/// The job's pointers must be live on the operator's GPU, and nothing else may use what it writes.
pub(super) unsafe fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    Stream::run(op, |stream| {
        let params = Params {
            store: job.store.as_ref().map_or(DeviceStore::NONE, Store::device),
            places: job.places.device(op, stream),
            from: job.heads.as_ptr(),
            largest: job.largest.as_ptr(),
            codes: job.codes,
            scales: job.scales,
            shape: job.shape.map(|extent| extent as u32),
            dtype: job.heads.dtype() as u32,
            stores: job.store.is_some().into(),
        };
        let launches = [("find_scales", job.places.tokens() * job.shape[1]), ("encode_heads", job.heads.len() / 8)];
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
