//! Launches `dequantize.cu`.

use super::Operand;
use crate::kernels::DEQUANTIZE;
use crate::layout::{DeviceLayout, Layout};
use fbgemm_core::Result;
use fbgemm_gpu::{Grid, Stream};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Ints, Operator};

const THREADS: u32 = 256;
const ROWS_IN_FLIGHT: usize = 2;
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
    blocks_per_sequence: u32,
}

pub(super) fn run(
    op: &Operator<'_>,
    layout: &Layout<'_>,
    lengths: &Ints<'_>,
    operands: &[Operand<'_>; 2],
) -> Result<()> {
    let rows_per_pass = THREADS as usize / (layout.head_dim / 8) * ROWS_IN_FLIGHT;
    let blocks_for_capacity = (layout.capacity * layout.kv_heads).div_ceil(rows_per_pass);
    let blocks_per_sequence = blocks_for_capacity.min(BLOCKS / layout.sequences.max(1)).max(1);
    let operands = operands.each_ref();
    Stream::run(op, |stream| {
        let params = Params {
            checks: checks(op, stream),
            layout: layout.device(),
            lengths: lengths.device(),
            rows: operands.map(|operand| operand.rows.view().as_ptr()),
            scales: operands
                .map(|operand| operand.scales.as_ref().map_or(std::ptr::null(), |scales| scales.view().as_ptr())),
            results: operands.map(|operand| operand.result.data()),
            blocks_per_sequence: blocks_per_sequence as u32,
        };
        let grid = Grid::covering(layout.sequences * blocks_per_sequence, 1, THREADS);
        // SAFETY: the tensors are contiguous and fit the layout, and the kernel checks each length and page.
        unsafe { stream.launch_untyped(DEQUANTIZE.general(), "dequantize_cache", grid, &params) }
    })
}
