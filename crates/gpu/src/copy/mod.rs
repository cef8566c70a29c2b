//! Strided copies and small uploads.

use crate::{Stream, grid_stride_blocks};
use bytemuck::Pod;
use fbgemm_codegen::{DeviceType, Kernel};
use fbgemm_core::internal::backend::MAX_RANK;
use fbgemm_core::{DType, Result, Tensor, View};

const THREADS: u32 = 256;
/// What fits in the 4 KiB that every GPU allows for parameters.
const WORDS: usize = 1020;

#[derive(Kernel)]
#[kernel(file = "copy.cu", constants(THREADS, MAX_RANK))]
#[entry(pack_strided(Pack), threads = THREADS)]
#[entry(write_words(Write), threads = THREADS)]
struct CopyKernel;

#[repr(C)]
#[derive(DeviceType)]
struct Pack {
    from: *const u8,
    to: *mut u8,
    count: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
    rank: u32,
    size: u32,
}

#[repr(C)]
#[derive(DeviceType)]
struct Write {
    to: *mut u32,
    count: u32,
    words: [u32; WORDS],
}

/// # Safety
/// `from` must be on the stream's device, and `to` must have room for it there.
pub(crate) unsafe fn pack(stream: &Stream<'_>, from: View<'_>, to: *mut u8) -> Result<()> {
    let padded = |values: &[usize]| std::array::from_fn(|axis| values.get(axis).copied().unwrap_or(1));
    let params = Pack {
        from: from.as_ptr(),
        to,
        count: from.len(),
        shape: padded(from.shape()),
        strides: padded(from.strides()),
        rank: from.shape().len() as u32,
        size: from.dtype().size() as u32,
    };
    let blocks = grid_stride_blocks(from.len(), 4 * THREADS as usize);
    // SAFETY: the kernel reads by the view's own strides and writes `count` elements.
    unsafe { stream.launch(CopyKernel.pack_strided(), blocks, &params) }
}

impl Stream<'_> {
    /// A device copy of a small table of whole words, made without waiting and safe under graph capture.
    pub fn upload<T: Pod>(&self, table: &[T]) -> Result<Tensor> {
        self.upload_as(table, DType::U8, &[size_of_val(table)])
    }

    /// As [`Stream::upload`], with this type and shape, which must come to the table's bytes.
    pub fn upload_as<T: Pod>(&self, table: &[T], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        // SAFETY: every word is written below.
        let copy = unsafe { self.context().uninit(dtype, shape)? };
        assert_eq!(copy.view().len() * dtype.size(), size_of_val(table), "the shape must fit the table");
        // SAFETY: the tensor has the table's size.
        unsafe { self.upload_to(copy.data(), table)? };
        Ok(copy)
    }

    /// As [`Stream::upload`], into the caller's memory.
    ///
    /// # Safety
    /// `to` must be aligned, and have room for the table on this device.
    pub unsafe fn upload_to<T: Pod>(&self, to: *mut T, table: &[T]) -> Result<()> {
        let words: &[u32] = bytemuck::cast_slice(table);
        for (i, chunk) in words.chunks(WORDS).enumerate() {
            let mut params =
                Write { to: to.cast::<u32>().wrapping_add(i * WORDS), count: chunk.len() as u32, words: [0; WORDS] };
            params.words[..chunk.len()].copy_from_slice(chunk);
            // SAFETY: the caller's promise.
            unsafe {
                self.launch(CopyKernel.write_words(), grid_stride_blocks(chunk.len(), THREADS as usize), &params)?
            };
        }
        Ok(())
    }
}
