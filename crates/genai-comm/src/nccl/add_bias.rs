//! Launches `add_bias.cu`.

use crate::arguments::Bias;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{DType, Result, ViewMut};
use fbgemm_gpu::{Stream, grid_stride_blocks};

const THREADS: usize = 256;
const VECTOR_LEN: usize = 8;

/// It has no variants, so that a communicator can load it before its ranks start to wait for each other.
#[derive(Kernel)]
#[kernel(file = "add_bias.cu", constants(THREADS, VECTOR_LEN))]
#[entry(add_bias(AddBiasParams), threads = THREADS)]
pub(super) struct AddBiasKernel;

#[repr(C)]
#[derive(DeviceType)]
struct AddBiasParams {
    sums: *mut u8,
    len: usize,
    bias: Bias,
    dtype: DType,
}

/// # Safety
/// Both must be on the stream's GPU, with one type: F32, F16 or BF16.
pub(super) unsafe fn add_bias(stream: &Stream<'_>, sums: &mut ViewMut<'_>, bias: Bias) -> Result<()> {
    let len = sums.view().len();
    let params = AddBiasParams { sums: sums.as_mut_ptr(), len, bias, dtype: sums.view().dtype() };
    // SAFETY: the caller's promise, and the kernel wraps round at the bias's end.
    unsafe { stream.launch(AddBiasKernel.add_bias(), grid_stride_blocks(len, VECTOR_LEN * THREADS), &params) }
}
