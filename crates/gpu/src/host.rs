//! Host memory that kernels reach at the host's own addresses.

use crate::driver::{Binding, Hint, HostKind, outside_capture};
use crate::{Queue, Runtime};
use fbgemm_core::backend::{Allocation, Allocator, Shared};
use fbgemm_core::{Context, DType, Device, Result};
use std::sync::Arc;

struct HostAllocator(&'static Runtime, HostKind);

struct HostMemory(&'static Runtime, HostKind, Shared<u8>);

impl Allocator for HostAllocator {
    fn allocate(&self, _device: Device, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        let (driver, bytes) = (&*self.0.driver, shape.iter().product::<usize>() * dtype.size());
        let _bound = Binding::new(driver)?;
        let data = outside_capture(driver, || driver.allocate_host(bytes.max(1), self.1))?;
        // SAFETY: drivers align allocations to 16 bytes or more, and only `HostMemory` frees this one.
        Ok(unsafe { Allocation::new(data, HostMemory(self.0, self.1, Shared(data))) })
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        let driver = &*self.0.driver;
        // A device that cannot be bound, as in a forked child or at exit, has no memory left to free.
        if let Ok(_bound) = Binding::new(driver) {
            // SAFETY: this is the allocation's only owner.
            outside_capture(driver, || unsafe { driver.free_host(self.2.0, self.1) });
        }
    }
}

impl Queue<'_> {
    /// This queue's context, with tensors that count as the GPU's and lie in host memory. Dropping one waits for the GPU.
    pub fn in_host_memory(&self, kind: HostKind) -> Context {
        self.context().clone().with_allocator(Arc::new(HostAllocator(self.gpu.runtime, kind)))
    }

    /// Tells the driver how a range of managed memory will be used. It changes no contents.
    pub fn hint(&self, data: *const u8, bytes: usize, hint: Hint, for_host: bool) -> Result<()> {
        self.driver().hint(data, bytes, hint, for_host, self.stream)
    }
}
