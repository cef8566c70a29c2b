//! Tensors of shape `[tokens, heads, dim]` whose last axis is contiguous.

use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use std::ops::Range;

/// The most tokens of a call. A position plus a window then fits an `i32`.
pub(crate) const MAX_TOKENS: usize = (1 << 30) - (1 << 12);
pub(crate) const MAX_DIM: usize = 256;

#[cfg(feature = "gpu")]
fbgemm_codegen::header!("rows.cuh", types(Rows));

/// Where such a tensor lies. Pitches count bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(crate) struct Rows {
    pub data: *mut u8,
    pub token_pitch: usize,
    pub head_pitch: usize,
    pub tokens: u32,
    pub dim: u32,
}

impl Rows {
    pub const NONE: Self = Self { data: std::ptr::null_mut(), token_pitch: 0, head_pitch: 0, tokens: 0, dim: 0 };

    /// The last three axes of a view that has passed [`extents`].
    pub fn of(view: &View<'_>) -> Self {
        let first = view.shape().len() - 3;
        let shape = &view.shape()[first..];
        let strides = &view.strides()[first..];
        // The stride of an axis of one element can be anything.
        let head_stride = if shape[1] > 1 { strides[1] } else { shape[2] };
        let token_stride = if shape[0] > 1 { strides[0] } else { shape[1] * head_stride };
        Self {
            data: view.as_ptr().cast_mut(),
            token_pitch: token_stride * view.dtype().size(),
            head_pitch: head_stride * view.dtype().size(),
            tokens: shape[0] as u32,
            dim: shape[2] as u32,
        }
    }

    /// The address of a head's row.
    pub fn at(&self, token: usize, head: usize) -> *mut u8 {
        self.data.wrapping_add(token * self.token_pitch + head * self.head_pitch)
    }

    /// # Safety
    /// The tensor must be on the CPU, have these tokens and heads, and be the caller's alone to write.
    pub unsafe fn zero(&self, dtype: DType, heads: usize, tokens: Range<usize>) {
        for token in tokens {
            for head in 0..heads {
                // SAFETY: the caller's promise.
                unsafe { self.at(token, head).write_bytes(0, self.dim as usize * dtype.size()) };
            }
        }
    }

    /// Whether every row starts and ends on a multiple of 16 bytes.
    #[cfg(feature = "gpu")]
    pub fn is_aligned(&self, dtype: DType) -> bool {
        (self.data.addr() | self.token_pitch | self.head_pitch | (self.dim as usize * dtype.size())).is_multiple_of(16)
    }
}

/// The tokens, heads and dim of a floating-point input.
pub(crate) fn extents(context: &Context, name: &str, view: &View<'_>) -> Result<[usize; 3]> {
    validate::device(name, view, context)?;
    validate::dtype(name, view, validate::FLOATS)?;
    let [tokens, heads, dim] = validate::axes(name, view)?;
    if tokens > MAX_TOKENS || heads >= 1 << 16 || !(1..=MAX_DIM).contains(&dim) {
        let expected = format_args!("of at most {MAX_TOKENS} tokens and 65535 heads, of 1 to {MAX_DIM} elements each");
        return Err(Error::invalid(name, expected, format_args!("of shape {:?}", view.shape())));
    }
    Ok([tokens, heads, dim])
}

/// An error unless the view is on the context's device, with this type and shape.
pub(crate) fn require(context: &Context, name: &str, view: &View<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
    validate::device(name, view, context)?;
    validate::dtype(name, view, &[dtype])?;
    validate::shape(name, view, shape)
}

/// The factor of the scores.
pub(crate) fn alpha(given: Option<f32>, dim: usize) -> Result<f32> {
    let alpha = given.unwrap_or_else(|| (dim as f32).sqrt().recip());
    if alpha.is_finite() { Ok(alpha) } else { Err(Error::invalid("alpha", "finite", alpha)) }
}

pub(crate) fn has_contiguous_rows(view: &View<'_>) -> bool {
    view.is_empty() || view.shape().last() == Some(&1) || view.strides().last() == Some(&1)
}

/// Owns the copies that a call makes of inputs whose last axis has gaps.
#[derive(Default)]
pub(crate) struct Copies(Vec<Tensor>);

impl Copies {
    /// The view itself, or one of a copy that lasts as long as `self`.
    pub fn with_contiguous_rows<'a>(&'a mut self, context: &Context, view: View<'a>) -> Result<View<'a>> {
        if has_contiguous_rows(&view) {
            return Ok(view);
        }
        self.0.push(context.copy(view)?);
        Ok(self.0[self.0.len() - 1].view())
    }

    pub fn rows(&mut self, context: &Context, view: View<'_>) -> Result<Rows> {
        Ok(Rows::of(&self.with_contiguous_rows(context, view)?))
    }
}
