//! Packing 4-bit integers, and putting them in the order in which Hopper's tensor cores take them.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::formats::{ElementType, PACKED_DTYPES};
use fbgemm_core::internal::on_device;
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_segments::Operator;

#[repr(u32)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
enum Transform {
    Pack,
    Shuffle,
    MakeTables,
}

#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct ShuffleParams {
    from: *const u8,
    to: *mut u8,
    /// Of the result.
    bytes: usize,
    /// The extents of one matrix of shuffled codes, and their type.
    n: usize,
    k: usize,
    element_type: ElementType,
    transform: Transform,
}

/// # Safety
/// `shape` must be the one that the transform makes of `from`, whose elements must be bytes.
unsafe fn apply(
    op: &Operator<'_>,
    transform: Transform,
    from: View<'_>,
    shape: &[usize],
    element_type: ElementType,
) -> Result<Tensor> {
    let from = Dense::new(op, from)?;
    let &[n, row_bytes] = shape.last_chunk().unwrap_or(&[0, 0]);
    // SAFETY: both back ends write every byte.
    let result = unsafe { op.uninit(from.view().dtype(), shape)? };
    let params = ShuffleParams {
        from: from.view().as_ptr(),
        to: result.data(),
        bytes: result.view().len(),
        n,
        k: 2 * row_bytes,
        element_type,
        transform,
    };
    // SAFETY: the caller's promise.
    unsafe { on_device!(run(op, &params))? };
    Ok(result)
}

/// Makes one byte of the low nibbles of each two neighbours along the last axis, with the first in its low nibble.
///
/// # Errors
/// Unless the codes are I8 or U8, and their width is even.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_genai_quantize::pack_int4;
///
/// let context = Context::cpu();
/// assert_eq!(pack_int4(&context, &[1i8, -1, 2, 3])?.view().as_bytes()?, [0xF1, 0x32]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
pub fn pack_int4<'a>(context: &Context, codes: impl Into<View<'a>>) -> Result<Tensor> {
    let codes = codes.into();
    Operator::run(context, "pack_int4", |op| {
        validate::device("codes", &codes, op)?;
        validate::dtype("codes", &codes, &[DType::I8, DType::U8])?;
        let shape = codes.shape();
        let Some((width, leading)) = shape.split_last().filter(|(width, _)| width.is_multiple_of(2)) else {
            let sentence = format_args!("`codes` must have an even number of columns, but has shape {shape:?}");
            return Err(Error::bad_argument("codes", sentence));
        };
        // SAFETY: packing halves the width.
        unsafe { apply(op, Transform::Pack, codes, &[leading, &[width / 2]].concat(), ElementType::Int4) }
    })
}

/// What [`shuffle_int4`] gives.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shuffled {
    /// The codes, in the shape that they had.
    pub codes: Tensor,
    /// Their scales.
    pub scales: Tensor,
}

/// The codes and scales of a [`Matrix::int4`](crate::Matrix::int4), or of a batch of them, as
/// [`Matrix::shuffled_int4`](crate::Matrix::shuffled_int4) takes them. This is FBGEMM's stored format.
///
/// E4M3 scales prepare the matrix for FP8 inputs: each becomes a lookup table of its multiples, so that their shape is
/// `[groups, 8, rows]`. Other scales prepare it for BF16 inputs, and stay as they are.
///
/// # Errors
/// Unless the rows are a multiple of 16, and the columns of 16 for BF16 or of 32 for FP8.
///
/// ```
/// use fbgemm_core::{Context, DType, View};
/// use fbgemm_genai_quantize::{Matrix, Product, pack_int4, shuffle_int4};
///
/// let context = Context::cpu();
/// let codes = pack_int4(&context, View::from(&[3i8; 256]).reshape(&[16, 16])?)?;
/// let ones = [fbgemm_core::bf16::ONE; 16];
/// let ones = View::from(&ones).reshape(&[1, 16])?;
/// let shuffled = shuffle_int4(&context, &codes, ones)?;
/// let w = Matrix::shuffled_int4(&shuffled.codes, &shuffled.scales, None);
/// assert_eq!(context.to_vec::<f32>(&Product::new(Matrix::new(ones), w).run_as(&context, DType::F32)?)?, [48.0; 16]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "preshuffle_i4")]
pub fn shuffle_int4<'a>(
    context: &Context,
    codes: impl Into<View<'a>>,
    scales: impl Into<View<'a>>,
) -> Result<Shuffled> {
    let codes = codes.into();
    let scales = scales.into();
    Operator::run(context, "shuffle_int4", |op| {
        validate::device("codes", &codes, op)?;
        validate::device("scales", &scales, op)?;
        validate::dtype("codes", &codes, PACKED_DTYPES)?;
        validate::dtype("scales", &scales, &[DType::F8E4M3, DType::BF16, DType::F16, DType::F32])?;
        let element_type = ElementType::shuffled_for(scales.dtype());
        let Some(&[n, row_bytes]) = codes.shape().last_chunk() else {
            return Err(Error::invalid("codes", "a matrix", format_args!("of shape {:?}", codes.shape())));
        };
        element_type.check_shuffled_tiles("codes", codes.shape(), n, row_bytes)?;
        let Some((_, leading)) = scales.shape().split_last().filter(|(last, _)| **last == n) else {
            let sentence =
                format_args!("`scales` must have a column for each of {n} rows, but has shape {:?}", scales.shape());
            return Err(Error::bad_argument("scales", sentence));
        };
        let scales = if element_type == ElementType::Int4ForFp8 {
            // SAFETY: each scale is a byte, and becomes eight.
            unsafe { apply(op, Transform::MakeTables, scales, &[leading, &[8, n]].concat(), element_type)? }
        } else {
            op.copy(scales)?
        };
        // SAFETY: shuffling keeps the shape, which is made of whole tiles.
        let codes = unsafe { apply(op, Transform::Shuffle, codes, codes.shape(), element_type)? };
        Ok(Shuffled { codes, scales })
    })
}
