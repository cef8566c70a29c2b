//! Shapes and strides, held inline so that making a view allocates nothing.

use crate::internal::backend::MAX_RANK;
use crate::{DType, Error, ErrorKind, Result};

/// The extents of a tensor whose bytes are known to fit in an `isize`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    rank: usize,
    pub(crate) extents: [usize; MAX_RANK],
}

impl Shape {
    pub(crate) fn new(extents: &[usize], dtype: DType) -> Result<Self> {
        if extents.len() > MAX_RANK {
            return Err(Error::invalid(
                "shape",
                format_args!("of rank {MAX_RANK} or less"),
                format_args!("{extents:?}"),
            ));
        }
        // Zero extents count as one, so that no stride overflows either.
        let bytes = extents.iter().try_fold(dtype.size(), |bytes, &extent| bytes.checked_mul(extent.max(1)));
        if bytes.is_none_or(|bytes| bytes > isize::MAX as usize) {
            let message = format_args!("a tensor of {dtype} with shape {extents:?} exceeds the address space");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let mut shape = Self { rank: extents.len(), extents: [1; MAX_RANK] };
        shape.extents[..extents.len()].copy_from_slice(extents);
        Ok(shape)
    }

    /// The shape of a slice.
    pub(crate) fn flat(len: usize) -> Self {
        let mut extents = [1; MAX_RANK];
        extents[0] = len;
        Self { rank: 1, extents }
    }

    pub(crate) fn as_slice(&self) -> &[usize] {
        &self.extents[..self.rank]
    }

    pub(crate) fn len(&self) -> usize {
        self.as_slice().iter().product()
    }

    /// The strides of a row-major layout without gaps.
    pub(crate) fn dense_strides(&self) -> [usize; MAX_RANK] {
        let mut strides = [1; MAX_RANK];
        for axis in (1..self.rank).rev() {
            strides[axis - 1] = strides[axis] * self.extents[axis];
        }
        strides
    }
}
