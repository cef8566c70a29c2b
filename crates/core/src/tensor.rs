//! Owned tensors.

use crate::internal::backend::Allocation;
use crate::shape::Shape;
use crate::{DType, Device, View, ViewMut};
use std::fmt;

/// Contiguous elements that a [`Context`](crate::Context) has allocated. GPU memory is freed in stream order.
pub struct Tensor {
    pub(crate) memory: Allocation,
    pub(crate) dtype: DType,
    pub(crate) device: Device,
    pub(crate) shape: Shape,
}

impl Tensor {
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

    /// Borrows the elements.
    #[inline]
    pub fn view(&self) -> View<'_> {
        View::dense(self.memory.data(), self.dtype, self.device, self.shape)
    }

    /// Borrows the elements for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::new(self.view())
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl Tensor {
    /// The address of the first element, for kernels to write through.
    pub fn data<T>(&self) -> *mut T {
        self.memory.data().cast()
    }

    /// What the allocator made.
    #[inline]
    pub fn into_memory(self) -> Allocation {
        self.memory
    }
}

impl<'a> From<&'a Tensor> for View<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

impl<'a> From<&'a mut Tensor> for ViewMut<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        tensor.view_mut()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}{:?} on {})", self.dtype, self.shape(), self.device)
    }
}
