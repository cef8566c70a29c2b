//! Launches `dequantize.cu`.

use super::Operand;
use crate::device::DeviceLayout;
use crate::layout::Layout;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::Result;
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Ints, Operator};

const THREADS: usize = 256;
const ROWS_IN_FLIGHT: usize = 2;
/// The lengths are not known here, so there are about this many blocks, some of which find nothing to do.
const BLOCKS: usize = 1 << 13;

#[derive(Kernel)]
#[kernel(file = "dequantize.cu", constants(THREADS, ROWS_IN_FLIGHT))]
#[entry(dequantize_cache(DequantizeParams), threads = THREADS)]
struct DequantizeKernel;

#[repr(C)]
#[derive(DeviceType)]
struct DequantizeParams {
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
    let rows_per_pass = THREADS / (layout.head_dim / 8) * ROWS_IN_FLIGHT;
    let blocks_for_capacity = (layout.capacity * layout.kv_heads).div_ceil(rows_per_pass);
    let blocks_per_sequence = blocks_for_capacity.min(BLOCKS / layout.sequences.max(1)).max(1);
    let operands = operands.each_ref();
    Stream::run(op, |stream| {
        let params = DequantizeParams {
            checks: checks(op, stream),
            layout: layout.device(),
            lengths: lengths.device(),
            rows: operands.map(|operand| operand.rows.view().as_ptr()),
            scales: operands
                .map(|operand| operand.scales.as_ref().map_or(std::ptr::null(), |scales| scales.view().as_ptr())),
            results: operands.map(|operand| operand.result.data()),
            blocks_per_sequence: blocks_per_sequence as u32,
        };
        let blocks = grid_stride_blocks(layout.sequences * blocks_per_sequence, 1);
        // SAFETY: the tensors are contiguous and fit the layout, and the kernel checks each length and page.
        unsafe { stream.launch(DequantizeKernel.dequantize_cache(), blocks, &params) }
    })
}
