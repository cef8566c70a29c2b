//! Choosing the stream that a GPU's work goes to.

use fbgemm_core::internal::backend::StreamHandle;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, Error, Result};
use std::ffi::c_void;

/// The handle of a CUDA or HIP stream. It does not own the stream.
///
/// A context from [`open`](crate::open) works on the default stream, and a module on that of the context that made it.
///
/// ```no_run
/// use fbgemm::{Device, Stream};
///
/// let default = fbgemm::open(Device::Cuda(0))?;
/// // SAFETY: the stream is never destroyed, and no tensor passes between the two contexts.
/// let context = unsafe { Stream::new(&default)?.context(&default)? };
/// assert_eq!(context.to_vec::<f32>(&context.copy(&[1.0f32, 2.0])?)?, [1.0, 2.0]);
/// # Ok::<(), fbgemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias("CUstream", "cudaStream_t", "hipStream_t"))]
pub struct Stream(StreamHandle);

impl Stream {
    /// Makes a stream on the context's GPU. It has high priority, does not synchronize with the default stream, and
    /// lasts as long as the process, so make one for each worker and not for each request.
    pub fn new(context: &Context) -> Result<Self> {
        validate::named("Stream", || fbgemm_gpu::Stream::open(context)?.create_another().map(Self))
    }

    /// The stream that a context works on.
    pub fn of(context: &Context) -> Self {
        Self(context.stream())
    }

    /// Your own `CUstream`, `cudaStream_t` or `hipStream_t`.
    pub fn from_raw(stream: *mut c_void) -> Self {
        Self(StreamHandle(stream.expose_provenance()))
    }

    /// The handle as other libraries take it.
    pub fn as_raw(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0.0)
    }

    /// A context that works on this stream. It has the GPU and the strictness of `like`, and reports only the bad data
    /// of its own calls.
    ///
    /// # Safety
    /// - The stream must belong to that GPU's primary context, must be the same stream on every thread, and must
    ///   outlive the result and all that is made with it.
    /// - A tensor is written and freed in the order of the stream that made it. To use it on another one,
    ///   [order](Stream::order) that stream after its own first, and its own after that one before it is written or
    ///   dropped.
    ///
    /// # Errors
    /// If `like` is not on a GPU.
    pub unsafe fn context(self, like: &Context) -> Result<Context> {
        let context = validate::named("Stream", || fbgemm_gpu::Stream::open(like)?.runtime().context())?;
        // SAFETY: the caller's promise.
        Ok(unsafe { context.with_strict(like.is_strict()).with_stream(self.0) })
    }

    /// Makes later work in `then` wait for the work so far in `first`. The host does not wait.
    ///
    /// # Errors
    /// If the two are on different devices.
    pub fn order(first: &Context, then: &Context) -> Result<()> {
        validate::named("Stream", || {
            if first.device() != then.device() {
                return Err(Error::invalid(
                    "then",
                    format_args!("on {}, as `first` is", first.device()),
                    then.device(),
                ));
            }
            if first.stream() == then.stream() {
                return Ok(());
            }
            let done = fbgemm_gpu::Stream::open(first)?.record_event()?;
            fbgemm_gpu::Stream::open(then)?.wait_for(&done)
        })
    }
}
