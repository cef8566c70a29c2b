//! Launches `unfold.cu`.

use super::PatchParams;
use fbgemm_codegen::Kernel;
use fbgemm_core::Result;
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::Operator;

const THREADS: usize = 256;

#[derive(Kernel)]
#[kernel(file = "unfold.cu", constants(THREADS))]
#[entry(unfold_vectors(PatchParams), threads = THREADS)]
#[entry(unfold_bytes(PatchParams), threads = THREADS)]
struct UnfoldKernel;

/// # Safety
/// The parameters must describe live memory on the operator's GPU, and patches that nothing else uses.
pub(super) unsafe fn run(op: &Operator<'_>, p: &PatchParams) -> Result<()> {
    if p.patch_bytes == 0 {
        return Ok(());
    }
    let pitches = [p.depth, p.height, p.width].into_iter().filter(|axis| axis.extent > 1).map(|axis| axis.pitch);
    let offsets = pitches.fold(p.input.addr() | p.batch_pitch | p.channels, |all, pitch| all | pitch);
    let has_vectors = p.channel_pitch == 1 && offsets.is_multiple_of(16);
    let blocks = grid_stride_blocks(p.count, THREADS / 32);
    // SAFETY: the caller's promise, and the vectors are aligned.
    Stream::run(op, |stream| unsafe {
        if has_vectors {
            stream.launch(UnfoldKernel.unfold_vectors(), blocks, p)
        } else {
            stream.launch(UnfoldKernel.unfold_bytes(), blocks, p)
        }
    })
}
