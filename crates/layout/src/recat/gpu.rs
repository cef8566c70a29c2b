//! Launches `recat.cu`.

use fbgemm_core::{Result, Tensor, View};
use fbgemm_gpu::{FaultSink, Grid, Stream};
use fbgemm_segments::{DeviceInts, check};
use fbgemm_segments::{Ints, Operator};

#[repr(C)]
struct Params {
    checks: FaultSink,
    widths: DeviceInts,
    starts: DeviceInts,
    from: *const u8,
    to: *mut u8,
    rows: usize,
    width: usize,
    size: u32,
}

pub(super) fn run(
    op: &Operator<'_>,
    matrix: View<'_>,
    widths: &Ints<'_>,
    starts: &Ints<'_>,
    to: &Tensor,
) -> Result<()> {
    Stream::run(op, |stream| {
        let params = Params {
            checks: check::gpu::checks(op, stream),
            widths: widths.device(),
            starts: starts.device(),
            from: matrix.as_ptr(),
            to: to.data(),
            rows: matrix.shape()[0],
            width: matrix.shape()[1],
            size: matrix.dtype().size() as u32,
        };
        let grid = Grid::covering(matrix.len() * matrix.dtype().size(), 256 * 16, 256);
        // SAFETY: the result has the matrix's elements, there is a block if there is an element, and the kernel
        // clamps each read into the matrix.
        unsafe { stream.launch_untyped(crate::kernels::RECAT.general(), "recat_columns", grid, &params) }
    })
}
