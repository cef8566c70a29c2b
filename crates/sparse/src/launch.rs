//! What every launcher of this crate does.

use fbgemm_codegen::Template;
use fbgemm_core::Result;
use fbgemm_gpu::{FaultSink, Grid, Stream};
use fbgemm_segments::{Operator, check};

/// The threads of a block, in all of this crate's kernels.
pub(crate) const THREADS: usize = 256;

/// Launches a kernel that loops over `blocks` shares of work, with the parameter that `params` makes of its `Checks`.
///
/// # Safety
/// As for `Stream::launch`.
pub(crate) unsafe fn launch<P>(
    op: &Operator<'_>,
    family: &'static Template,
    entry: &str,
    blocks: usize,
    params: impl FnOnce(FaultSink) -> P,
) -> Result<()> {
    let grid = Grid::covering(blocks, 1, THREADS as u32);
    // SAFETY: the caller's promise.
    Stream::run(op, |stream| unsafe {
        stream.launch_untyped(family.general(), entry, grid, &params(check::gpu::checks(op, stream)))
    })
}
