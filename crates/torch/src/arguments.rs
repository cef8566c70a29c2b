//! The types that an `#[operator]` function can take, and how each is made from what torch has passed.

use crate::borrows::Borrows;
use crate::slots::{FromSlot, ScalarType};
use crate::tensor::TorchTensor;
use fbgemm::{Context, DType, Device, Error, Result, Tensor, View, ViewMut};

/// A type of an operator's parameter.
pub trait Argument<'a>: Sized {
    /// What owns the value during the call. It also gives the type in the schema, so the two cannot disagree.
    type Slot: FromSlot;

    /// Whether the operator can write a tensor through it.
    const WRITES: bool = false;

    fn lend(slot: &'a Self::Slot, borrows: &'a Borrows, name: &'static str) -> Result<Self>;

    /// The device of its first tensor, if it is of a type that has any.
    fn device(&self, _name: &str) -> Option<Result<Device>> {
        None
    }
}

/// The name that an operator was called by.
pub type OperatorName = &'static str;

#[cold]
pub fn no_device() -> Result<Device> {
    Err(Error::new(fbgemm::ErrorKind::InvalidArgument, "one of the arguments must be a tensor, to choose the device"))
}

macro_rules! copied {
    ($($type:ty),*) => {$(
        impl Argument<'_> for $type {
            type Slot = Self;

            #[inline]
            fn lend(slot: &Self, _: &Borrows, _: &'static str) -> Result<Self> {
                Ok(*slot)
            }
        }
    )*};
}

copied!(i64, f64, bool);

macro_rules! narrowed {
    ($($type:ty),*) => {$(
        impl Argument<'_> for $type {
            type Slot = i64;

            #[inline]
            fn lend(slot: &i64, _: &Borrows, name: &'static str) -> Result<Self> {
                let range = |_| Error::invalid(name, format_args!("from {} to {}", Self::MIN, Self::MAX), slot);
                Self::try_from(*slot).map_err(range)
            }
        }
    )*};
}

narrowed!(i32, u32);

/// An `int` that is a size, a count or an index.
#[inline]
pub fn size(name: &str, value: i64) -> Result<usize> {
    usize::try_from(value).map_err(|_| Error::invalid(name, "zero or more", value))
}

impl Argument<'_> for usize {
    type Slot = i64;

    #[inline]
    fn lend(slot: &i64, _: &Borrows, name: &'static str) -> Result<Self> {
        size(name, *slot)
    }
}

impl Argument<'_> for DType {
    type Slot = ScalarType;

    fn lend(slot: &ScalarType, _: &Borrows, name: &'static str) -> Result<Self> {
        slot.dtype(name)
    }
}

impl<'a> Argument<'a> for &'a str {
    type Slot = String;

    fn lend(slot: &'a String, _: &Borrows, _: &'static str) -> Result<Self> {
        Ok(slot)
    }
}

impl<'a> Argument<'a> for View<'a> {
    type Slot = TorchTensor;

    #[inline]
    fn lend(slot: &'a TorchTensor, borrows: &Borrows, name: &'static str) -> Result<Self> {
        borrows.view(name, slot)
    }

    #[inline]
    fn device(&self, _: &str) -> Option<Result<Device>> {
        Some(Ok(View::device(self)))
    }
}

impl<'a> Argument<'a> for ViewMut<'a> {
    type Slot = TorchTensor;
    const WRITES: bool = true;

    #[inline]
    fn lend(slot: &'a TorchTensor, borrows: &Borrows, name: &'static str) -> Result<Self> {
        borrows.view_mut(name, slot)
    }

    #[inline]
    fn device(&self, _: &str) -> Option<Result<Device>> {
        Some(Ok(self.view().device()))
    }
}

impl<'a> Argument<'a> for &'a TorchTensor {
    type Slot = TorchTensor;

    fn lend(slot: &'a TorchTensor, _: &Borrows, _: &'static str) -> Result<Self> {
        Ok(slot)
    }

    fn device(&self, name: &str) -> Option<Result<Device>> {
        Some(TorchTensor::device(self, name))
    }
}

impl<'a> Argument<'a> for &'a [TorchTensor] {
    type Slot = Vec<TorchTensor>;

    fn lend(slot: &'a Vec<TorchTensor>, _: &Borrows, _: &'static str) -> Result<Self> {
        Ok(slot)
    }

    fn device(&self, name: &str) -> Option<Result<Device>> {
        Some(self.first().map_or_else(|| Err(empty_list(name)), |first| first.device(name)))
    }
}

impl<'a, T: Argument<'a>> Argument<'a> for Option<T> {
    type Slot = Option<T::Slot>;
    const WRITES: bool = T::WRITES;

    #[inline]
    fn lend(slot: &'a Self::Slot, borrows: &'a Borrows, name: &'static str) -> Result<Self> {
        match slot {
            Some(slot) if !slot.stands_for_none() => T::lend(slot, borrows, name).map(Some),
            _ => Ok(None),
        }
    }

    fn device(&self, name: &str) -> Option<Result<Device>> {
        self.as_ref()?.device(name)
    }
}

impl<'a, T: Argument<'a>> Argument<'a> for Vec<T> {
    type Slot = Vec<T::Slot>;
    const WRITES: bool = T::WRITES;

    fn lend(slots: &'a Self::Slot, borrows: &'a Borrows, name: &'static str) -> Result<Self> {
        let mut items = Vec::with_capacity(slots.len());
        for slot in slots {
            items.push(T::lend(slot, borrows, name)?);
        }
        Ok(items)
    }

    fn device(&self, name: &str) -> Option<Result<Device>> {
        match self.first() {
            Some(first) => first.device(name),
            None => T::Slot::TYPE.has_tensors().then(|| Err(empty_list(name))),
        }
    }
}

#[cold]
fn empty_list(name: &str) -> Error {
    Error::invalid(name, "at least one tensor", "empty")
}

/// A tensor argument that is neither checked nor borrowed yet: one that the operator may not need, or whose storage it
/// must look at first.
#[derive(Clone, Copy)]
pub struct TensorArg<'a> {
    pub name: &'static str,
    pub tensor: &'a TorchTensor,
    borrows: &'a Borrows,
}

impl<'a> TensorArg<'a> {
    pub fn view(self) -> Result<View<'a>> {
        self.borrows.view(self.name, self.tensor)
    }
}

impl<'a> Argument<'a> for TensorArg<'a> {
    type Slot = TorchTensor;

    fn lend(tensor: &'a TorchTensor, borrows: &'a Borrows, name: &'static str) -> Result<Self> {
        Ok(Self { name, tensor, borrows })
    }

    fn device(&self, name: &str) -> Option<Result<Device>> {
        Some(self.tensor.device(name))
    }
}

/// As [`TensorArg`], for one that the operator may write.
#[derive(Clone, Copy)]
pub struct TensorArgMut<'a> {
    pub name: &'static str,
    pub tensor: &'a TorchTensor,
    borrows: &'a Borrows,
}

impl<'a> TensorArgMut<'a> {
    pub fn read_only(self) -> TensorArg<'a> {
        TensorArg { name: self.name, tensor: self.tensor, borrows: self.borrows }
    }

    pub fn view_mut(self) -> Result<ViewMut<'a>> {
        self.borrows.view_mut(self.name, self.tensor)
    }

    /// Lets `change` write the tensor whatever its strides are, through a copy if it is not contiguous.
    pub fn change<R>(self, context: &Context, change: impl FnOnce(ViewMut<'_>) -> Result<R>) -> Result<R> {
        // SAFETY: nothing writes between making this view and its last use here.
        let view = unsafe { self.tensor.view(self.name)? };
        if view.is_contiguous() {
            return change(self.view_mut()?);
        }
        let mut copy = context.copy(view)?;
        let result = change(copy.view_mut())?;
        self.assign(copy)?;
        Ok(result)
    }

    /// Has torch copy a tensor over this one, whatever its strides are.
    pub fn assign(self, source: Tensor) -> Result<()> {
        self.tensor.assign(self.name, &source.into())
    }
}

impl<'a> Argument<'a> for TensorArgMut<'a> {
    type Slot = TorchTensor;
    const WRITES: bool = true;

    fn lend(tensor: &'a TorchTensor, borrows: &'a Borrows, name: &'static str) -> Result<Self> {
        Ok(Self { name, tensor, borrows })
    }

    fn device(&self, name: &str) -> Option<Result<Device>> {
        Some(self.tensor.device(name))
    }
}
