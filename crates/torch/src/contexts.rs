//! Contexts with torch's allocator, threads and current stream.

use crate::shim::{self, fetch, torch};
use crate::tensor::TorchAllocator;
use fbgemm::{Context, Device, Result};
use fbgemm_core::internal::backend::{StreamHandle, Threads};
use fbgemm_core::internal::lock;
use std::any::Any;
use std::borrow::Cow;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

static STRICT: AtomicBool = AtomicBool::new(false);

pub fn set_strict(strict: bool) {
    STRICT.store(strict, Ordering::Relaxed);
}

fn open(device: Device) -> Result<Context> {
    let context = match device {
        #[cfg(feature = "emulator")]
        _ if Some(device) == crate::emulation::device() => crate::emulation::open()?,
        _ => fbgemm::open(device)?,
    };
    Ok(context.with_allocator(Arc::new(TorchAllocator)).with_thread_source(Arc::new(TorchThreads)))
}

/// The context for an operator that this thread calls on `device`.
#[inline]
pub fn current(device: Device) -> Result<Cow<'static, Context>> {
    match CPU.get() {
        Some(Ok(context)) if device == Device::Cpu => Ok(Cow::Borrowed(context)),
        _ => find(device),
    }
}

/// It needs no lock, which a forked worker could inherit in a locked state.
static CPU: OnceLock<Result<Context>> = OnceLock::new();

static GPUS: Mutex<Vec<Context>> = Mutex::new(Vec::new());

/// The ordinals of the GPUs that an operator has run on.
pub fn open_gpus() -> Vec<u32> {
    let ordinal = |context: &Context| match context.device() {
        #[cfg(feature = "emulator")]
        device if crate::emulation::is_emulated(device) => None,
        Device::Cuda(ordinal) | Device::Rocm(ordinal) => Some(ordinal),
        _ => None,
    };
    lock(&GPUS).iter().filter_map(ordinal).collect()
}

fn find(device: Device) -> Result<Cow<'static, Context>> {
    let (Device::Cuda(ordinal) | Device::Rocm(ordinal)) = device else {
        return CPU.get_or_init(|| open(device)).as_ref().map(Cow::Borrowed).map_err(Clone::clone);
    };

    let context = {
        let mut gpus = lock(&GPUS);
        let known = gpus.iter().find(|context| context.device() == device).cloned();
        known.map_or_else(|| open(device).inspect(|context| gpus.push(context.clone())), Ok)?
    };
    let context = context.with_strict(STRICT.load(Ordering::Relaxed));
    if device == shim::cpu() {
        return Ok(Cow::Owned(context));
    }
    let mut stream = std::ptr::null_mut();
    // SAFETY: the pointer is to a local. torch's streams are never destroyed, and its users order work between them.
    unsafe {
        if torch()
            .gpu
            .as_ref()
            .is_none_or(|gpu| gpu.aoti_torch_get_current_cuda_stream(ordinal as i32, &mut stream) != 0)
        {
            return Err(shim::failure("aoti_torch_get_current_cuda_stream"));
        }
        Ok(Cow::Owned(context.with_stream(StreamHandle(stream as usize))))
    }
}

struct TorchThreads;

struct Job<'a> {
    worker: &'a (dyn Fn() + Sync),
    started: AtomicBool,
    /// A panic must not unwind through torch's thread pool.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: torch's loop returns when all its calls have, and the worker runs here if none was made.
unsafe impl Threads for TorchThreads {
    fn count(&self) -> usize {
        // SAFETY: the call only writes its result.
        unsafe { fetch!(torch_get_num_threads()) }.map_or(1, |count| count.max(1) as usize)
    }

    fn run(&self, workers: usize, worker: &(dyn Fn() + Sync)) {
        unsafe extern "C" fn work(_begin: i64, _end: i64, job: *mut c_void) {
            // SAFETY: `run` passes its own job, and waits for all calls.
            let job = unsafe { &*job.cast::<Job<'_>>() };
            job.started.store(true, Ordering::Relaxed);
            if let Err(panic) = catch_unwind(AssertUnwindSafe(job.worker)) {
                *lock(&job.panic) = Some(panic);
            }
        }
        let job = Job { worker, started: AtomicBool::new(false), panic: Mutex::new(None) };
        // SAFETY: the job outlives the call, and is only used through a shared reference.
        unsafe {
            torch().shim.torch_parallel_for(
                0,
                workers as i64,
                1,
                Some(work),
                std::ptr::from_ref(&job).cast_mut().cast(),
            )
        };
        if let Some(panic) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(panic);
        }
        if !job.started.into_inner() {
            worker();
        }
    }
}
