//! Addresses of the rows of keys, values or headers.

use crate::layout::Layout;
use fbgemm_core::{Result, Tensor, View};
use fbgemm_segments::Operator;

/// Strides count bytes, and `data` holds multiples of 16. So are the strides if the rows' length is, and else they are
/// multiples of 4. `stride`, from one position to the next, is at least that length and below 2^26.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(super) struct Rows {
    /// Of keys, and of values.
    data: [*const u8; 2],
    /// From either to the end of its last row.
    size: usize,
    page_stride: usize,
    head_stride: usize,
    pub stride: usize,
}

impl Rows {
    pub(super) const NONE: Self =
        Self { data: [std::ptr::null(); 2], size: 0, page_stride: 0, head_stride: 0, stride: 0 };

    /// Keys and values, in place if their strides allow, and else in copies that are added to `copies`.
    pub(super) fn new(
        op: &Operator<'_>,
        layout: &Layout<'_>,
        views: [View<'_>; 2],
        copies: &mut Vec<Tensor>,
    ) -> Result<Self> {
        match Self::strided(layout, views) {
            Some(rows) => Ok(rows),
            None => Self::dense(op, layout, views, layout.row_bytes, copies),
        }
    }

    /// The rows in place, if they have gaps that the kernel can step over.
    fn strided(layout: &Layout<'_>, [keys, values]: [View<'_>; 2]) -> Option<Self> {
        let &[sequences, positions, heads, _] = keys.shape() else { return None };
        let strides = keys.strides();
        let bytes = layout.row_bytes;
        let data = [keys.as_ptr(), values.as_ptr()];
        if keys.is_contiguous() || strides != values.strides() || strides[3] != 1 {
            return None;
        }
        let byte_stride = |axis: usize| if keys.shape()[axis] > 1 { strides[axis] * keys.dtype().size() } else { 0 };
        let [sequence_stride, stride, head_stride] = [0, 1, 2].map(byte_stride);
        let alignment = if bytes.is_multiple_of(16) { 16 } else { 4 };
        let is_aligned = (sequence_stride | stride | head_stride).is_multiple_of(alignment)
            && data.iter().all(|data| data.addr().is_multiple_of(16));
        let page_stride =
            if positions == layout.page_size { sequence_stride } else { layout.page_size.checked_mul(stride)? };
        let is_one_pool = sequences == 1 || sequence_stride == positions * stride || positions == layout.page_size;
        let size = (sequences - 1) * sequence_stride + (positions - 1) * stride + (heads - 1) * head_stride + bytes;
        let is_usable = is_aligned && is_one_pool && (bytes..1 << 26).contains(&stride);
        is_usable.then_some(Self { data, size, page_stride, head_stride, stride })
    }

    /// Contiguous rows of this length, in copies if need be.
    pub(super) fn dense(
        op: &Operator<'_>,
        layout: &Layout<'_>,
        [keys, values]: [View<'_>; 2],
        bytes: usize,
        copies: &mut Vec<Tensor>,
    ) -> Result<Self> {
        let data = [dense(op, keys, 16, copies)?, dense(op, values, 16, copies)?];
        let stride = layout.kv_heads * bytes;
        let page_stride = layout.page_size * stride;
        Ok(Self { data, size: layout.pages * page_stride, page_stride, head_stride: bytes, stride })
    }

    #[inline(always)]
    pub(super) fn at(&self, kv: usize, page: usize, offset: usize, head: usize) -> *const u8 {
        self.data[kv].wrapping_add(page * self.page_stride + offset * self.stride + head * self.head_stride)
    }
}

/// The address of contiguous elements that start on a multiple of `alignment`: in place, or in a copy that is added to
/// `copies`.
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
