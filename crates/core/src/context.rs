//! The execution context.

use crate::internal::backend::{Accelerator, Allocator, StreamHandle, Threads};
use crate::shape::Shape;
use crate::threads::Pool;
use crate::{DType, Device, Error, ErrorKind, Result, SimdLevel, Tensor, host};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// More threads than this is a mistake, and starting them would take minutes.
const MAX_THREADS: usize = 4096;

/// Where operators run: a device, with its allocator, and its threads or its stream. Clones are cheap.
#[derive(Clone)]
pub struct Context {
    accelerator: Option<Arc<dyn Accelerator>>,
    allocator: Option<Arc<dyn Allocator>>,
    threads: Arc<dyn Threads>,
    stream: StreamHandle,
    simd: SimdLevel,
    strict: bool,
}

impl Context {
    /// The CPU, with a thread per core and the best instruction set. No thread starts before it is needed.
    pub fn cpu() -> Self {
        Self {
            accelerator: None,
            allocator: None,
            threads: Pool::global(),
            stream: StreamHandle::default(),
            simd: SimdLevel::best(),
            strict: false,
        }
    }

    /// Uses `count` threads, the caller's included. Results do not depend on the count. A call from inside a rayon
    /// pool stays on its own thread.
    pub fn with_threads(self, count: usize) -> Result<Self> {
        if !(1..=MAX_THREADS).contains(&count) {
            return Err(Error::invalid("count", format_args!("from 1 to {MAX_THREADS} threads"), count));
        }
        Ok(self.with_thread_source(Pool::new(count)))
    }

    /// Uses one instruction set instead of the best.
    pub fn with_simd(mut self, level: SimdLevel) -> Result<Self> {
        if !level.is_available() {
            return Err(Error::new(ErrorKind::Unavailable, format_args!("this processor has no {level}")));
        }
        self.simd = level;
        Ok(self)
    }

    /// In strict mode a GPU operator waits for its kernels and reports bad data itself. Otherwise a later call or
    /// [`Context::check`] does. The CPU always reports at once.
    #[must_use]
    pub fn with_strict(mut self, strict: bool) -> Self {
        self.strict = strict;
        self
    }

    /// The device that operators run on and that their tensors must be on.
    #[inline]
    pub fn device(&self) -> Device {
        self.accelerator.as_ref().map_or(Device::Cpu, |accelerator| accelerator.device())
    }

    /// The number of threads that CPU kernels use.
    pub fn threads(&self) -> usize {
        self.threads.count()
    }

    /// The instruction set that CPU kernels use. This processor has it.
    pub fn simd(&self) -> SimdLevel {
        self.simd
    }

    /// Whether [strict mode](Context::with_strict) is on.
    pub fn is_strict(&self) -> bool {
        self.strict
    }

    /// Waits for all work so far, and reports bad data that a GPU kernel has met since the last report.
    pub fn check(&self) -> Result<()> {
        self.accelerator.as_ref().map_or(Ok(()), |accelerator| accelerator.check(self))
    }

    /// A tensor of zeros.
    pub fn zeros(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.allocate(dtype, shape, true)
    }

    fn allocate(&self, dtype: DType, extents: &[usize], zeroed: bool) -> Result<Tensor> {
        let shape = Shape::new(extents, dtype)?;
        let device = self.device();
        let bytes = shape.len() * dtype.size();
        // Our own zeros are untouched pages, of which a sparse table may have more than fit.
        if device == Device::Cpu && (!zeroed || self.allocator.is_some()) {
            host::check_room(bytes)?;
        }
        let memory = match (&self.allocator, &self.accelerator) {
            (Some(allocator), _) => allocator.allocate(device, dtype, extents)?,
            (None, Some(accelerator)) => accelerator.allocate(self, bytes)?,
            (None, None) => host::allocate(bytes, zeroed)?,
        };
        if device == Device::Cpu {
            host::prefer_huge_pages(memory.data(), bytes);
        }
        match &self.accelerator {
            _ if !zeroed || bytes == 0 => {}
            // SAFETY: these bytes were just allocated on that device.
            Some(accelerator) => unsafe { accelerator.zero(self, memory.data(), bytes)? },
            // SAFETY: these bytes were just allocated on the host.
            None if self.allocator.is_some() => unsafe { memory.data().write_bytes(0, bytes) },
            None => {}
        }
        Ok(Tensor { memory, dtype, device, shape })
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl Context {
    pub fn on(accelerator: Arc<dyn Accelerator>) -> Self {
        Self { accelerator: Some(accelerator), ..Self::cpu() }
    }

    pub fn with_allocator(mut self, allocator: Arc<dyn Allocator>) -> Self {
        self.allocator = Some(allocator);
        self
    }

    pub fn with_thread_source(mut self, threads: Arc<dyn Threads>) -> Self {
        self.threads = threads;
        self
    }

    /// # Safety
    /// `stream` must belong to this device and outlive the context and its tensors, and the caller must order its
    /// work against other streams that use the same memory.
    pub unsafe fn with_stream(mut self, stream: StreamHandle) -> Self {
        self.stream = stream;
        self
    }

    pub fn accelerator(&self) -> Option<&dyn Accelerator> {
        self.accelerator.as_deref()
    }

    pub fn stream(&self) -> StreamHandle {
        self.stream
    }

    /// # Safety
    /// Every element must be written before it is read, and before safe code gets the tensor.
    #[inline]
    pub unsafe fn uninit(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.allocate(dtype, shape, false)
    }

    /// Calls `task` once for each number below `tasks`. Idle threads take the next number, so uneven tasks balance.
    pub fn parallel_for(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        let workers = if tasks > 1 { self.threads().min(tasks) } else { 1 };
        if workers <= 1 {
            return (0..tasks).for_each(task);
        }
        let next = AtomicUsize::new(0);
        self.threads.run(workers, &|| {
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&i| i < tasks).for_each(task);
        });
    }

    /// Calls `task` on consecutive ranges of `grain` numbers that together cover `0..len`.
    pub fn parallel_ranges(&self, len: usize, grain: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
        self.parallel_for(len.div_ceil(grain), &|i| task(i * grain..len.min((i + 1) * grain)));
    }
}

impl Default for Context {
    fn default() -> Self {
        Self::cpu()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({}, {} threads, {})", self.device(), self.threads(), self.simd)
    }
}
