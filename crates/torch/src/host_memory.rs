//! Managed and mapped memory, for tensors that count as a GPU's and lie in the host.

use crate::{contexts, shim};
use fbgemm::{DType, Result, Tensor};
use fbgemm_core::internal::lock;
use fbgemm_gpu::Stream;
use fbgemm_gpu::driver::{Hint, HostKind};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

/// `cudaMemAdviseSetPreferredLocation`.
const SET_PREFERRED_LOCATION: u32 = 3;
/// `cudaMemAdviseSetAccessedBy`.
const SET_ACCESSED_BY: u32 = 5;

/// By address.
static LIVE: Mutex<BTreeMap<usize, Weak<HostMemory>>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Pinned pages.
    Mapped,
    /// Pages that the driver moves to whoever uses them.
    Managed,
    /// Managed pages that stay in the host, where the GPU reaches them.
    ManagedOnHost,
}

/// Zeroed memory that a GPU and the host reach at one address.
pub struct HostMemory {
    pub kind: Kind,
    /// The GPU that it was allocated for.
    pub ordinal: u32,
    memory: Tensor,
}

impl HostMemory {
    pub fn new(ordinal: u32, bytes: usize, kind: Kind) -> Result<Arc<Self>> {
        let context = contexts::current(shim::gpu(ordinal))?;
        let stream = Stream::open(&context)?;
        let host_kind = if kind == Kind::Mapped { HostKind::Mapped } else { HostKind::Managed };
        // SAFETY: the memory is the host's, and is cleared before anything can read it.
        let memory = unsafe { stream.in_host_memory(host_kind).uninit(DType::U8, &[bytes])? };
        if kind == Kind::ManagedOnHost && bytes > 0 {
            stream.hint(memory.data(), bytes, Hint::Advice(SET_PREFERRED_LOCATION), true)?;
            stream.hint(memory.data(), bytes, Hint::Advice(SET_ACCESSED_BY), false)?;
        }
        // SAFETY: the ranges are disjoint and inside the memory.
        let clear = |range: Range<usize>| unsafe { memory.data::<u8>().add(range.start).write_bytes(0, range.len()) };
        context.parallel_ranges(bytes, 1 << 24, &clear);

        let memory = Arc::new(Self { kind, ordinal, memory });
        lock(&LIVE).insert(memory.data().addr(), Arc::downgrade(&memory));
        Ok(memory)
    }

    /// The memory that starts at this address.
    pub fn find(address: usize) -> Option<Arc<Self>> {
        lock(&LIVE).get(&address).and_then(Weak::upgrade)
    }

    pub fn data(&self) -> *mut u8 {
        self.memory.data()
    }

    pub fn bytes(&self) -> usize {
        self.memory.view().len()
    }

    /// Gives a hint about a range of managed memory. It is for a GPU, or else `for_host`.
    pub fn hint(&self, bytes: Range<usize>, hint: Hint, ordinal: u32, for_host: bool) -> Result<()> {
        let context = contexts::current(shim::gpu(ordinal))?;
        let range = self.memory.view().narrow(0, bytes.start, bytes.len())?;
        Stream::open(&context)?.hint(range.as_ptr(), bytes.len(), hint, for_host)
    }

    /// Keeps the memory's whole pages out of forked children.
    pub fn keep_from_children(&self) {
        // SAFETY: the pages are this memory's alone, and the advice changes no contents.
        unsafe {
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let skipped = self.data().align_offset(page).min(self.bytes());
            let bytes = (self.bytes() - skipped) / page * page;
            libc::madvise(self.data().add(skipped).cast(), bytes, libc::MADV_DONTFORK);
        }
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        lock(&LIVE).remove(&self.data().addr());
    }
}
