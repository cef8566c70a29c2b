//! Launches `shuffle.cu`.

use super::ShuffleParams;
use fbgemm_codegen::Kernel;
use fbgemm_core::Result;
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::Operator;

const THREADS: usize = 256;

#[derive(Kernel)]
#[kernel(file = "shuffle.cu", constants(THREADS))]
#[entry(transform_int4(ShuffleParams), threads = THREADS)]
struct ShuffleKernel;

/// # Safety
/// The input and the result must be live on the operator's GPU, with the sizes that the transform needs.
pub(super) unsafe fn run(op: &Operator<'_>, params: &ShuffleParams) -> Result<()> {
    let blocks = grid_stride_blocks(params.bytes, THREADS);
    // SAFETY: the caller's promise.
    Stream::run(op, |stream| unsafe { stream.launch(ShuffleKernel.transform_int4(), blocks, params) })
}
