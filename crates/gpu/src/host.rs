//! Host memory that kernels reach at the host's own addresses.

use crate::driver::{Binding, Hint, HostKind, outside_capture};
use crate::{Runtime, Stream};
use fbgemm_core::internal::backend::{Allocation, Allocator, Shared, check_room, prefer_huge_pages};
use fbgemm_core::{Context, DType, Device, Result};
use memmap2::MmapMut;
use std::sync::Arc;

/// From this size on, pinning huge pages that several threads have touched is much faster than asking the driver.
const OWN_PAGES_FROM: usize = 32 << 20;

struct HostAllocator {
    runtime: &'static Runtime,
    kind: HostKind,
    threads: Context,
}

struct HostMemory {
    runtime: &'static Runtime,
    kind: HostKind,
    data: Shared<u8>,
    /// The pages, unless the driver has made them.
    own: Option<MmapMut>,
}

impl HostAllocator {
    fn own_pages(&self, bytes: usize) -> Option<MmapMut> {
        let mut pages = MmapMut::map_anon(bytes).ok()?;
        let data = Shared(pages.as_mut_ptr());
        prefer_huge_pages(data.0, bytes);
        // A fork would copy pinned pages at once.
        #[cfg(target_os = "linux")]
        pages.advise(memmap2::Advice::DontFork).ok()?;
        // SAFETY: the bytes are inside the new mapping, and each task has its own.
        let touch =
            |range: std::ops::Range<usize>| range.step_by(4096).for_each(|at| unsafe { data.at(at).write_volatile(0) });
        self.threads.parallel_ranges(bytes, OWN_PAGES_FROM, &touch);
        // SAFETY: `HostMemory` unpins the pages before it unmaps them.
        unsafe { self.runtime.driver.pin(data.0, bytes) }.then_some(pages)
    }
}

// SAFETY: the driver gives whole pages of the tensor's size, which the device can reach.
unsafe impl Allocator for HostAllocator {
    fn allocate(&self, _device: Device, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        let runtime = self.runtime;
        let kind = self.kind;
        let bytes = shape.iter().product::<usize>() * dtype.size();
        check_room(bytes)?;
        let driver = &*runtime.driver;
        let _bound = Binding::new(driver)?;
        outside_capture(driver, || {
            let mut own =
                (kind == HostKind::Mapped && bytes >= OWN_PAGES_FROM).then(|| self.own_pages(bytes)).flatten();
            let data =
                own.as_mut().map_or_else(|| driver.allocate_host(bytes.max(1), kind), |own| Ok(own.as_mut_ptr()))?;
            // SAFETY: pages and drivers' allocations are aligned to 16 bytes or more, and only `HostMemory` frees this one.
            Ok(unsafe { Allocation::new(data, HostMemory { runtime, kind, data: Shared(data), own }) })
        })
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        let driver = &*self.runtime.driver;
        // A device that cannot be bound, as in a forked child or at exit, has no memory left to free.
        let Ok(_bound) = Binding::new(driver) else { return std::mem::forget(self.own.take()) };
        // SAFETY: this is the allocation's only owner.
        outside_capture(driver, || unsafe {
            if self.own.is_some() { driver.unpin(self.data.0) } else { driver.free_host(self.data.0, self.kind) }
        });
    }
}

/// Keeps a range of the host's own memory pinned. Dropping it waits for the GPU.
pub struct Pinned {
    runtime: &'static Runtime,
    data: Shared<u8>,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let driver = &*self.runtime.driver;
        let Ok(_bound) = Binding::new(driver) else { return };
        // SAFETY: the range is pinned, and only this value lets kernels use it.
        outside_capture(driver, || unsafe { driver.unpin(self.data.0) });
    }
}

impl Stream<'_> {
    /// Lets kernels reach a range of the host's own memory, if the driver can.
    ///
    /// # Safety
    /// The memory must stay until the result is dropped.
    pub unsafe fn pin(&self, data: *mut u8, bytes: usize) -> Option<Pinned> {
        let driver = self.driver();
        // SAFETY: the caller's promise.
        let is_pinned = outside_capture(driver, || unsafe { driver.pin(data, bytes) });
        is_pinned.then(|| Pinned { runtime: self.gpu.runtime, data: Shared(data) })
    }

    /// This stream's context, with tensors that count as the GPU's and lie in host memory. Dropping one waits for the GPU.
    pub fn in_host_memory(&self, kind: HostKind) -> Context {
        let allocator = HostAllocator { runtime: self.gpu.runtime, kind, threads: self.context().clone() };
        self.context().clone().with_allocator(Arc::new(allocator))
    }

    /// Tells the driver how a range of managed memory will be used. It changes no contents.
    pub fn hint(&self, data: *const u8, bytes: usize, hint: Hint, for_host: bool) -> Result<()> {
        self.driver().hint(data, bytes, hint, for_host, self.handle)
    }
}
