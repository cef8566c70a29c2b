//! Device memory that the kernels of other GPUs and processes can reach.

use crate::driver::{Binding, Handle, outside_capture};
use crate::{Runtime, Stream, lock};
use fbgemm_core::Result;
use fbgemm_core::internal::backend::Shared;
use std::sync::{Arc, Mutex, Weak};

/// This process's own memory. A driver does not open a handle in the process that made it.
static EXPORTED: Mutex<Vec<(Handle, Weak<SharedMemory>)>> = Mutex::new(Vec::new());

/// A whole allocation of this process, or the mapping of another's. Dropping it waits for its GPU.
pub struct SharedMemory {
    runtime: &'static Runtime,
    data: Shared<u8>,
    bytes: usize,
    handle: Handle,
    is_imported: bool,
}

impl SharedMemory {
    pub fn data(&self) -> *mut u8 {
        self.data.0
    }

    /// The driver may have rounded up the size of another process's memory.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn handle(&self) -> Handle {
        self.handle
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        let driver = &*self.runtime.driver;
        // A device that cannot be bound, as in a forked child or at exit, has no memory left to free.
        let Ok(_bound) = Binding::new(driver) else { return };
        // SAFETY: this is the memory's only owner here, and both calls wait for the device.
        outside_capture(driver, || unsafe {
            if self.is_imported { driver.close_import(self.data.0) } else { driver.free(self.data.0, None) }
        });
    }
}

impl Stream<'_> {
    /// Memory that holds zeros as soon as this returns.
    pub fn allocate_shared(&self, bytes: usize) -> Result<Arc<SharedMemory>> {
        let runtime = self.gpu.runtime;
        let driver = self.driver();
        let data = Shared(outside_capture(driver, || driver.allocate(bytes, None))?);
        let mut memory = SharedMemory { runtime, data, bytes, handle: [0; 64], is_imported: false };
        // SAFETY: the range is the new allocation.
        self.outside_graph(|stream| unsafe { stream.zero(memory.data(), bytes) })?;
        memory.handle = outside_capture(driver, || driver.export(memory.data()))?;
        let memory = Arc::new(memory);
        let mut exported = lock(&EXPORTED);
        exported.retain(|(_, memory)| memory.strong_count() > 0);
        exported.push((memory.handle, Arc::downgrade(&memory)));
        Ok(memory)
    }

    /// Lets this GPU's kernels reach the memory that has this handle, in this process or another.
    pub fn open_shared(&self, handle: &Handle) -> Result<Arc<SharedMemory>> {
        let runtime = self.gpu.runtime;
        let driver = self.driver();
        let own = lock(&EXPORTED).iter().filter(|(known, _)| known == handle).find_map(|(_, memory)| memory.upgrade());
        outside_capture(driver, || match own {
            Some(memory) if std::ptr::eq(memory.runtime, runtime) => Ok(memory),
            Some(memory) => driver.reach(memory.runtime.info().device).map(|()| memory),
            None => driver.import(handle).map(|(data, bytes)| {
                Arc::new(SharedMemory { runtime, data: Shared(data), bytes, handle: *handle, is_imported: true })
            }),
        })
    }
}
