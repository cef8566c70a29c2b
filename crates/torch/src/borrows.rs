//! Borrows an operator's tensors, making sure that none which it writes overlaps another.

use crate::tensor::{TorchTensor, byte_range, overlap};
use fbgemm::{Error, Result, View, ViewMut};
use std::cell::RefCell;
use std::ops::Range;

struct Borrow {
    name: &'static str,
    bytes: Range<usize>,
}

/// A list of thousands of inputs is compared only with the few tensors that are written.
struct Ledger {
    read: Vec<Borrow>,
    written: Vec<Borrow>,
}

impl Ledger {
    fn add_read(&mut self, name: &'static str, view: &View<'_>) -> Result<()> {
        let bytes = byte_range(view);
        if let Some(written) = overlapping(&self.written, &bytes) {
            return Err(overlap_error(name, written));
        }
        self.read.push(Borrow { name, bytes });
        Ok(())
    }
}

/// The tensors that one call of an operator has borrowed.
pub struct Borrows {
    /// An operator that cannot write needs none.
    ledger: Option<RefCell<Ledger>>,
}

impl Borrows {
    #[inline]
    pub fn new(may_write: bool) -> Self {
        Self { ledger: may_write.then(|| RefCell::new(Ledger { read: Vec::with_capacity(16), written: Vec::new() })) }
    }

    pub fn view<'a>(&self, name: &'static str, tensor: &'a TorchTensor) -> Result<View<'a>> {
        // SAFETY: this call writes only what `view_mut` has given it, which is checked to overlap nothing. As with
        // torch's own operators, other threads are the caller's to keep away.
        let view = unsafe { tensor.view(name) };
        if let (Some(ledger), Ok(view)) = (&self.ledger, &view) {
            ledger.borrow_mut().add_read(name, view)?;
        }
        view
    }

    pub fn view_mut<'a>(&self, name: &'static str, tensor: &'a TorchTensor) -> Result<ViewMut<'a>> {
        let undeclared = || Error::bad_argument(name, format_args!("the operator is not declared to write `{name}`"));
        let mut ledger = self.ledger.as_ref().ok_or_else(undeclared)?.borrow_mut();
        // SAFETY: only the description is used.
        let view = unsafe { tensor.view(name)? };
        let bytes = byte_range(&view);
        if let Some(written) = overlapping(&ledger.written, &bytes) {
            return Err(overlap_error(name, written));
        }
        if let Some(read) = overlapping(&ledger.read, &bytes) {
            return Err(overlap_error(read, name));
        }
        if !view.is_contiguous() {
            return Err(Error::invalid(name, "contiguous", format_args!("strided by {:?}", view.strides())));
        }
        ledger.written.push(Borrow { name, bytes });
        // SAFETY: the memory is contiguous, and overlaps no other argument.
        unsafe { ViewMut::from_raw_parts(view.as_ptr().cast_mut(), view.dtype(), view.device(), view.shape()) }
    }
}

/// The name of a borrow that has any of these bytes.
fn overlapping(borrows: &[Borrow], bytes: &Range<usize>) -> Option<&'static str> {
    borrows.iter().find(|borrow| overlap(&borrow.bytes, bytes)).map(|borrow| borrow.name)
}

#[cold]
fn overlap_error(name: &str, written: &str) -> Error {
    Error::bad_argument(name, format_args!("`{name}` overlaps `{written}` in memory, which the operator writes"))
}
