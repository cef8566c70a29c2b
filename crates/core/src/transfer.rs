//! Copies within a device, and between it and the host.

use crate::internal::backend::Direction;
use crate::internal::{Operator, lists, validate};
use crate::{Context, Device, Element, Result, Tensor, View, ViewMut, host};

impl Context {
    /// A contiguous copy on this context's device of a view on that device or on the CPU.
    pub fn copy<'a>(&self, from: impl Into<View<'a>>) -> Result<Tensor> {
        let from = from.into();
        // SAFETY: `copy_into` writes every element, or the tensor is dropped unread.
        let mut copy = unsafe { self.uninit(from.dtype(), from.shape())? };
        self.copy_into(from, copy.view_mut())?;
        Ok(copy)
    }

    /// Copies `from` over `to`, which has the same type and number of elements. Each may be on this context's
    /// device or on the CPU. A copy to or from the CPU waits for earlier work.
    pub fn copy_into<'a, 'b>(&self, from: impl Into<View<'a>>, to: impl Into<ViewMut<'b>>) -> Result<()> {
        Operator::run(self, "copy", |_| self.transfer(from.into(), to.into()))
    }

    /// The elements of a view on this context's device or on the CPU, in row-major order.
    pub fn to_vec<'a, T: Element>(&self, from: impl Into<View<'a>>) -> Result<Vec<T>> {
        let from = from.into();
        let mut elements = lists::filled(T::zeroed(), from.len())?;
        self.copy_into(from, &mut elements)?;
        Ok(elements)
    }

    fn transfer(&self, from: View<'_>, mut to: ViewMut<'_>) -> Result<()> {
        validate::dtype("from", &from, &[to.view().dtype()])?;
        validate::len("from", &from, to.view().len())?;
        for (name, view) in [("from", from), ("to", to.view())] {
            if view.device() != Device::Cpu {
                validate::device(name, &view, self)?;
            }
        }
        if from.is_empty() {
            return Ok(());
        }
        let direction = match (from.device(), to.view().device()) {
            (Device::Cpu, Device::Cpu) => None,
            (Device::Cpu, _) => Some(Direction::Upload),
            (_, Device::Cpu) => Some(Direction::Download),
            _ => Some(Direction::Within),
        };
        let target = to.as_mut_ptr();
        let bytes = from.byte_len();
        // SAFETY: the views have the same type and length, are on the devices matched above, and cannot overlap
        // because `to` is exclusive.
        unsafe {
            match (self.accelerator().zip(direction), from.is_contiguous()) {
                (None, true) => target.copy_from_nonoverlapping(from.as_ptr(), bytes),
                (None, false) => host::pack(from, target),
                (Some((gpu, direction)), true) => gpu.copy(self, from.as_ptr(), target, bytes, direction)?,
                (Some((gpu, Direction::Within)), false) => gpu.pack(self, from, target)?,
                (Some((_, Direction::Upload)), false) => self.transfer(Context::cpu().copy(from)?.view(), to)?,
                (Some((_, Direction::Download)), false) => self.transfer(self.copy(from)?.view(), to)?,
            }
        }
        Ok(())
    }
}
