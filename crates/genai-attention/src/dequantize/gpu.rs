//! Launches `dequantize.cu`.

use super::Part;
use crate::kernels::DEQUANTIZE;
use crate::layout::{DeviceLayout, Layout};
use fbgemm_core::Result;
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Ints, Operator};

const THREADS: u32 = 256;
const IN_FLIGHT: usize = 2;
/// The lengths are not known here, so there are about this many blocks, some of which find nothing to do.
const BLOCKS: usize = 1 << 13;

#[repr(C)]
struct Params {
    checks: Checks,
    layout: DeviceLayout,
    lengths: DeviceInts,
    rows: [*const u8; 2],
    scales: [*const u8; 2],
    results: [*mut u8; 2],
    splits: u32,
}

pub(super) fn run(op: &Operator<'_>, layout: &Layout<'_>, lengths: &Ints<'_>, parts: &[Part<'_>; 2]) -> Result<()> {
    let most = (layout.capacity * layout.heads).div_ceil(THREADS as usize / (layout.width / 8) * IN_FLIGHT);
    let splits = most.min(BLOCKS / layout.sequences.max(1)).max(1);
    let parts = parts.each_ref();
    Stream::run(op, |stream| {
        let params = Params {
            checks: checks(op, stream),
            layout: layout.device(),
            lengths: lengths.device(),
            rows: parts.map(|part| part.rows.view().as_ptr()),
            scales: parts.map(|part| part.scales.as_ref().map_or(std::ptr::null(), |scales| scales.view().as_ptr())),
            results: parts.map(|part| part.result.data()),
            splits: splits as u32,
        };
        let grid = Grid::covering(layout.sequences * splits, 1, THREADS);
        // SAFETY: the tensors are contiguous and fit the layout, and the kernel checks each length and page.
        unsafe { stream.launch_untyped(DEQUANTIZE.general(), "dequantize_cache", grid, &params) }
    })
}
