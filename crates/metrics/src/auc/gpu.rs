//! Launches `auc.cu`.

use super::Job;
use crate::kernels::AUC;
use fbgemm_core::{Result, Tensor};
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::{DeviceInts, Operator, check};

const THREADS: u32 = 256;
const CHUNK: usize = 2048;

#[repr(C)]
struct Params {
    checks: fbgemm_segments::check::gpu::Checks,
    order: DeviceInts,
    inputs: [*const u8; 2],
    chunks: *mut u8,
    areas: *mut u8,
    tasks: usize,
    samples: usize,
    types: [u32; 3],
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>, areas: &Tensor) -> Result<()> {
    let &Job { order, labels, weights, tasks, samples } = job;
    let count = tasks * samples.div_ceil(CHUNK);
    // SAFETY: the first kernel checks `order` before it follows it, and writes the `count` chunks of three doubles that
    // the second reads. Only they see the scratch memory.
    Stream::run(op, |stream| unsafe {
        let chunks = stream.scratch(count * 24)?;
        let params = Params {
            checks: check::gpu::checks(op, stream),
            order: order.device(),
            inputs: [labels.as_ptr(), weights.as_ptr()],
            chunks: chunks.data(),
            areas: areas.data(),
            tasks,
            samples,
            types: [labels.dtype(), weights.dtype(), areas.dtype()].map(|dtype| dtype as u32),
        };
        stream.launch_untyped(AUC.general(), "auc_partial", Grid::covering(count, 1, THREADS), &params)?;
        stream.launch_untyped(AUC.general(), "auc_reduce", Grid::covering(tasks, 1, THREADS), &params)
    })
}
