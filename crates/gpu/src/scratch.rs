//! Working memory for the kernels of one call.
//!
//! A small call is bound by the host, where an allocation costs nearly as much as a launch. So each stream keeps two
//! buffers, which are lent as an allocator would: until the borrower has enqueued all that uses them.

use crate::Stream;
use fbgemm_core::{Result, Tensor};
use std::sync::atomic::{AtomicBool, Ordering};

/// A driver takes whole pages of this size.
const KEPT_BYTES: usize = 2 << 20;

/// The name of a buffer on each stream, and whether that of any stream is lent.
static KEPT: [(&str, AtomicBool); 2] =
    [("first scratch", AtomicBool::new(false)), ("second scratch", AtomicBool::new(false))];

struct Loan(&'static AtomicBool);

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Release);
    }
}

/// As the result of [`Stream::scratch`].
pub struct Scratch {
    address: usize,
    _loan: Option<Loan>,
    _own: Option<Tensor>,
}

impl Scratch {
    pub fn new(stream: &Stream<'_>, bytes: usize) -> Result<Self> {
        let free = KEPT.iter().find(|(_, is_lent)| bytes <= KEPT_BYTES && !is_lent.swap(true, Ordering::Acquire));
        if let Some((name, is_lent)) = free {
            let loan = Loan(is_lent);
            // If the driver has no room, the context's allocator may still have.
            if let Ok(Some(kept)) = stream.persistent_workspace(name, KEPT_BYTES) {
                return Ok(Self { address: kept.expose_provenance(), _loan: Some(loan), _own: None });
            }
        }
        // SAFETY: only the address leaves this type.
        let own = unsafe { stream.scratch(bytes)? };
        Ok(Self { address: own.data::<u8>().expose_provenance(), _loan: None, _own: Some(own) })
    }

    /// The memory may hold anything.
    pub fn data<T>(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}
