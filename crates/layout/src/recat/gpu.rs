//! Launches `recat.cu`.

use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{Result, Tensor, View};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::DeviceInts;
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{Ints, Operator};

const THREADS: u32 = 256;
/// The bytes of the result that a thread fills at a time.
const VECTOR_BYTES: usize = 16;

#[derive(Kernel)]
#[kernel(file = "recat.cu", constants(THREADS, VECTOR_BYTES))]
#[entry(recat_columns(RecatParams), threads = THREADS)]
struct RecatKernel;

#[repr(C)]
#[derive(DeviceType)]
struct RecatParams {
    checks: Checks,
    widths: DeviceInts,
    starts: DeviceInts,
    from: *const u8,
    to: *mut u8,
    rows: usize,
    width: usize,
    element_bytes: u32,
}

pub(super) fn run(
    op: &Operator<'_>,
    matrix: View<'_>,
    widths: &Ints<'_>,
    starts: &Ints<'_>,
    to: &Tensor,
) -> Result<()> {
    Stream::run(op, |stream| {
        let params = RecatParams {
            checks: checks(op, stream),
            widths: widths.device(),
            starts: starts.device(),
            from: matrix.as_ptr(),
            to: to.data(),
            rows: matrix.shape()[0],
            width: matrix.shape()[1],
            element_bytes: matrix.dtype().size() as u32,
        };
        let blocks = grid_stride_blocks(matrix.len() * matrix.dtype().size(), THREADS as usize * VECTOR_BYTES);
        // SAFETY: the result has the matrix's elements, there is a block if there is an element, and the kernel
        // clamps each read into the matrix.
        unsafe { stream.launch(RecatKernel.recat_columns(), blocks, &params) }
    })
}
