//! An open GPU, and the contexts on it.

use crate::compiler::CompilerSource;
use crate::driver::{Binding, Driver, EventHandle, Info, outside_capture};
use crate::faults::{Faults, Mailboxes};
use crate::loader::Loader;
use crate::{Stream, lock};
use fbgemm_core::internal::backend::{Accelerator, Allocation, Direction, Shared, StreamHandle};
use fbgemm_core::{Context, Device, Result, View};
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

/// One GPU with its loaded kernels. It lives until the process ends.
pub struct Runtime {
    pub(crate) driver: Box<dyn Driver>,
    pub(crate) loader: Loader,
    pub(crate) mailboxes: Mutex<Mailboxes>,
    /// The second stream of each caller's stream. They are not shared, since one may be part of a graph capture.
    pub(crate) side_streams: Mutex<HashMap<StreamHandle, (StreamHandle, EventHandle)>>,
    pub(crate) workspaces: Mutex<HashMap<(StreamHandle, &'static str), Allocation>>,
    pub(crate) spare_events: Mutex<Vec<EventHandle>>,
    pub(crate) setup_stream: StreamHandle,
}

impl Runtime {
    /// The runtime of `device`, which `open` makes the first time: its driver, its compiler and its cache folder.
    pub fn open(
        device: Device,
        open: impl FnOnce() -> Result<(Box<dyn Driver>, CompilerSource, Option<PathBuf>)>,
    ) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&'static Runtime>> = Mutex::new(Vec::new());
        let mut runtimes = lock(&OPEN);
        if let Some(runtime) = runtimes.iter().find(|runtime| runtime.info().device == device) {
            return Ok(runtime);
        }
        let (driver, compiler, cache) = open()?;
        let setup_stream = Binding::new(&*driver).and_then(|_bound| driver.create_stream())?;
        let loader = Loader::new(compiler, cache);
        let mailboxes = Mutex::default();
        let side_streams = Mutex::default();
        let workspaces = Mutex::default();
        let spare_events = Mutex::default();
        let runtime = Box::leak(Box::new(Self {
            driver,
            loader,
            mailboxes,
            side_streams,
            workspaces,
            spare_events,
            setup_stream,
        }));
        runtimes.push(runtime);
        Ok(runtime)
    }

    pub fn info(&self) -> &Info {
        self.driver.info()
    }

    /// A context on the default stream, with its own record of bad data.
    pub fn context(&'static self) -> Result<Context> {
        self.new_context(false)
    }

    /// A context that runs only the general variant of each kernel, as a host without a compiler may. For tests.
    pub fn general_context(&'static self) -> Result<Context> {
        self.new_context(true)
    }

    fn new_context(&'static self, general: bool) -> Result<Context> {
        let _bound = Binding::new(&*self.driver)?;
        Ok(Context::on(Arc::new(Gpu { runtime: self, faults: Faults::new(self)?, general })))
    }

    fn allocate(&'static self, bytes: usize, stream: Option<StreamHandle>) -> Result<Allocation> {
        let data = self.driver.allocate(bytes.max(1), stream)?;
        // SAFETY: drivers align allocations to 16 bytes or more, and only `DeviceMemory` frees this one.
        Ok(unsafe { Allocation::new(data, DeviceMemory { runtime: self, data: Shared(data), stream }) })
    }

    /// A copy of `bytes` that every stream can read as soon as this returns.
    pub(crate) fn upload_now(&'static self, bytes: &[u8]) -> Result<Allocation> {
        outside_capture(&*self.driver, || {
            let memory = self.allocate(bytes.len(), None)?;
            // SAFETY: both ranges have this length, and the wait below ends the copy before either can go.
            unsafe {
                self.driver.copy(bytes.as_ptr(), memory.data(), bytes.len(), Direction::Upload, self.setup_stream)?
            };
            self.driver.synchronize(self.setup_stream)?;
            Ok(memory)
        })
    }
}

struct DeviceMemory {
    runtime: &'static Runtime,
    data: Shared<u8>,
    stream: Option<StreamHandle>,
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let driver = &*self.runtime.driver;
        // A device that cannot be bound, as in a forked child or at exit, has no memory left to free.
        if let Ok(_bound) = Binding::new(driver) {
            // SAFETY: this is the allocation's only owner, and the driver frees it after the work queued so far.
            outside_capture(driver, || unsafe { driver.free(self.data.0, self.stream) });
        }
    }
}

/// What a GPU context holds.
pub(crate) struct Gpu {
    pub(crate) runtime: &'static Runtime,
    pub(crate) faults: Faults,
    pub(crate) general: bool,
}

// SAFETY: each method is the driver's own or a kernel over the whole range, and the driver aligns to 256 bytes.
unsafe impl Accelerator for Gpu {
    fn device(&self) -> Device {
        self.runtime.info().device
    }

    fn allocate(&self, context: &Context, bytes: usize) -> Result<Allocation> {
        let _bound = Binding::new(&*self.runtime.driver)?;
        self.runtime.allocate(bytes, Some(context.stream()))
    }

    unsafe fn copy(&self, context: &Context, from: *const u8, to: *mut u8, bytes: usize, way: Direction) -> Result<()> {
        let driver = &*self.runtime.driver;
        let _bound = Binding::new(driver)?;
        // SAFETY: the caller's promise. Device memory is freed in stream order, and host memory is waited for.
        unsafe { driver.copy(from, to, bytes, way, context.stream())? };
        if way == Direction::Within { Ok(()) } else { driver.synchronize(context.stream()) }
    }

    unsafe fn pack(&self, context: &Context, from: View<'_>, to: *mut u8) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { crate::copy::pack(&Stream::new(self, context)?, from, to) }
    }

    unsafe fn zero(&self, context: &Context, data: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { Stream::new(self, context)?.zero(data, bytes) }
    }

    fn check(&self, context: &Context) -> Result<()> {
        Stream::new(self, context)?.check()
    }
}
