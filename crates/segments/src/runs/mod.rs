//! Runs of equal keys after a GPU's sort: the shared step of unique and of run-length encoding.
//!
//! ```text
//! keys    3 3 5 8 8 8
//! ranks  0 1 1 2 3 3 3
//! ```

use crate::Operator;
use crate::scan::gpu::{DeviceScan, ScanJob, THREADS};
use fbgemm_codegen::{DeviceType, Kernel, header};
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_gpu::Stream;

header!("runs.cuh", types(SortedKeys));

/// Unsigned keys in ascending order on a GPU. `runs.cuh` has its methods.
#[repr(C)]
#[derive(Clone, Copy, Debug, DeviceType)]
pub struct SortedKeys {
    data: *const u8,
    limit: u64,
    count: u32,
    wide: u32,
    has_limit: u32,
}

impl SortedKeys {
    /// `count` keys, no more than a sort takes, which have 64 bits if `wide` and else 32.
    pub fn new(data: *const u8, count: usize, wide: bool) -> Self {
        Self { data, limit: 0, count: count as u32, wide: wide.into(), has_limit: 0 }
    }

    /// Keys from `limit` up stand for no row, and start no run.
    pub fn below(self, limit: u64) -> Self {
        Self { limit, has_limit: 1, ..self }
    }
}

#[derive(Kernel)]
#[kernel(file = "runs.cu")]
#[entry(rank_runs(RankRuns), threads = THREADS)]
struct RunsKernel;

#[repr(C)]
#[derive(DeviceType)]
struct RankRuns {
    scan: DeviceScan,
    keys: SortedKeys,
}

/// For each position, and for the end, how many runs start before it, as `i32`. This is one launch.
///
/// # Safety
/// The keys must be readable on the stream's device.
pub unsafe fn rank_runs(op: &Operator<'_>, stream: &Stream<'_>, keys: SortedKeys) -> Result<Tensor> {
    let count = keys.count as usize;
    // SAFETY: the kernel writes every rank.
    let ranks = unsafe { op.uninit(DType::I32, &[count + 1])? };
    let launch = DeviceScan::prepare(op, stream, ScanJob::complete(count, &ranks), None)?;
    let params = RankRuns { scan: launch.scan, keys };
    // SAFETY: the caller vouches for the keys, and `prepare` has sized the grid and the look-back buffer.
    unsafe { stream.launch(RunsKernel.rank_runs(), launch.blocks, &params)? };
    Ok(ranks)
}
