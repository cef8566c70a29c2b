//! Lists of offsets, lengths or indices.

use crate::{HostInts, Int, Operator};
use fbgemm_core::internal::validate::{self, Dense, INDICES};
use fbgemm_core::{DType, Error, Result, Tensor, View};

/// A dense list of `i32` or `i64` on an operator's device, with the name that errors give it. Its values are unchecked.
pub struct Ints<'a> {
    name: &'static str,
    len: usize,
    data: Dense<'a>,
}

impl<'a> Ints<'a> {
    /// The elements of a view of any shape, in row-major order. Copies only if there are strides.
    #[inline]
    pub fn new(op: &Operator<'_>, name: &'static str, view: View<'a>) -> Result<Self> {
        validate::device(name, &view, op)?;
        validate::dtype(name, &view, INDICES)?;
        Ok(Self { name, len: view.len(), data: Dense::new(op, view)? })
    }

    /// As [`Ints::new`], for a view that must have one axis.
    pub fn vector(op: &Operator<'_>, name: &'static str, view: View<'a>) -> Result<Self> {
        validate::axes::<1>(name, &view)?;
        Self::new(op, name, view)
    }

    /// As [`Ints::vector`], for offsets with a closing one: there are `len() - 1` segments.
    pub fn offsets(op: &Operator<'_>, name: &'static str, view: View<'a>) -> Result<Self> {
        Self::vector(op, name, view)?.closed()
    }

    /// As [`Ints::vector`], but a row or a column will do: axes of extent 1 are dropped.
    pub fn squeezed(op: &Operator<'_>, name: &'static str, view: View<'a>) -> Result<Self> {
        if view.shape().len() <= 1 || view.shape().iter().filter(|&&extent| extent != 1).count() > 1 {
            return Self::vector(op, name, view);
        }
        if view.is_contiguous() {
            return Self::new(op, name, view.reshape(&[view.len()])?);
        }
        let dense = Self::new(op, name, view)?;
        Self::owned(op, name, op.copy(dense.view().reshape(&[dense.len])?)?)
    }

    /// An error unless these can be offsets with a closing one.
    pub fn closed(self) -> Result<Self> {
        if self.is_empty() { Err(Error::invalid(self.name, "at least one element long", "empty")) } else { Ok(self) }
    }

    /// Takes a tensor that the operator has made.
    pub fn owned(op: &Operator<'_>, name: &'static str, tensor: Tensor) -> Result<Self> {
        let len = Ints::new(op, name, tensor.view())?.len;
        Ok(Self { name, len, data: Dense::Copied(tensor) })
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn dtype(&self) -> DType {
        match &self.data {
            Dense::Borrowed(view) => view.dtype(),
            Dense::Copied(tensor) => tensor.dtype(),
        }
    }

    /// The contiguous elements, in the shape that they came in.
    #[inline]
    pub fn view(&self) -> View<'_> {
        self.data.view()
    }

    /// An error unless there are `len` elements.
    pub fn require_len(&self, len: usize) -> Result<()> {
        validate::len(self.name, &self.view(), len)
    }

    /// The elements, if they are on the CPU.
    #[inline]
    pub fn host(&self) -> Result<HostInts<'_>> {
        HostInts::new(self.view())
    }

    /// One element from any device. This waits for a GPU, and reports the bad data that its kernels have met.
    pub fn read(&self, op: &Operator<'_>, at: usize) -> Result<i64> {
        let element = self.view().reshape(&[self.len])?.narrow(0, at, 1)?;
        let value =
            if element.dtype() == DType::I64 { read_as::<i64>(op, element)? } else { read_as::<i32>(op, element)? };
        op.check()?;
        Ok(value)
    }

    /// All elements from any device. This waits for a GPU.
    pub fn to_vec(&self, op: &Operator<'_>) -> Result<Vec<i64>> {
        match self.dtype() {
            DType::I64 => op.to_vec(self.view()),
            _ => Ok(op.to_vec::<i32>(self.view())?.into_iter().map(i64::from).collect()),
        }
    }

    /// The list as a kernel's parameter.
    #[cfg(feature = "gpu")]
    pub fn device(&self) -> DeviceInts {
        let wide = u32::from(self.dtype() == DType::I64);
        let name = crate::check::gpu::name_id(self.name);
        DeviceInts { data: self.view().as_ptr(), len: self.len, wide, name }
    }
}

fn read_as<T: Int>(op: &Operator<'_>, element: View<'_>) -> Result<i64> {
    let mut value = [T::wrapped(0)];
    op.copy_into(element, &mut value[..])?;
    Ok(value[0].to_i64())
}

/// [`Ints`] as a kernel sees them. `checks.cuh` has their methods.
#[cfg(feature = "gpu")]
#[repr(C)]
#[derive(Clone, Copy, Debug, fbgemm_codegen::DeviceType)]
pub struct DeviceInts {
    #[device(as = "const void*")]
    pub data: *const u8,
    pub len: usize,
    /// Whether the elements have 64 bits.
    pub wide: u32,
    /// From `name_id`.
    pub name: u32,
}

#[cfg(feature = "gpu")]
impl DeviceInts {
    /// A list that was left out: it is false in a kernel.
    pub const NONE: Self = Self { data: std::ptr::null(), len: 0, wide: 0, name: 0 };

    pub fn or_none(list: Option<&Ints<'_>>) -> Self {
        list.map_or(Self::NONE, Ints::device)
    }
}
