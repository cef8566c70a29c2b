//! Borrowed tensors.

use crate::internal::backend::MAX_RANK;
use crate::shape::{Shape, padded};
use crate::{DType, Device, Element, Error, Result};
use std::marker::PhantomData;

/// A shared borrow of elements on some device, with any strides.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    data: *const u8,
    dtype: DType,
    device: Device,
    shape: Shape,
    strides: [usize; MAX_RANK],
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: a view is a shared borrow of plain numbers, like `&[T]`.
unsafe impl Send for View<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    #[inline]
    pub(crate) fn dense(data: *const u8, dtype: DType, device: Device, shape: Shape) -> Self {
        Self { data, dtype, device, shape, strides: shape.dense_strides(), borrow: PhantomData }
    }

    /// Views memory that something else owns. Strides count elements.
    ///
    /// # Safety
    /// Every element that `shape` and `strides` reach must be initialised memory on `device` that nothing writes
    /// during `'a`. On a GPU, that holds in the order of the stream that the view is used on.
    #[inline]
    pub unsafe fn from_raw_parts(
        data: *const u8,
        dtype: DType,
        device: Device,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let checked = Shape::new(shape, dtype)?;
        let borrow = PhantomData;
        let mut view = Self { data, dtype, device, shape: checked, strides: padded(strides), borrow };
        if strides.len() != shape.len() {
            return Err(Error::invalid("strides", format_args!("{} long", shape.len()), format_args!("{strides:?}")));
        }
        if view.is_empty() {
            view.data = std::ptr::dangling::<u128>().cast();
        } else if data.is_null() || !data.addr().is_multiple_of(dtype.size()) {
            return Err(Error::invalid("data", format_args!("the address of an {dtype}"), format_args!("{data:?}")));
        }
        Ok(view)
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the elements live.
    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }

    /// The extent of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.shape.as_slice()
    }

    /// The step along each axis, in elements.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.shape().len()]
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape.len()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address of the first element, on [`View::device`].
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.data
    }

    /// Whether the elements lie in row-major order without gaps.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        let step = |dense: usize, (&extent, &stride)| (extent == 1 || stride == dense).then_some(dense * extent);
        self.is_empty() || self.shape().iter().zip(&self.strides).rev().try_fold(1, step).is_some()
    }

    /// The same elements in another shape. The view must be contiguous.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        self.require_contiguous()?;
        let new = Shape::new(shape, self.dtype)?;
        if new.len() != self.len() {
            return Err(Error::invalid("shape", format_args!("of {} elements", self.len()), format_args!("{shape:?}")));
        }
        Ok(Self::dense(self.data, self.dtype, self.device, new))
    }

    /// The same bits as another type of the same size.
    pub fn reinterpret(self, dtype: DType) -> Result<Self> {
        if dtype.size() != self.dtype.size() {
            return Err(Error::invalid("dtype", format_args!("of the size of {}", self.dtype), dtype));
        }
        Ok(Self { dtype, ..self })
    }

    /// The `len` positions from `start` along `axis`.
    pub fn narrow(mut self, axis: usize, start: usize, len: usize) -> Result<Self> {
        let Some(&extent) = self.shape().get(axis) else {
            return Err(Error::invalid("axis", format_args!("below {}", self.shape().len()), axis));
        };
        if start.checked_add(len).is_none_or(|end| end > extent) {
            return Err(Error::invalid(
                "start + len",
                format_args!("at most {extent}"),
                format_args!("{start} + {len}"),
            ));
        }
        self.shape.cut(axis, len);
        if !self.is_empty() {
            self.data = self.data.wrapping_add(start * self.strides[axis] * self.dtype.size());
        }
        Ok(self)
    }

    /// The same elements with the last two axes exchanged.
    pub fn transpose(mut self) -> Result<Self> {
        let Some(first) = self.shape().len().checked_sub(2) else {
            return Err(Error::invalid(
                "view",
                "at least two-dimensional",
                format_args!("of shape {:?}", self.shape()),
            ));
        };
        self.shape.swap(first, first + 1);
        self.strides.swap(first, first + 1);
        Ok(self)
    }

    /// The elements as a slice. The view must be contiguous, on the CPU and of type `T`.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&'a [T]> {
        crate::internal::validate::dtype("view", self, &[T::DTYPE])?;
        Ok(bytemuck::cast_slice(self.as_bytes()?))
    }

    /// The elements' bytes. The view must be contiguous and on the CPU.
    #[inline]
    pub fn as_bytes(&self) -> Result<&'a [u8]> {
        self.require_contiguous()?;
        if self.device != Device::Cpu {
            return Err(Error::invalid("view", "on the cpu", format_args!("on {}", self.device)));
        }
        // SAFETY: contiguous host memory, which every constructor has borrowed for `'a`.
        Ok(unsafe { std::slice::from_raw_parts(self.data, self.byte_len()) })
    }

    #[inline]
    pub(crate) fn byte_len(&self) -> usize {
        self.len() * self.dtype.size()
    }

    #[inline]
    fn require_contiguous(&self) -> Result<()> {
        if self.is_contiguous() {
            return Ok(());
        }
        Err(Error::invalid("view", "contiguous", format_args!("strided by {:?}", self.strides())))
    }
}

impl<'a, T: Element> From<&'a [T]> for View<'a> {
    fn from(slice: &'a [T]) -> Self {
        Self::dense(slice.as_ptr().cast(), T::DTYPE, Device::Cpu, Shape::flat(slice.len()))
    }
}

impl<'a, T: Element, const N: usize> From<&'a [T; N]> for View<'a> {
    fn from(array: &'a [T; N]) -> Self {
        array.as_slice().into()
    }
}

impl<'a, T: Element> From<&'a Vec<T>> for View<'a> {
    fn from(vector: &'a Vec<T>) -> Self {
        vector.as_slice().into()
    }
}

/// An exclusive borrow of contiguous elements on some device.
#[derive(Debug)]
pub struct ViewMut<'a> {
    view: View<'a>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> ViewMut<'a> {
    pub(crate) fn new(view: View<'a>) -> Self {
        Self { view, borrow: PhantomData }
    }

    /// Views row-major memory that something else owns.
    ///
    /// # Safety
    /// As for [`View::from_raw_parts`], and the memory must be writable, and nothing else may read it during `'a`.
    pub unsafe fn from_raw_parts(data: *mut u8, dtype: DType, device: Device, shape: &[usize]) -> Result<Self> {
        let strides = Shape::new(shape, dtype)?.dense_strides();
        // SAFETY: the caller's promise includes that of a shared view.
        unsafe { View::from_raw_parts(data, dtype, device, shape, &strides[..shape.len()]) }.map(Self::new)
    }

    /// A shared view of the same elements.
    pub fn view(&self) -> View<'_> {
        self.view
    }

    /// A shared view that lasts as long as this borrow would have.
    pub fn into_view(self) -> View<'a> {
        self.view
    }

    /// A shorter exclusive borrow of the same elements.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut::new(self.view)
    }

    /// The address of the first element.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.view.data.cast_mut()
    }

    /// The same elements in another shape.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        self.view.reshape(shape).map(Self::new)
    }

    /// The `len` positions from `start` along the first axis.
    pub fn slice(self, start: usize, len: usize) -> Result<Self> {
        self.view.narrow(0, start, len).map(Self::new)
    }

    /// The elements as a slice. The view must be on the CPU and of type `T`.
    pub fn into_slice<T: Element>(self) -> Result<&'a mut [T]> {
        crate::internal::validate::dtype("view", &self.view, &[T::DTYPE])?;
        self.into_bytes().map(bytemuck::cast_slice_mut)
    }

    /// The elements' bytes. The view must be on the CPU.
    pub fn into_bytes(mut self) -> Result<&'a mut [u8]> {
        let len = self.view.as_bytes()?.len();
        // SAFETY: `as_bytes` has checked the device, `self` is the only borrow during `'a`, and any bits are elements.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.as_mut_ptr(), len) })
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl ViewMut<'_> {
    /// The positions before `middle` along the first axis, and the rest.
    pub fn split_at(self, middle: usize) -> Result<(Self, Self)> {
        let first = self.view.narrow(0, 0, middle)?;
        let rest = self.view.narrow(0, middle, self.view.shape()[0] - middle)?;
        Ok((Self::new(first), Self::new(rest)))
    }
}

impl<'a, T: Element> From<&'a mut [T]> for ViewMut<'a> {
    fn from(slice: &'a mut [T]) -> Self {
        let shape = Shape::flat(slice.len());
        Self::new(View::dense(slice.as_mut_ptr().cast(), T::DTYPE, Device::Cpu, shape))
    }
}

impl<'a, T: Element> From<&'a mut Vec<T>> for ViewMut<'a> {
    fn from(vector: &'a mut Vec<T>) -> Self {
        vector.as_mut_slice().into()
    }
}

impl<'a, T: Element, const N: usize> From<&'a mut [T; N]> for ViewMut<'a> {
    fn from(array: &'a mut [T; N]) -> Self {
        array.as_mut_slice().into()
    }
}
