//! Addresses of the rows of keys, values or headers.

use crate::layout::{HEADER, Layout};
use fbgemm_core::{Result, Tensor, View};
use fbgemm_segments::Operator;

/// Strides count bytes. `data` is a multiple of 16. So are the strides if the rows' length is, and else they are
/// multiples of 4. `stride`, from one position to the next, is at least that length and below 2^26.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Rows {
    data: *const u8,
    /// From `data` to the end of the last row.
    size: usize,
    page_stride: usize,
    head_stride: usize,
    pub stride: usize,
}

// SAFETY: this stands for a shared borrow of plain numbers.
unsafe impl Sync for Rows {}

impl Rows {
    pub(super) const NONE: Self = Self { data: std::ptr::null(), size: 0, page_stride: 0, head_stride: 0, stride: 0 };

    /// The rows of keys or values, in place if their strides allow, and else in a copy that is added to `copies`.
    pub(super) fn new(
        op: &Operator<'_>,
        layout: &Layout<'_>,
        view: View<'_>,
        copies: &mut Vec<Tensor>,
    ) -> Result<Self> {
        let (shape, strides, bytes) = (view.shape(), view.strides(), layout.row_bytes);
        if !view.is_contiguous() && strides[3] == 1 && view.as_ptr().addr().is_multiple_of(16) {
            let unit = if bytes.is_multiple_of(16) { 16 } else { 4 };
            let [outer, stride, head_stride] =
                [0, 1, 2].map(|axis| if shape[axis] > 1 { strides[axis] * view.dtype().size() } else { 0 });
            let is_one_pool = shape[0] == 1 || outer == shape[1] * stride || shape[1] == layout.page_size;
            if (outer | stride | head_stride).is_multiple_of(unit) && (bytes..1 << 26).contains(&stride) && is_one_pool
            {
                let page_stride = if shape[1] == layout.page_size { outer } else { layout.page_size * stride };
                let size = (shape[0] - 1) * outer + (shape[1] - 1) * stride + (shape[2] - 1) * head_stride + bytes;
                return Ok(Self { data: view.as_ptr(), size, page_stride, head_stride, stride });
            }
        }
        Ok(Self::dense(layout, dense(op, view, 16, copies)?, bytes))
    }

    /// As [`Rows::new`], for headers that are apart.
    pub(super) fn headers(
        op: &Operator<'_>,
        layout: &Layout<'_>,
        view: View<'_>,
        copies: &mut Vec<Tensor>,
    ) -> Result<Self> {
        Ok(Self::dense(layout, dense(op, view, 16, copies)?, HEADER * layout.groups))
    }

    fn dense(layout: &Layout<'_>, data: *const u8, bytes: usize) -> Self {
        let stride = layout.heads * bytes;
        let page_stride = layout.page_size * stride;
        Self { data, size: layout.pages * page_stride, page_stride, head_stride: bytes, stride }
    }

    #[inline(always)]
    pub(super) fn at(&self, page: usize, offset: usize, head: usize) -> *const u8 {
        self.data.wrapping_add(page * self.page_stride + offset * self.stride + head * self.head_stride)
    }
}

/// Where the elements lie without gaps from a multiple of `alignment`: in place, or in a copy that is added to `copies`.
pub(super) fn dense(
    op: &Operator<'_>,
    view: View<'_>,
    alignment: usize,
    copies: &mut Vec<Tensor>,
) -> Result<*const u8> {
    if view.is_contiguous() && view.as_ptr().addr().is_multiple_of(alignment) {
        return Ok(view.as_ptr());
    }
    let copy = op.copy(view)?;
    let data = copy.view().as_ptr();
    copies.push(copy);
    Ok(data)
}
