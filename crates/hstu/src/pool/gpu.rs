//! Launches `pool.cu`.

use super::{Job, PoolOperands};
use crate::rows::MAX_DIM;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::check::gpu::{Checks, checks};
use fbgemm_segments::{DeviceInts, Operator};

const THREADS: usize = 128;
/// The elements of a row that a lane holds.
const LANE_ELEMENTS: u32 = 8;
/// The most tokens that a block reads, in about 16 microseconds.
const PIECE: usize = 512;

#[derive(Kernel)]
#[kernel(file = "pool.cu", constants(THREADS, LANE_ELEMENTS, PIECE))]
#[entry(pool_forward(PoolParams), threads = THREADS)]
#[entry(pool_backward(PoolParams), threads = THREADS)]
struct PoolKernel {
    #[constant(tested = [DType::BF16])]
    dtype: Option<DType>,
    /// Those that share a row.
    #[constant(tested = [16], general = 32)]
    lanes: u32,
    #[constant(tested = [true])]
    aligned: Option<bool>,
    /// Whether the keys are the values too.
    tied: Option<bool>,
}

/// The sums over one piece of a long sequence.
#[repr(C, align(16))]
#[derive(DeviceType)]
struct PoolPartial {
    elements: [f32; MAX_DIM],
    maximum: f32,
    sum: f32,
    /// Or all ones, if no piece starts in this window.
    sequence: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct PoolParams {
    checks: Checks,
    offsets: DeviceInts,
    operands: PoolOperands,
    /// For each window of `PIECE` tokens, and each head.
    partials: *mut PoolPartial,
    windows: u32,
    is_helping: bool,
    aligned: bool,
}

/// The forward pass, or the backward pass if the operands have an output gradient.
pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let operands = job.operands;
    // The gradients that it writes are new, and have the inputs' dims.
    let inputs = [operands.queries, operands.keys, operands.values, operands.output, operands.output_gradient];
    let aligned = inputs.iter().all(|rows| rows.is_aligned(operands.dtype) && rows.dim.is_multiple_of(LANE_ELEMENTS));
    let kernel = PoolKernel {
        dtype: Some(operands.dtype),
        lanes: operands.keys.dim.max(operands.values.dim).div_ceil(LANE_ELEMENTS).next_power_of_two().max(4),
        aligned: Some(aligned),
        tied: Some(operands.tied),
    };
    let entry = || if operands.is_backward() { kernel.pool_backward() } else { kernel.pool_forward() };
    let sequences = operands.queries.tokens as usize;
    let tokens = operands.keys.tokens as usize;
    let heads = operands.heads as usize;
    let windows = if tokens > PIECE && sequences > 0 { tokens.div_ceil(PIECE) } else { 0 };
    Stream::run(op, |stream| {
        // SAFETY: only the kernel sees the partials, and reads only what the helping launch has written. It clamps the
        // offsets to the keys. Even bad ones reach every row between the first and the last, and it zeroes the others.
        // The second launch needs only the partials of the first, for which it waits, and the first follows all earlier work.
        unsafe {
            let partials =
                (windows > 0).then(|| stream.scratch(windows * heads * size_of::<PoolPartial>())).transpose()?;
            let mut params = PoolParams {
                checks: checks(op, stream),
                offsets: job.offsets.device(),
                operands,
                partials: partials.as_ref().map_or(std::ptr::null_mut(), Tensor::data),
                windows: windows as u32,
                is_helping: windows > 0,
                aligned,
            };
            let blocks = grid_stride_blocks(sequences * heads, 1);
            if !params.is_helping {
                return stream.launch(entry(), blocks, &params);
            }
            stream.launch(entry(), grid_stride_blocks(windows * heads, 1), &params)?;
            params.is_helping = false;
            stream.launch_pdl(entry(), blocks, 0, &params)
        }
    })
}
