//! Borrows an operator's tensors, making sure that none which it writes overlaps another.

use crate::contexts;
use crate::tensor::{TorchTensor, extent};
use fbgemm::{Context, Error, Result, View, ViewMut};
use std::borrow::Cow;
use std::cell::RefCell;
use std::ops::Range;

struct Borrow {
    name: &'static str,
    bytes: Range<usize>,
}

/// One call of an operator.
pub struct Call {
    pub context: Cow<'static, Context>,
    /// What is read, and what is written. A list of thousands of inputs is compared only with the second.
    borrows: RefCell<[Vec<Borrow>; 2]>,
}

impl Call {
    /// A call on the device of this argument.
    pub fn on(name: &str, tensor: &TorchTensor) -> Result<Self> {
        Ok(Self {
            context: contexts::current(tensor.device(name)?)?,
            borrows: RefCell::new([Vec::with_capacity(16), Vec::new()]),
        })
    }

    fn borrow<'a>(&self, name: &'static str, tensor: &'a TorchTensor, exclusive: bool) -> Result<View<'a>> {
        // SAFETY: this call writes only what it has borrowed exclusively, which is checked below to overlap nothing.
        // As with torch's own operators, other threads are the caller's to keep away.
        let view = unsafe { tensor.view(name)? };
        let bytes = view.as_ptr().addr()..view.as_ptr().addr() + extent(&view);
        let [read, written] = &mut *self.borrows.borrow_mut();
        let overlaps = |other: &&Borrow| bytes.start.max(other.bytes.start) < bytes.end.min(other.bytes.end);
        if let Some(other) = written.iter().chain(if exclusive { &read[..] } else { &[] }).find(overlaps) {
            return Err(Error::invalid(name, format_args!("apart from `{}` in memory", other.name), "overlapping it"));
        }
        if exclusive { written } else { read }.push(Borrow { name, bytes });
        Ok(view)
    }

    pub fn view<'a>(&self, name: &'static str, tensor: &'a TorchTensor) -> Result<View<'a>> {
        self.borrow(name, tensor, false)
    }

    pub fn optional<'a>(&self, name: &'static str, tensor: &'a Option<TorchTensor>) -> Result<Option<View<'a>>> {
        tensor
            .as_ref()
            .filter(|tensor| !matches!(tensor.is_defined(), Ok(false)))
            .map(|tensor| self.view(name, tensor))
            .transpose()
    }

    pub fn views<'a>(&self, name: &'static str, tensors: &'a [TorchTensor]) -> Result<Vec<View<'a>>> {
        tensors.iter().map(|tensor| self.view(name, tensor)).collect()
    }

    pub fn view_mut<'a>(&self, name: &'static str, tensor: &'a TorchTensor) -> Result<ViewMut<'a>> {
        let view = self.borrow(name, tensor, true)?;
        if !view.is_contiguous() {
            return Err(Error::invalid(name, "contiguous", format_args!("strided by {:?}", view.strides())));
        }
        // SAFETY: the memory is contiguous, and overlaps no other argument.
        unsafe { ViewMut::from_raw_parts(view.as_ptr().cast_mut(), view.dtype(), view.device(), view.shape()) }
    }

    /// Lets `change` write a tensor with any strides, through a copy if it has gaps.
    pub fn change<R>(
        &self,
        name: &'static str,
        tensor: &TorchTensor,
        change: impl FnOnce(ViewMut<'_>) -> Result<R>,
    ) -> Result<R> {
        // SAFETY: nothing runs between making this view and its last use here.
        let view = unsafe { tensor.view(name)? };
        if view.is_contiguous() {
            return change(self.view_mut(name, tensor)?);
        }
        let mut copy = self.context.copy(view)?;
        let result = change(copy.view_mut())?;
        tensor.assign(name, &copy.into()).map(|()| result)
    }
}
