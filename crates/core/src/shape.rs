//! Shapes and strides, held inline so that making a view allocates nothing.

use crate::internal::backend::MAX_RANK;
use crate::{DType, Error, ErrorKind, Result};

/// The extents of a tensor whose bytes are known to fit in an `isize`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    rank: usize,
    len: usize,
    extents: [usize; MAX_RANK],
}

/// The first numbers of an array, without the call that copying a slice of unknown length is.
#[inline]
pub(crate) fn padded(numbers: &[usize]) -> [usize; MAX_RANK] {
    std::array::from_fn(|axis| numbers.get(axis).copied().unwrap_or(1))
}

#[cold]
fn too_large(extents: &[usize], dtype: DType) -> Error {
    if extents.len() > MAX_RANK {
        return Error::invalid("shape", format_args!("of rank {MAX_RANK} or less"), format_args!("{extents:?}"));
    }
    let message = format_args!("a tensor of {dtype} with shape {extents:?} exceeds the address space");
    Error::new(ErrorKind::OutOfMemory, message)
}

impl Shape {
    #[inline]
    pub(crate) fn new(extents: &[usize], dtype: DType) -> Result<Self> {
        // Zero extents count as one, so that no stride overflows either.
        let bytes = extents.iter().try_fold(dtype.size(), |bytes, &extent| bytes.checked_mul(extent.max(1)));
        if extents.len() > MAX_RANK || bytes.is_none_or(|bytes| bytes > isize::MAX as usize) {
            return Err(too_large(extents, dtype));
        }
        Ok(Self { rank: extents.len(), len: extents.iter().product(), extents: padded(extents) })
    }

    /// The shape of a slice.
    #[inline]
    pub(crate) fn flat(len: usize) -> Self {
        Self { rank: 1, len, extents: padded(&[len]) }
    }

    /// Shortens an axis.
    pub(crate) fn cut(&mut self, axis: usize, extent: usize) {
        self.extents[axis] = extent.min(self.extents[axis]);
        self.len = self.as_slice().iter().product();
    }

    pub(crate) fn swap(&mut self, one: usize, other: usize) {
        self.extents.swap(one, other);
    }

    #[inline]
    pub(crate) fn as_slice(&self) -> &[usize] {
        &self.extents[..self.rank]
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The strides of a row-major layout without gaps.
    #[inline]
    pub(crate) fn dense_strides(&self) -> [usize; MAX_RANK] {
        let mut strides = [1; MAX_RANK];
        for axis in (1..self.rank).rev() {
            strides[axis - 1] = strides[axis] * self.extents[axis];
        }
        strides
    }
}
