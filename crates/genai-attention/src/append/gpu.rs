//! Launches `append.cu`.

use super::{Job, K, Q};
use crate::device::{DevicePlaces, DeviceWriter};
use crate::layout::MAX_HEAD_DIM;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result};
use fbgemm_gpu::{Stream, grid_stride_blocks};
use fbgemm_segments::Operator;
use std::f64::consts::TAU;

const THREADS: usize = 128;
/// The threads that fill a large GPU. Only beyond these does a group of lanes take several heads.
const THREADS_TO_FILL: usize = 1 << 18;

#[derive(Kernel)]
#[kernel(file = "append.cu", constants(THREADS, Q, K))]
#[entry(append_tokens(AppendParams), threads = THREADS)]
struct AppendKernel;

/// The queries, the keys or the values. Strides count elements.
#[repr(C)]
#[derive(DeviceType)]
struct Operand {
    from: *const u8,
    to: *mut u8,
    token_stride: usize,
    head_stride: usize,
}

#[repr(C)]
#[derive(DeviceType)]
struct AppendParams {
    writer: DeviceWriter,
    places: DevicePlaces,
    qkv: [Operand; 3],
    /// Floats, which the kernel updates by compare-and-swap.
    amax: *mut u32,
    /// In 2^-64 turns per position.
    frequencies: [u64; MAX_HEAD_DIM / 2],
    decays: [f32; MAX_HEAD_DIM / 2],
    offset: f64,
    query_heads: u32,
    /// Of a token in this call: its queries, and perhaps its keys and values.
    heads: u32,
    heads_per_group: u32,
    group_lanes: u32,
    dtype: DType,
    rotates: u32,
    normalizes: u32,
}

/// # Safety
/// The job's pointers must be live on the operator's GPU, and nothing else may use what it writes.
pub(super) unsafe fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let tokens = job.places.tokens();
    let heads = job.heads();
    let group_lanes = (job.writer.layout.head_dim / 8).next_power_of_two();
    let heads_per_group = (tokens * heads * group_lanes / THREADS_TO_FILL).clamp(1, 8);
    let operand = |qkv: usize| {
        let input = job.inputs.get(qkv).unwrap_or(&job.inputs[Q]).view();
        let strides = input.strides();
        Operand { from: input.as_ptr(), to: job.outputs[qkv].at(0), token_stride: strides[0], head_stride: strides[1] }
    };
    Stream::run(op, |stream| {
        let mut params = AppendParams {
            writer: job.writer.device(),
            places: job.places.device(op, stream),
            qkv: std::array::from_fn(operand),
            amax: job.amax.at(0).cast(),
            frequencies: [0; _],
            decays: [0.0; _],
            offset: 0.0,
            query_heads: job.query_heads() as u32,
            heads: heads as u32,
            heads_per_group: heads_per_group as u32,
            group_lanes: group_lanes as u32,
            dtype: job.inputs[Q].view().dtype(),
            rotates: job.rope.is_some().into(),
            normalizes: job.normalize.into(),
        };
        if let Some(rope) = &job.rope {
            for (fixed_point, radians) in params.frequencies.iter_mut().zip(&rope.frequencies) {
                *fixed_point = ((radians / TAU).fract() * 2f64.powi(64)) as u64;
            }
            for (narrowed, &decay) in params.decays.iter_mut().zip(&rope.decays) {
                *narrowed = decay as f32;
            }
            params.offset = rope.offset;
        }
        let blocks = grid_stride_blocks(tokens * heads.div_ceil(heads_per_group) * group_lanes, THREADS);
        // SAFETY: the caller's promise, and the kernel checks each token's sequence, position and page.
        unsafe { stream.launch(AppendKernel.append_tokens(), blocks, &params) }
    })
}
