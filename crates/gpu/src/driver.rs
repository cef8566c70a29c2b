//! The calls that CUDA, HIP and the emulator have in common.

use crate::hopper::{self, ClusterGrid, OuterAxis, TensorMap, TmaDescriptor};
use fbgemm_codegen::Target;
use fbgemm_core::internal::backend::{Direction, StreamHandle};
use fbgemm_core::{Device, Error, ErrorKind, Result};
use std::ffi::c_void;

/// The facts about a GPU that launchers and users need.
#[derive(Clone, Debug)]
pub struct Info {
    pub device: Device,
    pub name: String,
    pub target: Target,
    pub warp: usize,
    pub num_sms: usize,
    pub memory: usize,
    pub driver_version: String,
}

/// A loaded kernel. It stays loaded until the process ends.
#[derive(Clone, Copy, Debug)]
pub struct Function(pub usize);

/// A point in a stream that another can wait for.
#[derive(Clone, Copy, Debug)]
pub struct EventHandle(pub usize);

/// Memory that both the host and kernels can reach, at one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostKind {
    /// Pinned in the host, so each access of a kernel crosses PCIe.
    Mapped,
    /// The driver moves its pages.
    Managed,
}

/// What a driver can be told about managed memory.
#[derive(Clone, Copy, Debug)]
pub enum Hint {
    /// By its number in `cudaMemoryAdvise`.
    Advice(u32),
    /// Move the pages now, in the stream's order.
    Prefetch,
}

/// What another process opens an allocation by.
pub type Handle = [u8; 64];

fn no_sharing(info: &Info) -> Error {
    Error::new(ErrorKind::Unavailable, format_args!("sharing memory needs an NVIDIA GPU, but this is {}", info.name))
}

fn no_managed_memory(info: &Info) -> Error {
    Error::new(ErrorKind::Unavailable, format_args!("{} has no managed memory here: use host-mapped memory", info.name))
}

/// One GPU's runtime. Except for `info` and `bind`, calls are made while the device is bound to the thread.
///
/// # Safety
/// Each method must do what it says: safe code relies on the memory that it hands out and on its ordering.
pub unsafe trait Driver: Send + Sync {
    fn info(&self) -> &Info;

    /// Makes the device current on this thread. Returns what to give to `restore`, unless it may stay current.
    fn bind(&self) -> Result<Option<usize>>;
    fn restore(&self, previous: usize);

    /// Sets whether this thread may make set-up calls while some stream is being captured into a graph, and returns
    /// the earlier setting. `None` allows them.
    fn exchange_capture_mode(&self, mode: Option<u32>) -> u32;

    /// Whether work that is enqueued on this handle now is known to run once, after all earlier work on the same handle.
    /// That is not so while a graph is captured, nor for a handle that means another stream on each thread.
    fn is_stream_ordered(&self, _stream: StreamHandle) -> bool {
        false
    }

    fn is_capturing(&self, _stream: StreamHandle) -> bool {
        false
    }

    /// Device memory that is usable in the order of `stream`, or at once if there is none.
    fn allocate(&self, bytes: usize, stream: Option<StreamHandle>) -> Result<*mut u8>;

    /// # Safety
    /// `data` must come from `allocate` with the same `stream`, and no later work may use it.
    unsafe fn free(&self, data: *mut u8, stream: Option<StreamHandle>);

    /// Pinned host memory that kernels can reach at the same address.
    fn allocate_mapped(&self, bytes: usize) -> Result<*mut u8>;

    fn allocate_host(&self, bytes: usize, kind: HostKind) -> Result<*mut u8> {
        if kind == HostKind::Mapped { self.allocate_mapped(bytes) } else { Err(no_managed_memory(self.info())) }
    }

    /// Waits for the device first.
    ///
    /// # Safety
    /// `data` must come from `allocate_host` with the same `kind`, and no later work may use it.
    unsafe fn free_host(&self, data: *mut u8, _kind: HostKind) {
        // SAFETY: the caller's promise.
        unsafe { self.free(data, None) }
    }

    /// Makes the host's own pages mapped memory, if the driver can.
    ///
    /// # Safety
    /// The pages must stay until `unpin`.
    unsafe fn pin(&self, _data: *mut u8, _bytes: usize) -> bool {
        false
    }

    /// Waits for the device first.
    ///
    /// # Safety
    /// `pin` must have succeeded on `data`, and no later work may use it.
    unsafe fn unpin(&self, _data: *mut u8) {}

    /// The handle of memory that `allocate` has made without a stream.
    fn export(&self, _data: *mut u8) -> Result<Handle> {
        Err(no_sharing(self.info()))
    }

    /// Maps another process's allocation, and returns its address and size.
    fn import(&self, _handle: &Handle) -> Result<(*mut u8, usize)> {
        Err(no_sharing(self.info()))
    }

    /// Waits for the device first.
    ///
    /// # Safety
    /// `data` must come from `import`, and no later work may use it.
    unsafe fn close_import(&self, _data: *mut u8) {}

    /// Lets this device's kernels reach what this process has allocated on another.
    fn reach(&self, _other: Device) -> Result<()> {
        Err(no_sharing(self.info()))
    }

    /// The hint is for this device, or else `for_host`. The driver refuses a range that is not managed memory.
    fn hint(&self, _data: *const u8, _bytes: usize, _hint: Hint, _for_host: bool, _stream: StreamHandle) -> Result<()> {
        Err(no_managed_memory(self.info()))
    }

    /// # Safety
    /// Both ranges must stay valid until the stream has passed the copy.
    unsafe fn copy(
        &self,
        from: *const u8,
        to: *mut u8,
        bytes: usize,
        way: Direction,
        stream: StreamHandle,
    ) -> Result<()>;

    /// # Safety
    /// The range must be device memory that stays valid until the stream has passed the call.
    unsafe fn zero(&self, data: *mut u8, bytes: usize, stream: StreamHandle) -> Result<()>;

    fn synchronize(&self, stream: StreamHandle) -> Result<()>;

    /// A stream of high priority that does not synchronize with the default stream. It is never destroyed.
    fn create_stream(&self) -> Result<StreamHandle>;
    fn create_event(&self) -> Result<EventHandle>;

    /// Makes the event stand for the work so far on `stream`.
    fn record(&self, event: EventHandle, stream: StreamHandle) -> Result<()>;

    /// Makes later work on `stream` wait for what the event stands for now.
    fn wait(&self, stream: StreamHandle, event: EventHandle) -> Result<()>;

    /// Loads a compiled image, and returns the kernels named `entries`.
    fn load(&self, image: &[u8], entries: &[&str]) -> Result<Vec<Function>>;

    /// # Safety
    /// `params` must point to the kernel's one parameter, of `size` bytes, and the kernel must be sound with it.
    unsafe fn launch(
        &self,
        function: Function,
        blocks: u32,
        threads: u32,
        params: *const c_void,
        size: usize,
        stream: StreamHandle,
    ) -> Result<()>;

    /// # Safety
    /// As for `launch`.
    unsafe fn launch_clusters(
        &self,
        _: Function,
        _: ClusterGrid,
        _threads: u32,
        _params: *const c_void,
        _: StreamHandle,
    ) -> Result<()> {
        Err(hopper::missing(self.info()))
    }

    fn tensor_map(&self, _: &TmaDescriptor, _: Option<[OuterAxis; 2]>) -> Result<TensorMap> {
        Err(hopper::missing(self.info()))
    }
}

/// Keeps a device current on this thread.
pub(crate) struct Binding<'a> {
    driver: &'a dyn Driver,
    previous: Option<usize>,
}

impl<'a> Binding<'a> {
    pub(crate) fn new(driver: &'a dyn Driver) -> Result<Self> {
        Ok(Self { driver, previous: driver.bind()? })
    }
}

impl Drop for Binding<'_> {
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            self.driver.restore(previous);
        }
    }
}

/// Runs one-time set-up or tear-down in a way that does not break a graph capture that is under way.
pub(crate) fn outside_capture<T>(driver: &dyn Driver, body: impl FnOnce() -> T) -> T {
    let mode = driver.exchange_capture_mode(None);
    let result = body();
    driver.exchange_capture_mode(Some(mode));
    result
}
