//! Launches `gemm.cu`, unless Hopper's kernel takes the GEMM.

use super::problem::{Problem, Scaling};
use super::{CheckedGemm, W_NAMES, X_NAMES, hopper};
use crate::formats::ElementType;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::Result;
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks, name_id};
use fbgemm_segments::{DeviceInts, Operator};

const THREADS: u32 = 128;
/// The rows and the columns of an output tile.
const TILE_MN: usize = 64;

#[derive(Kernel)]
#[kernel(file = "gemm.cu", constants(THREADS, TILE_MN))]
#[entry(gemm(GemmParams), threads = THREADS)]
struct GemmKernel {
    #[constant(tested = [ElementType::BF16])]
    x_type: Option<ElementType>,
    #[constant(tested = [ElementType::Int4])]
    w_type: Option<ElementType>,
}

#[repr(C)]
#[derive(Clone, Copy, DeviceType)]
pub(super) struct GemmParams {
    pub problem: Problem,
    checks: Checks,
    sizes: DeviceInts,
    /// The row at which each group's micro scales of `x` begin.
    scale_rows: DeviceInts,
}

/// # Safety
/// The problem must describe live memory on the operator's GPU, and an output that nothing else uses.
pub(super) unsafe fn run(op: &Operator<'_>, gemm: &CheckedGemm<'_>) -> Result<()> {
    let mut problem = gemm.problem;
    if problem.x.scaling == Scaling::Micro {
        problem.x.scales_name = name_id(X_NAMES.scales);
    }
    if problem.w.scaling == Scaling::Micro {
        problem.w.scales_name = name_id(W_NAMES.scales);
    }
    Stream::run(op, |stream| {
        let params = GemmParams {
            problem,
            checks: checks(op, stream),
            sizes: DeviceInts::or_none(gemm.sizes.as_ref()),
            scale_rows: DeviceInts::or_none(gemm.scale_rows.as_ref()),
        };
        let num_sms = gemm.max_sms.min(stream.info().num_sms);
        // SAFETY: the caller's promise, and the kernel clamps the groups' sizes.
        if unsafe { hopper::try_run(stream, params, gemm.fast_accumulation, num_sms)? } {
            return Ok(());
        }
        // Where groups share a matrix, each may add one partial tile along M.
        let matrices = problem.matrices();
        let m_tiles = matrices * problem.x.rows.div_ceil(TILE_MN) + problem.groups.saturating_sub(matrices);
        let blocks = grid_stride_blocks(m_tiles * problem.w.rows.div_ceil(TILE_MN), 1).min(8 * num_sms);
        let kernel =
            GemmKernel { x_type: Some(problem.x.codes.element_type), w_type: Some(problem.w.codes.element_type) };
        // SAFETY: the caller's promise. The kernel clamps the groups' sizes, and checks the index of each micro scale.
        unsafe { stream.launch(kernel.gemm(), blocks, &params) }
    })
}
