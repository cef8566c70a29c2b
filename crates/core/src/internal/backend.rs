//! What a GPU runtime or an embedding framework supplies to a [`Context`].

pub use crate::host::{check_room, prefer_huge_pages};
pub use crate::limits::memory_limit;

use crate::{Context, DType, Device, Result, View};
use std::any::Any;

/// Calls `gpu::function(context, ...)` on a GPU and `cpu::function(context, ...)` on the CPU, where those are modules
/// in the caller's scope. A crate built without its `gpu` feature refuses a GPU's context.
#[doc(hidden)]
#[macro_export]
macro_rules! __on_device {
    ($function:ident($context:expr $(, $argument:expr)*)) => {
        match $context.device() {
            $crate::Device::Cpu => cpu::$function($context $(, $argument)*),
            #[cfg(feature = "gpu")]
            _ => gpu::$function($context $(, $argument)*),
            #[cfg(not(feature = "gpu"))]
            device => Err($crate::Error::invalid("context", "on the cpu in a build without `cuda` or `rocm`", device)),
        }
    };
}

/// The most axes that a tensor can have.
pub const MAX_RANK: usize = 8;

/// The most elements that a GPU sorts at once, with room for a last tile. The CPU keeps to it too.
pub const MAX_SORTED: usize = (1 << 31) - (1 << 13);

/// Every allocation starts on a multiple of this, which is the widest load of any GPU kernel.
pub const ALIGNMENT: usize = 16;

/// A native stream handle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StreamHandle(pub usize);

impl StreamHandle {
    pub const DEFAULT: Self = Self(0);
}

/// Memory, and the handle whose release frees it.
pub struct Allocation {
    data: Shared<u8>,
    handle: Shared<()>,
    release: &'static Release,
}

/// How to release one kind of handle. The address of a `static` one stands for that kind.
pub struct Release(pub unsafe fn(*mut ()));

impl Allocation {
    /// # Safety
    /// `data` must be aligned to [`ALIGNMENT`] and, until `owner` drops, be the only way to the bytes asked for.
    /// It may be null if none were asked for.
    pub unsafe fn new<T: Send + Sync + 'static>(data: *mut u8, owner: T) -> Self {
        // SAFETY: the handle is that box, and is released once. The rest is the caller's promise.
        unsafe {
            let release = const { &Release(|handle| drop(Box::from_raw(handle.cast::<T>()))) };
            Self::of_handle(data, Box::into_raw(Box::new(owner)).cast(), release)
        }
    }

    /// As [`Allocation::new`], for an owner that is a pointer already, and so needs no box.
    ///
    /// # Safety
    /// As there, and it must be sound to release the handle once, on any thread.
    #[inline]
    pub unsafe fn of_handle(data: *mut u8, handle: *mut (), release: &'static Release) -> Self {
        let data = if data.is_null() { std::ptr::dangling_mut::<u128>().cast() } else { data };
        Self { data: Shared(data), handle: Shared(handle), release }
    }

    #[inline]
    pub fn data(&self) -> *mut u8 {
        self.data.0
    }

    /// Hands the handle over, if it is of this kind.
    #[inline]
    pub fn into_handle(self, release: &'static Release) -> Option<*mut ()> {
        std::ptr::eq(self.release, release).then(|| std::mem::ManuallyDrop::new(self).handle.0)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: whoever made this has promised it.
        unsafe { (self.release.0)(self.handle.0) }
    }
}

/// A pointer that the tasks of one `parallel_for` share. Each dereference says why it races with no other.
#[derive(Debug)]
pub struct Shared<T>(pub *mut T);

// SAFETY: holding an address is harmless on any thread; using it takes an `unsafe` block.
unsafe impl<T> Send for Shared<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Shared<T> {}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Shared<T> {}

impl<T> Shared<T> {
    /// The address of element `index`. Closures that call this capture the wrapper instead of its field.
    #[inline(always)]
    pub fn at(&self, index: usize) -> *mut T {
        self.0.wrapping_add(index)
    }
}

/// Replaces a context's own allocator.
///
/// # Safety
/// The memory must be on that device, aligned to [`ALIGNMENT`], large enough for the tensor, and used by nothing else.
pub unsafe trait Allocator: Send + Sync {
    /// Uninitialised memory for a contiguous tensor.
    fn allocate(&self, device: Device, dtype: DType, shape: &[usize]) -> Result<Allocation>;
}

/// The threads that CPU kernels run on.
///
/// # Safety
/// `run` must do as it says, since workers fill memory that is read as initialised afterwards.
pub unsafe trait Threads: Send + Sync {
    fn count(&self) -> usize;

    /// Calls `worker` at least once, on up to `workers` threads at a time, and returns when all calls have.
    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync));
}

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Upload,
    Download,
    Within,
}

/// One GPU. All work goes to the stream of the context that is passed in.
///
/// # Safety
/// `allocate` must keep the promise of [`Allocator`], and the other methods must write all that they are asked to.
pub unsafe trait Accelerator: Any + Send + Sync {
    fn device(&self) -> Device;

    fn allocate(&self, context: &Context, bytes: usize) -> Result<Allocation>;

    /// Host memory is no longer in use when this returns.
    ///
    /// # Safety
    /// Both ranges must be valid, disjoint and on the sides that `direction` says.
    unsafe fn copy(&self, context: &Context, from: *const u8, to: *mut u8, bytes: usize, way: Direction) -> Result<()>;

    /// Copies a strided view to row-major order.
    ///
    /// # Safety
    /// `from` must be on this device, and `to` have room for it there.
    unsafe fn pack(&self, context: &Context, from: View<'_>, to: *mut u8) -> Result<()>;

    /// # Safety
    /// The range must be writable memory on this device.
    unsafe fn zero(&self, context: &Context, data: *mut u8, bytes: usize) -> Result<()>;

    /// Waits for the stream, then reports any bad data that a kernel has met.
    fn check(&self, context: &Context) -> Result<()>;
}
