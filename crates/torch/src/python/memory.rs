//! Host memory for Python to make tensors of.

use crate::{contexts, runtime_error, shim};
use fbgemm::{DType, Tensor};
use fbgemm_gpu::Stream;
use fbgemm_gpu::driver::{Hint, HostKind};
use pyo3::prelude::*;

/// Zeroed memory that a GPU and the host reach at one address.
#[pyclass(frozen, weakref, module = "fbgemm_gpu._native")]
pub struct HostMemory {
    #[pyo3(get)]
    managed: bool,
    memory: Tensor,
}

#[pymethods]
impl HostMemory {
    /// `on_host` keeps managed pages in the host, where the GPU reaches them without moving them.
    #[new]
    fn new(python: Python<'_>, ordinal: u32, bytes: usize, managed: bool, on_host: bool) -> PyResult<Self> {
        let allocate = || -> fbgemm::Result<Self> {
            let context = contexts::current(shim::gpu(ordinal))?;
            let (stream, kind) = (Stream::open(&context)?, if managed { HostKind::Managed } else { HostKind::Mapped });
            // SAFETY: the memory is the host's, and is cleared before anything can read it.
            let memory = unsafe { stream.in_host_memory(kind).uninit(DType::U8, &[bytes])? };
            if managed && on_host && bytes > 0 {
                // The host is the preferred place, and the GPU has access.
                stream.hint(memory.data(), bytes, Hint::Advice(3), true)?;
                stream.hint(memory.data(), bytes, Hint::Advice(5), false)?;
            }
            // SAFETY: the ranges are disjoint and inside the memory.
            let clear = |range: std::ops::Range<usize>| unsafe {
                memory.data::<u8>().add(range.start).write_bytes(0, range.len())
            };
            context.parallel_ranges(bytes, 1 << 24, &clear);
            Ok(Self { managed, memory })
        };
        python.detach(allocate).map_err(runtime_error)
    }

    #[getter]
    fn address(&self) -> usize {
        self.memory.data::<u8>().expose_provenance()
    }

    #[getter]
    fn bytes(&self) -> usize {
        self.memory.view().len()
    }

    /// Gives advice about a range of managed memory or, without any, moves it: to the GPU, or else `for_host`.
    fn hint(&self, start: usize, bytes: usize, advice: Option<u32>, ordinal: u32, for_host: bool) -> PyResult<()> {
        let hint = || {
            let (context, range) =
                (contexts::current(shim::gpu(ordinal))?, self.memory.view().narrow(0, start, bytes)?);
            Stream::open(&context)?.hint(range.as_ptr(), bytes, advice.map_or(Hint::Prefetch, Hint::Advice), for_host)
        };
        hint().map_err(runtime_error)
    }

    /// Keeps the memory's whole pages out of forked children.
    fn keep_from_children(&self) {
        // SAFETY: the pages are this memory's alone, and the advice changes no contents.
        unsafe {
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let skipped = self.memory.data::<u8>().align_offset(page).min(self.bytes());
            let bytes = (self.bytes() - skipped) / page * page;
            libc::madvise(self.memory.data::<u8>().add(skipped).cast(), bytes, libc::MADV_DONTFORK);
        }
    }
}
