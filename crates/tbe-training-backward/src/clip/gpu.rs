//! The launcher of `clip.cu`.

use super::Limit;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::{Context, DType, Result, Tensor, View};
use fbgemm_gpu::{Stream, grid_stride_blocks};

const THREADS: u32 = 256;

#[derive(Kernel)]
#[kernel(file = "clip.cu", constants(THREADS))]
#[entry(clip_gradient(ClipParams), threads = THREADS)]
struct ClipKernel;

#[repr(C)]
#[derive(DeviceType)]
struct ClipParams {
    from: *const u8,
    to: *mut u8,
    count: usize,
    limit: f32,
    dtype: DType,
    keeps_infinities: u32,
}

pub(super) fn run(context: &Context, from: View<'_>, to: &Tensor, limit: Limit) -> Result<()> {
    let params = ClipParams {
        from: from.as_ptr(),
        to: to.data(),
        count: from.len(),
        limit: limit.magnitude,
        dtype: from.dtype(),
        keeps_infinities: limit.keeps_infinities.into(),
    };
    let blocks = grid_stride_blocks(from.len(), 4 * THREADS as usize);
    // SAFETY: both tensors have `count` elements of this type.
    Stream::run(context, |stream| unsafe { stream.launch(ClipKernel.clip_gradient(), blocks, &params) })
}
