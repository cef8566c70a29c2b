//! The launch interface.

use crate::device::Gpu;
use crate::driver::{Binding, Driver, Info, outside_capture};
use crate::hopper::ClusterGrid;
use crate::{Describe, FaultSink, lock};
use fbgemm_codegen::{Entry, Variant};
use fbgemm_core::internal::backend::StreamHandle;
use fbgemm_core::{Context, DType, Error, Result, Tensor};
use std::any::Any;
use std::collections::hash_map::Entry as MapEntry;

/// The most blocks that any block size allows: HIP needs blocks times threads to fit in 32 bits.
const MAX_BLOCKS: usize = u32::MAX as usize / 1024;

/// The blocks for a grid-stride kernel, which loops over `work` items, `per_block` at a time, on a grid of any size.
pub fn grid_stride_blocks(work: usize, per_block: usize) -> usize {
    work.div_ceil(per_block).clamp(1, MAX_BLOCKS)
}

/// A stream of a GPU that is current on this thread.
pub struct Stream<'a> {
    pub(crate) gpu: &'a Gpu,
    context: &'a Context,
    pub(crate) handle: StreamHandle,
    /// The most blocks of a launch.
    max_blocks: usize,
    _bound: Option<Binding<'a>>,
}

impl<'a> Stream<'a> {
    pub(crate) fn new(gpu: &'a Gpu, context: &'a Context) -> Result<Self> {
        let bound = Binding::new(&*gpu.runtime.driver)?;
        Ok(Self { gpu, context, handle: context.stream(), max_blocks: usize::MAX, _bound: Some(bound) })
    }

    /// Runs an operator's launches on the context's GPU. Bad data that an earlier operator has met is reported
    /// first, before anything changes; in strict mode this operator's own is reported too.
    pub fn run<T>(context: &'a Context, body: impl FnOnce(&Stream<'a>) -> Result<T>) -> Result<T> {
        let stream = Self::open(context)?;
        stream.gpu.faults.report(&stream)?;
        let result = body(&stream)?;
        if context.is_strict() {
            stream.check()?;
        }
        Ok(result)
    }

    /// A stream that reports nothing, for launches that must follow earlier ones whatever those have met.
    pub fn open(context: &'a Context) -> Result<Self> {
        let gpu = context.accelerator().and_then(|accelerator| (accelerator as &dyn Any).downcast_ref::<Gpu>());
        Self::new(gpu.ok_or_else(|| Error::invalid("context", "on a GPU", context.device()))?, context)
    }

    pub(crate) fn driver(&self) -> &'static dyn Driver {
        &*self.gpu.runtime.driver
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.driver().synchronize(self.handle)?;
        self.gpu.faults.report(self)
    }

    pub fn info(&self) -> &Info {
        self.driver().info()
    }

    pub fn context(&self) -> &'a Context {
        self.context
    }

    /// Memory of one size that is kept under this name for this stream, and is zero at first. There is none unless the
    /// handle is [stream-ordered](Driver::is_stream_ordered). Other threads' launches may come between two of the caller's.
    pub fn persistent_workspace(&self, name: &'static str, bytes: usize) -> Result<Option<*mut u8>> {
        if !self.driver().is_stream_ordered(self.handle) {
            return Ok(None);
        }
        let runtime = self.gpu.runtime;
        Ok(Some(match lock(&runtime.workspaces).entry((self.handle, name)) {
            MapEntry::Occupied(entry) => entry.get().data(),
            MapEntry::Vacant(entry) => entry.insert(runtime.upload_now(&vec![0; bytes])?).data(),
        }))
    }

    /// Where a kernel records bad data: as an error if `fatal`, else as a logged warning.
    pub fn fault_sink(&self, operator: &'static str, describe: Describe, fatal: bool) -> FaultSink {
        self.gpu.faults.sink(operator, describe, fatal)
    }

    /// Working memory for kernels, in the order of the context's stream.
    ///
    /// # Safety
    /// The memory is uninitialised, so the tensor must not reach safe code.
    pub unsafe fn scratch(&self, bytes: usize) -> Result<Tensor> {
        // SAFETY: the caller's promise.
        unsafe { self.context.uninit(DType::U8, &[bytes]) }
    }

    /// # Safety
    /// The range must be writable memory on this device.
    pub unsafe fn zero(&self, data: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise; device memory is freed in stream order.
        unsafe { self.driver().zero(data, bytes, self.handle) }
    }

    /// Compiles and loads a kernel now. Loading waits for running kernels, which may be waiting for this one.
    pub fn load(&self, variant: Variant) -> Result<()> {
        self.gpu.runtime.loader.function(self.driver(), variant, 0).map(drop)
    }

    /// Runs `body` while other threads compile any of these variants that are new, so that a first call waits only for
    /// the slowest of its kernels.
    pub fn compile_beside<T>(&self, variants: impl IntoIterator<Item = Variant>, body: impl FnOnce() -> T) -> T {
        let variants = variants.into_iter().map(|variant| self.launched(variant));
        self.gpu.runtime.loader.compile_beside(&self.info().target, variants, body)
    }

    fn launched(&self, variant: Variant) -> Variant {
        if self.gpu.general { variant.template.general() } else { variant }
    }

    /// Launches one kernel, compiling it first if need be.
    ///
    /// # Safety
    /// With these parameters and this many blocks, the kernel must touch only memory that it may.
    pub unsafe fn launch<P>(&self, entry: Entry<P>, blocks: usize, params: &P) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.start(entry, blocks, params, None) }
    }

    /// A programmatic dependent launch: on Hopper, blocks may start while the stream's previous kernel ends. They take
    /// any room as it comes free, so a small grid is spread evenly only if each reserves `spare_shared` bytes.
    ///
    /// # Safety
    /// As for [`Stream::launch`], and the kernel must call `grid_dependency_wait` before it relies on memory or writes it.
    pub unsafe fn launch_pdl<P>(&self, entry: Entry<P>, blocks: usize, spare_shared: u32, params: &P) -> Result<()> {
        let pdl_shared = self.info().target.is_hopper().then_some(spare_shared);
        // SAFETY: the caller's promise.
        unsafe { self.start(entry, blocks, params, pdl_shared) }
    }

    /// # Safety
    /// As for the launches.
    unsafe fn start<P>(&self, entry: Entry<P>, blocks: usize, params: &P, pdl_shared: Option<u32>) -> Result<()> {
        let threads = entry.threads;
        if blocks.checked_mul(threads as usize).is_none_or(|total| total > u32::MAX as usize) {
            let found = format_args!("{blocks} blocks of {threads} for {}", entry.name());
            return Err(Error::invalid("grid", "below 2^32 threads", found));
        }
        if blocks == 0 {
            return Ok(());
        }
        let variant = self.launched(entry.variant);
        let function = self.gpu.runtime.loader.function(self.driver(), variant, entry.index)?;
        let count = blocks.min(self.max_blocks) as u32;
        let params = std::ptr::from_ref(params).cast();
        // SAFETY: the caller's promise, and the entry's parameter is declared from `P`.
        unsafe {
            if let Some(shared_bytes) = pdl_shared {
                let grid = ClusterGrid { clusters: count, blocks_per_cluster: 1, shared_bytes, pdl: true };
                return self.driver().launch_clusters(function, grid, threads, params, self.handle);
            }
            self.driver().launch(function, count, threads, params, size_of::<P>(), self.handle)
        }
    }

    pub fn handle(&self) -> StreamHandle {
        self.handle
    }

    /// Another stream of this GPU. It is never destroyed.
    pub fn create_another(&self) -> Result<StreamHandle> {
        outside_capture(self.driver(), || self.driver().create_stream())
    }

    pub fn runtime(&self) -> &'static crate::Runtime {
        self.gpu.runtime
    }

    /// Runs `body` on a stream that no graph captures, and waits for it. It must not allocate.
    pub fn outside_graph(&self, body: impl FnOnce(&Stream<'_>) -> Result<()>) -> Result<()> {
        let now = Stream { handle: self.gpu.runtime.setup_stream, _bound: None, ..*self };
        outside_capture(self.driver(), || body(&now).and_then(|()| self.driver().synchronize(now.handle)))
    }

    /// Runs `side` on a second stream while `main` runs on this one, and joins them. Both see all earlier work.
    ///
    /// `side` must not allocate or free: its memory is made before this call and dropped after it. Its kernels get
    /// only `blocks_per_sm` blocks on each SM, so that `main`'s fit beside them, and must take a grid of any size.
    pub fn overlap<T>(
        &self,
        blocks_per_sm: usize,
        side: impl FnOnce(&Stream<'_>) -> Result<()>,
        main: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let driver = self.driver();
        let (stream, event) = match lock(&self.gpu.runtime.side_streams).entry(self.handle) {
            MapEntry::Occupied(entry) => *entry.get(),
            MapEntry::Vacant(entry) => *entry
                .insert(outside_capture(driver, || Ok::<_, Error>((driver.create_stream()?, driver.create_event()?)))?),
        };
        // Threads that share a stream share its event, so recording and waiting are one step.
        let order = |source, waiter| {
            let _event = lock(&self.gpu.runtime.side_streams);
            driver.record(event, source).and_then(|()| driver.wait(waiter, event))
        };
        order(self.handle, stream)?;
        let beside = Stream { handle: stream, max_blocks: blocks_per_sm * self.info().num_sms, _bound: None, ..*self };
        let result = side(&beside).and_then(|()| main());
        order(stream, self.handle)?;
        result
    }
}
