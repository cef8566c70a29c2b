//! The HIP runtime API, through generated bindings that are loaded at run time.

use crate::driver::{Driver, EventHandle, Function, HostKind, Info};
use fbgemm_codegen::Target;
use fbgemm_core::internal::backend::{Direction, StreamHandle};
use fbgemm_core::{Device, Error, ErrorKind, Result};
use fbgemm_hip_sys::runtime::{self as sys, Hip};
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::{LazyLock, Once};

/// Makes a HIP call whose failure is an error.
macro_rules! call {
    ($hip:expr, $function:ident($($argument:expr),*)) => {
        status($hip, stringify!($function), $hip.$function($($argument),*))
    };
}

fn status(hip: &Hip, function: &str, code: sys::hipError_t) -> Result<()> {
    if code == sys::hipSuccess {
        return Ok(());
    }
    // SAFETY: HIP returns a static string for every code. Reading the last error clears it, so that it does not
    // surface in another user of the runtime.
    let name = unsafe {
        hip.hipGetLastError();
        CStr::from_ptr(hip.hipGetErrorName(code))
    };
    let kind = if code == sys::hipErrorOutOfMemory { ErrorKind::OutOfMemory } else { ErrorKind::Device };
    Err(Error::new(kind, format_args!("{function} failed with {}", name.to_string_lossy())))
}

fn unavailable(why: impl std::fmt::Display) -> Error {
    let advice = "ROCm needs an AMD GPU and ROCm 6 or later; set ROCM_PATH if that is not in /opt/rocm";
    Error::new(ErrorKind::Unavailable, format_args!("{why}: {advice}"))
}

fn library() -> Result<&'static Hip> {
    static LIBRARY: LazyLock<Option<Hip>> = LazyLock::new(|| {
        // SAFETY: a library of this name is the HIP runtime, whose headers the bindings come from.
        super::candidates("amdhip64")
            .find_map(|path| unsafe { Hip::from_library(libloading::Library::new(&path).ok()?).ok() })
    });
    LIBRARY.as_ref().ok_or_else(|| unavailable("libamdhip64.so was not found"))
}

/// Every AMD GPU.
pub fn devices() -> Result<Vec<Info>> {
    let hip = library()?;
    let mut count = 0;
    let mut version = 0;
    // SAFETY: the pointers are to locals.
    unsafe {
        call!(hip, hipGetDeviceCount(&mut count)).map_err(unavailable)?;
        call!(hip, hipRuntimeGetVersion(&mut version))?;
    }
    let text = |bytes: &[c_char]| bytes.iter().take_while(|&&byte| byte != 0).map(|&byte| byte as u8 as char).collect();
    let describe = |ordinal| {
        // SAFETY: the structure is plain data, and the versioned call fills exactly this layout.
        let properties = unsafe {
            let mut properties: sys::hipDeviceProp_tR0600 = std::mem::zeroed();
            call!(hip, hipGetDevicePropertiesR0600(&mut properties, ordinal))?;
            properties
        };
        // The name comes with settings, as in `gfx90a:sramecc+:xnack-`. Code built without them runs under any.
        let architecture: String = text(&properties.gcnArchName);
        Ok(Info {
            device: Device::Rocm(ordinal as u32),
            name: text(&properties.name),
            target: Target::Hip(architecture.split(':').next().unwrap_or_default().to_owned()),
            warp: properties.warpSize as usize,
            num_sms: properties.multiProcessorCount as usize,
            memory: properties.totalGlobalMem,
            driver_version: format!("HIP {}.{}", version / 10_000_000, version / 100_000 % 100),
        })
    };
    (0..count).map(describe).collect()
}

pub(super) struct Rocm {
    hip: &'static Hip,
    info: Info,
    ordinal: i32,
    pool: Once,
}

impl Rocm {
    pub(super) fn open(ordinal: u32) -> Result<Self> {
        let all = devices()?;
        let Some(info) = all.get(ordinal as usize).cloned() else {
            return Err(unavailable(format_args!("there is no rocm:{ordinal} among {} GPUs", all.len())));
        };
        Ok(Self { hip: library()?, info, ordinal: ordinal as i32, pool: Once::new() })
    }

    /// By default the pool gives freed memory back at each wait, and every step would map it again.
    fn keep_freed_memory(&self) {
        let mut pool = null_mut();
        let mut threshold = u64::MAX;
        // SAFETY: the pointers are to locals, and this attribute is a `u64`. A failure only costs speed.
        unsafe {
            if call!(self.hip, hipDeviceGetDefaultMemPool(&mut pool, self.ordinal)).is_ok() {
                self.hip.hipMemPoolSetAttribute(pool, sys::hipMemPoolAttrReleaseThreshold, (&raw mut threshold).cast());
            }
        }
    }
}

fn raw(stream: StreamHandle) -> sys::hipStream_t {
    stream.0 as _
}

// SAFETY: each method is the HIP call of the same meaning.
unsafe impl Driver for Rocm {
    fn info(&self) -> &Info {
        &self.info
    }

    fn bind(&self) -> Result<Option<usize>> {
        let mut current = 0;
        // SAFETY: the pointer is to a local.
        unsafe {
            call!(self.hip, hipGetDevice(&mut current))?;
            if current == self.ordinal {
                return Ok(None);
            }
            call!(self.hip, hipSetDevice(self.ordinal))?;
        }
        Ok(Some(current as usize))
    }

    fn restore(&self, previous: usize) {
        // SAFETY: the call takes no pointer.
        unsafe { self.hip.hipSetDevice(previous as i32) };
    }

    fn exchange_capture_mode(&self, mode: Option<u32>) -> u32 {
        let mut mode = mode.unwrap_or(sys::hipStreamCaptureModeRelaxed);
        // SAFETY: the pointer is to a local.
        unsafe { self.hip.hipThreadExchangeStreamCaptureMode(&mut mode) };
        mode
    }

    fn is_stream_ordered(&self, stream: StreamHandle) -> bool {
        const PER_THREAD: StreamHandle = StreamHandle(2);
        stream != PER_THREAD && !self.is_capturing(stream)
    }

    fn is_capturing(&self, stream: StreamHandle) -> bool {
        let mut capture = sys::hipStreamCaptureStatusActive;
        // SAFETY: the pointer is to a local, which keeps its value if the call fails.
        _ = unsafe { call!(self.hip, hipStreamIsCapturing(raw(stream), &mut capture)) };
        capture != sys::hipStreamCaptureStatusNone
    }

    fn allocate(&self, bytes: usize, stream: Option<StreamHandle>) -> Result<*mut u8> {
        let mut data = null_mut();
        let result = match stream {
            Some(stream) => {
                self.pool.call_once(|| self.keep_freed_memory());
                // SAFETY: the pointer is to a local.
                unsafe { call!(self.hip, hipMallocAsync(&mut data, bytes, raw(stream))) }
            }
            // SAFETY: as above.
            None => unsafe { call!(self.hip, hipMalloc(&mut data, bytes)) },
        };
        let explain = |error: Error| {
            Error::new(error.kind(), format_args!("cannot allocate {bytes} bytes on {}: {error}", self.info.device))
        };
        result.map(|()| data.cast()).map_err(explain)
    }

    unsafe fn free(&self, data: *mut u8, stream: Option<StreamHandle>) {
        // SAFETY: the caller's promise. `hipFree` waits for the device.
        unsafe {
            match stream {
                Some(stream) => self.hip.hipFreeAsync(data.cast(), raw(stream)),
                None => self.hip.hipFree(data.cast()),
            };
        }
    }

    fn allocate_mapped(&self, bytes: usize) -> Result<*mut u8> {
        let mut host = null_mut();
        let mut device = null_mut();
        // SAFETY: the pointers are to locals. Only coherent memory shows a running kernel's writes to the host.
        unsafe {
            call!(self.hip, hipHostMalloc(&mut host, bytes, sys::hipHostMallocMapped | sys::hipHostMallocCoherent))?;
            call!(self.hip, hipHostGetDevicePointer(&mut device, host, 0))?;
        }
        if host != device {
            return Err(unavailable("the GPU does not share the host's address space"));
        }
        Ok(host.cast())
    }

    unsafe fn free_host(&self, data: *mut u8, _kind: HostKind) {
        // SAFETY: the caller's promise. `hipHostFree` waits for the device.
        unsafe { self.hip.hipHostFree(data.cast()) };
    }

    unsafe fn copy(
        &self,
        from: *const u8,
        to: *mut u8,
        bytes: usize,
        way: Direction,
        stream: StreamHandle,
    ) -> Result<()> {
        let kind = match way {
            Direction::Upload => sys::hipMemcpyHostToDevice,
            Direction::Download => sys::hipMemcpyDeviceToHost,
            Direction::Within => sys::hipMemcpyDeviceToDevice,
        };
        // SAFETY: the caller's promise.
        unsafe { call!(self.hip, hipMemcpyAsync(to.cast(), from.cast(), bytes, kind, raw(stream))) }
    }

    unsafe fn zero(&self, data: *mut u8, bytes: usize, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.hip, hipMemsetAsync(data.cast(), 0, bytes, raw(stream))) }
    }

    fn synchronize(&self, stream: StreamHandle) -> Result<()> {
        // SAFETY: a context's stream is valid.
        unsafe { call!(self.hip, hipStreamSynchronize(raw(stream))) }
    }

    fn create_stream(&self) -> Result<StreamHandle> {
        let mut stream = null_mut();
        let mut least = 0;
        let mut greatest = 0;
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(self.hip, hipDeviceGetStreamPriorityRange(&mut least, &mut greatest))?;
            call!(self.hip, hipStreamCreateWithPriority(&mut stream, sys::hipStreamNonBlocking, greatest))?;
        }
        Ok(StreamHandle(stream as usize))
    }

    fn create_event(&self) -> Result<EventHandle> {
        let mut event = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.hip, hipEventCreateWithFlags(&mut event, sys::hipEventDisableTiming))? };
        Ok(EventHandle(event as usize))
    }

    fn record(&self, event: EventHandle, stream: StreamHandle) -> Result<()> {
        // SAFETY: streams and events are never destroyed while in use.
        unsafe { call!(self.hip, hipEventRecord(event.0 as _, raw(stream))) }
    }

    fn wait(&self, stream: StreamHandle, event: EventHandle) -> Result<()> {
        // SAFETY: as in `record`.
        unsafe { call!(self.hip, hipStreamWaitEvent(raw(stream), event.0 as _, 0)) }
    }

    fn load(&self, image: &[u8], entries: &[&str]) -> Result<Vec<Function>> {
        // HIP's documentation does not promise to copy the image, so it is kept as long as the module.
        let image = image.to_vec().leak();
        let mut module = null_mut();
        // SAFETY: the image is a whole code object, from the compiler, an `aot` build or a cache entry whose hash is right.
        unsafe { call!(self.hip, hipModuleLoadData(&mut module, image.as_ptr().cast()))? };
        let find = |entry: &&str| {
            let name = CString::new(*entry).unwrap_or_default();
            let mut function = null_mut();
            // SAFETY: the module is loaded, and the pointers are to locals.
            unsafe { call!(self.hip, hipModuleGetFunction(&mut function, module, name.as_ptr()))? };
            Ok(Function(function as usize))
        };
        entries.iter().map(find).collect()
    }

    unsafe fn launch(
        &self,
        function: Function,
        blocks: u32,
        threads: u32,
        params: *const c_void,
        _size: usize,
        stream: StreamHandle,
    ) -> Result<()> {
        let hip = self.hip;
        let function = function.0 as _;
        let mut params = params.cast_mut();
        // SAFETY: the caller's promise. HIP copies the parameter before it returns.
        unsafe {
            call!(
                hip,
                hipModuleLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, raw(stream), &mut params, null_mut())
            )
        }
    }
}
