//! What every launcher of this crate does.

use fbgemm_codegen::Entry;
use fbgemm_core::Result;
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::Operator;
use fbgemm_segments::check::gpu::{Checks, checks};

/// The block size of this crate's kernels.
pub(crate) const THREADS: usize = 256;

/// Launches a grid-stride kernel over `blocks` blocks' worth of work, with the parameter that `params` builds.
///
/// # Safety
/// As for `Stream::launch`.
pub(crate) unsafe fn launch<P>(
    op: &Operator<'_>,
    entry: Entry<P>,
    blocks: usize,
    params: impl FnOnce(Checks) -> P,
) -> Result<()> {
    // SAFETY: the caller's promise.
    Stream::run(op, |stream| unsafe {
        stream.launch(entry, grid_stride_blocks(blocks, 1), &params(checks(op, stream)))
    })
}
