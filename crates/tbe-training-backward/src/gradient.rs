//! The gradient of the output, as kernels read it.

use crate::clip::Limit;
use fbgemm_core::internal::validate::Dense;
use fbgemm_core::{Context, DType, Result, View};

#[cfg(feature = "gpu")]
fbgemm_codegen::header!("gradient.cuh", types(GradientParams));

/// A gradient whose rows are contiguous, though there may be gaps between them, as in a slice of a wider tensor.
pub(crate) struct Gradient<'a> {
    values: Dense<'a>,
    params: GradientParams,
    dtype: DType,
}

/// Where its elements are.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(crate) struct GradientParams {
    pub(crate) data: *const u8,
    len: usize,
    /// Both are zero if there are no gaps. A stride of zero repeats one row.
    width: usize,
    pub(crate) stride: usize,
}

// SAFETY: the address is only read, while the gradient is borrowed.
unsafe impl Sync for GradientParams {}

impl<'a> Gradient<'a> {
    /// Copies the view only if it has to, or if there is a limit to clamp it to.
    pub(crate) fn new(context: &Context, view: View<'a>, limit: Option<Limit>) -> Result<Self> {
        let values = match limit {
            Some(limit) => Dense::Copied(crate::clip::clip(context, view, limit)?),
            None if matches!(view.strides(), [_, 1]) => Dense::Borrowed(view),
            None => Dense::new(context, view)?,
        };
        let view = values.view();
        let mut params = GradientParams { data: view.as_ptr(), len: view.len(), width: 0, stride: 0 };
        if !view.is_contiguous() {
            params.width = view.shape()[1];
            params.stride = view.strides()[0];
        }
        Ok(Self { dtype: view.dtype(), params, values })
    }

    #[cfg_attr(not(feature = "gpu"), allow(dead_code))]
    pub(crate) fn view(&self) -> View<'_> {
        self.values.view()
    }

    #[inline(always)]
    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    #[inline(always)]
    pub(crate) fn params(&self) -> GradientParams {
        self.params
    }
}

impl GradientParams {
    /// Where the `dim` elements lie that start at `start` of a contiguous gradient, if all of them exist.
    #[inline(always)]
    pub(crate) fn locate(&self, start: usize, dim: usize) -> Option<usize> {
        if start > self.len.checked_sub(dim)? {
            return None;
        }
        let Some(row) = start.checked_div(self.width) else { return Some(start) };
        let column = start % self.width;
        (column + dim <= self.width).then_some(row * self.stride + column)
    }
}
