//! Launches `linear.cu`.

use super::{Operands, Sizes};
use crate::launch::{THREADS, launch};
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_segments::Operator;

const TILE_M: usize = 128;
const TILE_N: usize = 64;

#[derive(Kernel)]
#[kernel(file = "linear.cu", constants(THREADS, TILE_M, TILE_N))]
#[entry(linear_f32(LinearParams), threads = THREADS)]
#[entry(linear_f16(LinearParams), threads = THREADS)]
#[entry(linear_bf16(LinearParams), threads = THREADS)]
struct LinearKernel;

#[repr(C)]
#[derive(DeviceType)]
struct LinearParams {
    input: *const u8,
    weights: *const u8,
    bias: *const u8,
    result: *mut u8,
    samples: usize,
    groups: usize,
    terms: usize,
    columns: usize,
}

pub(super) fn run(op: &Operator<'_>, operands: Operands<'_>, sizes: Sizes, result: &Tensor) -> Result<()> {
    let Sizes { samples, groups, terms, columns, dtype } = sizes;
    let entry = match dtype {
        DType::F16 => LinearKernel.linear_f16(),
        DType::BF16 => LinearKernel.linear_bf16(),
        _ => LinearKernel.linear_f32(),
    };
    let params = LinearParams {
        input: operands.input.as_ptr(),
        weights: operands.weights.as_ptr(),
        bias: operands.bias.as_ptr(),
        result: result.data(),
        samples,
        groups,
        terms,
        columns,
    };
    let tiles = groups * samples.div_ceil(TILE_M) * columns.div_ceil(TILE_N);
    // SAFETY: the tensors have these sizes and the entry's type.
    unsafe { launch(op, entry, tiles, |_| params) }
}
