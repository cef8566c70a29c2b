//! Working memory for the kernels of one call.
//!
//! A small call is bound by the host, where an allocation costs as much as a launch. So streams keep a few buffers,
//! which are lent as an allocator would: until the borrower has enqueued all that uses them.

use crate::Stream;
use fbgemm_core::internal::backend::StreamHandle;
use fbgemm_core::{Result, Tensor};
use std::sync::atomic::{AtomicBool, Ordering};

/// A driver takes whole pages of this size.
const SMALL_BYTES: usize = 2 << 20;
/// Enough for the training steps that a slow host limits.
const LARGE_BYTES: usize = 16 << 20;

/// A buffer that a stream gets when it first needs it.
struct Kept {
    name: &'static str,
    bytes: usize,
    /// Whether that of any stream is.
    is_lent: AtomicBool,
}

impl Kept {
    const fn new(name: &'static str, bytes: usize) -> Self {
        Self { name, bytes, is_lent: AtomicBool::new(false) }
    }

    fn candidates(stream: &Stream<'_>, bytes: usize) -> &'static [Self] {
        static SMALL: [Kept; 2] = [Kept::new("first scratch", SMALL_BYTES), Kept::new("second scratch", SMALL_BYTES)];
        static LARGE: [Kept; 1] = [Kept::new("large scratch", LARGE_BYTES)];
        match bytes {
            ..=SMALL_BYTES => &SMALL,
            // A program may have dozens of other streams.
            ..=LARGE_BYTES if stream.handle() == StreamHandle::DEFAULT => &LARGE,
            _ => &[],
        }
    }
}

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
        let free = Kept::candidates(stream, bytes).iter().find(|kept| !kept.is_lent.swap(true, Ordering::Acquire));
        if let Some(kept) = free {
            let loan = Loan(&kept.is_lent);
            // If the driver has no room, the context's allocator may still have.
            if let Ok(Some(data)) = stream.persistent_workspace(kept.name, kept.bytes) {
                return Ok(Self { address: data.expose_provenance(), _loan: Some(loan), _own: None });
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
