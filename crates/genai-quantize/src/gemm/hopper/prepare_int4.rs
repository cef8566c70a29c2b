//! Launches `prepare_int4.cu`.

use crate::formats::ElementType;
use crate::gemm::problem::{Operand, Problem, Strided, Strides};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_gpu::{Stream, grid_stride_blocks};

const THREADS: u32 = 256;
/// The K-tiles whose zero points one further step applies: the K of a wgmma in BF16.
pub(super) const SUMS_PER_STEP: usize = 16;
/// The bytes that a step takes of a row of `x`, and of `w`.
const X_STEP: usize = 128;
const W_STEP: usize = 64;

#[derive(Kernel)]
#[kernel(file = "prepare_int4.cu", hopper_only, constants(THREADS, SUMS_PER_STEP))]
#[entry(prepare_int4(PrepareInt4Params), threads = THREADS)]
struct PrepareInt4Kernel;

#[repr(C)]
#[derive(DeviceType)]
struct PrepareInt4Params {
    x: Operand,
    w: Operand,
    new_x: *mut u8,
    new_zeros: *mut u8,
    /// What the threads share out.
    x_items: usize,
    zero_items: usize,
    k_tiles: u32,
    further_steps: u32,
}

/// The steps that follow those along K.
pub(super) fn further_steps(k: usize) -> usize {
    (k / X_STEP).div_ceil(SUMS_PER_STEP)
}

/// Whether the kernel can read these codes of `x`.
pub(super) fn can_read(x: &Strided) -> bool {
    x.strides.k == 1 && (x.data.addr() | x.strides.row | x.strides.group).is_multiple_of(8)
}

pub(super) fn can_run(stream: &Stream<'_>) -> bool {
    stream.can_run(PrepareInt4Kernel.variant())
}

/// Replaces the codes of `x` and the zero points of `w` by rows of bytes, which lie in the tensor that is returned.
///
/// # Safety
/// The problem must describe live memory on the stream's GPU, and be of the form `E4m3ByInt4`.
pub(super) unsafe fn run(stream: &Stream<'_>, problem: &mut Problem) -> Result<Tensor> {
    let Problem { x, w, k, groups, .. } = *problem;
    let further_steps = further_steps(k);
    let x_rows = problem.matrices() * x.rows;
    let x_pitch = k + further_steps * X_STEP;
    let zeros_pitch = further_steps * W_STEP;
    // SAFETY: the kernel writes every byte.
    let prepared = unsafe { stream.context().uninit(DType::U8, &[x_rows * x_pitch + groups * w.rows * zeros_pitch])? };
    let params = PrepareInt4Params {
        x,
        w,
        new_x: prepared.data(),
        new_zeros: prepared.data::<u8>().wrapping_add(x_rows * x_pitch),
        x_items: x_rows * further_steps * SUMS_PER_STEP * 4,
        zero_items: groups * further_steps * w.rows,
        k_tiles: (k / X_STEP) as u32,
        further_steps: further_steps as u32,
    };
    let blocks = grid_stride_blocks(params.x_items + params.zero_items, THREADS as usize);
    // SAFETY: the caller's promise, and the kernel waits before it reads.
    unsafe { stream.launch_pdl(PrepareInt4Kernel.prepare_int4(), blocks, 0, &params)? };
    let rows_of_bytes = |data: *mut u8, rows: usize, pitch: usize| Strided {
        data,
        strides: Strides { group: rows * pitch, row: pitch, k: 1 },
        element_type: ElementType::E4M3,
    };
    problem.x.codes = rows_of_bytes(params.new_x, x.rows, x_pitch);
    problem.w.zeros = rows_of_bytes(params.new_zeros, w.rows, zeros_pitch);
    Ok(prepared)
}
