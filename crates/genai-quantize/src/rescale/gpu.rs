//! Launches `rescale.cu`.

use super::RescaleParams;
use crate::formats::ElementType;
use fbgemm_codegen::Kernel;
use fbgemm_core::Result;
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::Operator;

const THREADS: usize = 256;

#[derive(Kernel)]
#[kernel(file = "rescale.cu", constants(THREADS))]
#[entry(rescale(RescaleParams), threads = THREADS)]
struct RescaleKernel {
    #[constant(tested = [ElementType::E4M3])]
    code_type: Option<ElementType>,
}

/// # Safety
/// The parameters must describe live memory on the operator's GPU, and a result that nothing else uses.
pub(super) unsafe fn run(op: &Operator<'_>, params: &RescaleParams) -> Result<()> {
    let kernel = RescaleKernel { code_type: Some(params.code_type) };
    let blocks = grid_stride_blocks(params.rows * params.width.div_ceil(8), THREADS);
    // SAFETY: the caller's promise.
    Stream::run(op, |stream| unsafe { stream.launch(kernel.rescale(), blocks, params) })
}
