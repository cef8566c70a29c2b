//! Launches `linear.cu`.

use super::Sizes;
use crate::kernels::LINEAR;
use crate::launch::launch;
use fbgemm_core::{DType, Result, Tensor, View};
use fbgemm_segments::Operator;

/// A block's tile, as in `linear.cu`.
const HEIGHT: usize = 128;
const WIDTH: usize = 64;

#[repr(C)]
struct Params {
    inputs: [*const u8; 3],
    result: *mut u8,
    sizes: [usize; 4],
}

pub(super) fn run(op: &Operator<'_>, tensors: [View<'_>; 3], sizes: Sizes, result: &Tensor) -> Result<()> {
    let Sizes { samples, groups, terms, columns, dtype } = sizes;
    let entry = match dtype {
        DType::F16 => "linear_f16",
        DType::BF16 => "linear_bf16",
        _ => "linear_f32",
    };
    let params = Params {
        inputs: tensors.map(|view| view.as_ptr()),
        result: result.data(),
        sizes: [samples, groups, terms, columns],
    };
    // SAFETY: the tensors have these sizes and the entry's type.
    unsafe { launch(op, &LINEAR, entry, groups * samples.div_ceil(HEIGHT) * columns.div_ceil(WIDTH), |_| params) }
}
