//! The CUDA driver API, through cudarc's run-time loader.

use crate::driver::{Driver, EventHandle, Function, Handle, Hint, HostKind, Info};
use crate::hopper::{ClusterGrid, OuterAxis, TensorMap, TmaDescriptor};
use crate::lock;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult, CUstreamCaptureMode as CaptureMode};
use fbgemm_codegen::Target;
use fbgemm_core::internal::backend::{Direction, StreamHandle};
use fbgemm_core::{Device, Error, ErrorKind, Result};
use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, Once};

/// cudarc panics on a missing symbol, and this version has all that are used here.
const OLDEST_VERSION: i32 = 12000;
/// The prelude's conversions need Ampere.
const OLDEST_CAPABILITY: u32 = 80;
/// The variable that has a card run an earlier one's kernels, as PTX.
const TARGET_VARIABLE: &str = "FBGEMM_RS_TARGET";

/// Makes a driver call whose failure is an error.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        status(stringify!($function), sys::$function($($argument),*))
    };
}

fn status(function: &str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(Error::new(ErrorKind::Device, format_args!("{function} failed with {result:?}"))),
    }
}

fn unavailable(why: impl std::fmt::Display) -> Error {
    let advice = "CUDA needs an NVIDIA GPU and the NVIDIA driver, version 525 or later";
    Error::new(ErrorKind::Unavailable, format_args!("{why}: {advice}"))
}

/// Starts the driver and returns its CUDA version, as 1000 * major + 10 * minor.
pub(super) fn version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the library is present before any call into it, and the one pointer is to a local.
    unsafe {
        if !sys::is_culib_present() {
            return Err(unavailable("libcuda.so.1 was not found"));
        }
        call!(cuInit(0)).and_then(|()| call!(cuDriverGetVersion(&mut version))).map_err(unavailable)?;
    }
    if version < OLDEST_VERSION {
        return Err(unavailable(format_args!("the driver supports only CUDA {}", version / 1000)));
    }
    Ok(version)
}

/// Every NVIDIA GPU. No context is made.
pub fn devices() -> Result<Vec<Info>> {
    let version = version()?;
    let mut count = 0;
    // SAFETY: the driver has started, and the pointer is to a local.
    unsafe { call!(cuDeviceGetCount(&mut count))? };
    (0..count).map(|ordinal| describe(ordinal, version)).collect()
}

fn describe(ordinal: i32, version: i32) -> Result<Info> {
    let mut device = 0;
    let mut name = [0u8; 256];
    let mut memory = 0;
    // SAFETY: the driver has started, and every pointer is to a local of the size that the call is told.
    unsafe {
        call!(cuDeviceGet(&mut device, ordinal))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        call!(cuDeviceTotalMem_v2(&mut memory, device))?;
        let attribute = |which| {
            let mut value = 0;
            call!(cuDeviceGetAttribute(&mut value, which, device)).map(|()| value as u32)
        };
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok(Info {
            device: Device::Cuda(ordinal as u32),
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            target: Target::Cuda(10 * major + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?),
            warp: 32,
            num_sms: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            memory,
            driver_version: format!("CUDA {}.{}", version / 1000, version % 1000 / 10),
        })
    }
}

fn chosen_target(name: &str, own: &Target) -> Result<Target> {
    match (name.parse(), own) {
        (Ok(Target::Ptx(chosen)), &Target::Cuda(own)) if (OLDEST_CAPABILITY..=own).contains(&chosen) => {
            Ok(Target::Ptx(chosen))
        }
        _ => Err(Error::invalid(TARGET_VARIABLE, format_args!("from compute_80 to this card's, which is {own}"), name)),
    }
}

pub(super) struct Cuda {
    info: Info,
    device: sys::CUdevice,
    context: usize,
    pool: Once,
    /// The shared memory that each kernel has been allowed at launch.
    shared_limits: Mutex<HashMap<usize, u32>>,
}

impl Cuda {
    pub(super) fn open(ordinal: u32) -> Result<Self> {
        let all = devices()?;
        let Some(mut info) = all.get(ordinal as usize).cloned() else {
            return Err(unavailable(format_args!("there is no cuda:{ordinal} among {} GPUs", all.len())));
        };
        if matches!(info.target, Target::Cuda(capability) if capability < OLDEST_CAPABILITY) {
            let message = format_args!("{} is {}, and the kernels need sm_80 or later", info.name, info.target);
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        if let Some(name) = std::env::var_os(TARGET_VARIABLE).filter(|name| !name.is_empty()) {
            info.target = chosen_target(&name.to_string_lossy(), &info.target)?;
        }
        let mut device = 0;
        let mut context = null_mut();
        // SAFETY: the driver has started, and the pointers are to locals.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as i32))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(Self { info, device, context: context as usize, pool: Once::new(), shared_limits: Mutex::default() })
    }

    /// By default the pool gives freed memory back at each wait, and every step would map it again.
    fn keep_freed_memory(&self) {
        let mut pool = null_mut();
        let mut threshold = u64::MAX;
        let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: the pointers are to locals, and this attribute is a `u64`. A failure only costs speed.
        unsafe {
            if sys::cuDeviceGetDefaultMemPool(&mut pool, self.device) == CUresult::CUDA_SUCCESS {
                sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast());
            }
        }
    }
}

fn raw(stream: StreamHandle) -> sys::CUstream {
    stream.0 as _
}

// SAFETY: each method is the driver call of the same meaning.
unsafe impl Driver for Cuda {
    fn info(&self) -> &Info {
        &self.info
    }

    fn bind(&self) -> Result<Option<usize>> {
        let mut current = null_mut();
        // SAFETY: the pointer is to a local, and the retained context is never released.
        unsafe {
            call!(cuCtxGetCurrent(&mut current))?;
            if current as usize == self.context {
                return Ok(None);
            }
            call!(cuCtxSetCurrent(self.context as _))?;
        }
        // A thread without a context counts as being on the first device. Only there may ours stay current.
        let may_stay = current.is_null() && self.info.device == Device::Cuda(0);
        Ok((!may_stay).then_some(current as usize))
    }

    fn restore(&self, previous: usize) {
        // SAFETY: the context, or none, was current on this thread a moment ago.
        unsafe { sys::cuCtxSetCurrent(previous as _) };
    }

    fn exchange_capture_mode(&self, mode: Option<u32>) -> u32 {
        let mut mode = match mode {
            Some(0) => CaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
            Some(1) => CaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
            _ => CaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        };
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
        mode as u32
    }

    fn is_stream_ordered(&self, stream: StreamHandle) -> bool {
        const PER_THREAD: StreamHandle = StreamHandle(2);
        stream != PER_THREAD && !self.is_capturing(stream)
    }

    fn is_capturing(&self, stream: StreamHandle) -> bool {
        // The default stream cannot be captured.
        if stream == StreamHandle::DEFAULT {
            return false;
        }
        let mut capture = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
        // SAFETY: the pointer is to a local, which keeps its value if the call fails.
        unsafe { sys::cuStreamIsCapturing(raw(stream), &mut capture) };
        capture != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
    }

    fn allocate(&self, bytes: usize, stream: Option<StreamHandle>) -> Result<*mut u8> {
        let mut data = 0;
        let result = match stream {
            // Asking the pool for the impossible takes it long to refuse.
            _ if bytes > self.info.memory => CUresult::CUDA_ERROR_OUT_OF_MEMORY,
            Some(stream) => {
                self.pool.call_once(|| self.keep_freed_memory());
                // SAFETY: the pointer is to a local.
                unsafe { sys::cuMemAllocAsync(&mut data, bytes, raw(stream)) }
            }
            // SAFETY: as above.
            None => unsafe { sys::cuMemAlloc_v2(&mut data, bytes) },
        };
        if result == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            let message = format_args!("cannot allocate {bytes} bytes on {}", self.info.device);
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        status("cuMemAlloc", result).map(|()| data as *mut u8)
    }

    unsafe fn free(&self, data: *mut u8, stream: Option<StreamHandle>) {
        // SAFETY: the caller's promise. `cuMemFree` waits for the device.
        unsafe {
            match stream {
                Some(stream) => sys::cuMemFreeAsync(data as u64, raw(stream)),
                None => sys::cuMemFree_v2(data as u64),
            };
        }
    }

    fn allocate_mapped(&self, bytes: usize) -> Result<*mut u8> {
        let mut data = null_mut();
        // SAFETY: the pointer is to a local. With unified addressing, the device's address is the host's.
        unsafe { call!(cuMemHostAlloc(&mut data, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP)) }.map(|()| data.cast())
    }

    fn allocate_host(&self, bytes: usize, kind: HostKind) -> Result<*mut u8> {
        let mut data = 0;
        let global = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        let made = match kind {
            HostKind::Mapped => self.allocate_mapped(bytes),
            // SAFETY: the pointer is to a local.
            HostKind::Managed => unsafe { call!(cuMemAllocManaged(&mut data, bytes, global)) }.map(|()| data as _),
        };
        made.map_err(|error| {
            Error::new(ErrorKind::OutOfMemory, format_args!("cannot allocate {bytes} bytes of host memory: {error}"))
        })
    }

    unsafe fn free_host(&self, data: *mut u8, kind: HostKind) {
        // SAFETY: the caller's promise, and no kernel runs after the wait.
        unsafe {
            sys::cuCtxSynchronize();
            match kind {
                HostKind::Mapped => sys::cuMemFreeHost(data.cast()),
                HostKind::Managed => sys::cuMemFree_v2(data as u64),
            };
        }
    }

    unsafe fn pin(&self, data: *mut u8, bytes: usize) -> bool {
        let mut same_address = 0;
        let flags = sys::CU_MEMHOSTREGISTER_DEVICEMAP | sys::CU_MEMHOSTREGISTER_PORTABLE;
        let attribute = Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
        // SAFETY: the caller's promise, and the pointer is to a local.
        unsafe {
            sys::cuDeviceGetAttribute(&mut same_address, attribute, self.device);
            same_address != 0 && call!(cuMemHostRegister_v2(data.cast(), bytes, flags)).is_ok()
        }
    }

    unsafe fn unpin(&self, data: *mut u8) {
        // SAFETY: the caller's promise, and no kernel runs after the wait.
        unsafe {
            sys::cuCtxSynchronize();
            sys::cuMemHostUnregister(data.cast());
        }
    }

    fn export(&self, data: *mut u8) -> Result<Handle> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the pointer is to a local, and the driver checks the address.
        unsafe { call!(cuIpcGetMemHandle(&mut handle, data as u64)) }.map(|()| bytemuck::cast(handle.reserved))
    }

    fn import(&self, handle: &Handle) -> Result<(*mut u8, usize)> {
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(*handle) };
        let mut data = 0;
        let mut bytes = 0;
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let mut start = 0;
        // SAFETY: the pointers are to locals, and the driver checks the handle.
        unsafe {
            call!(cuIpcOpenMemHandle_v2(&mut data, handle, flags))?;
            call!(cuMemGetAddressRange_v2(&mut start, &mut bytes, data))?;
        }
        Ok((data as *mut u8, bytes - (data - start) as usize))
    }

    unsafe fn close_import(&self, data: *mut u8) {
        // SAFETY: the caller's promise, and no kernel runs after the wait.
        unsafe {
            sys::cuCtxSynchronize();
            sys::cuIpcCloseMemHandle(data as u64);
        }
    }

    fn reach(&self, other: Device) -> Result<()> {
        let Device::Cuda(ordinal) = other else { return Err(Error::invalid("device", "an NVIDIA GPU", other)) };
        // SAFETY: the other context is retained, and never released.
        match unsafe { sys::cuCtxEnablePeerAccess(Self::open(ordinal)?.context as _, 0) } {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            result => status("cuCtxEnablePeerAccess", result),
        }
    }

    fn hint(&self, data: *const u8, bytes: usize, hint: Hint, for_host: bool, stream: StreamHandle) -> Result<()> {
        type Advise = unsafe extern "C" fn(u64, usize, u32, sys::CUdevice) -> CUresult;
        type Prefetch = unsafe extern "C" fn(u64, usize, sys::CUdevice, sys::CUstream) -> CUresult;
        const HOST: sys::CUdevice = -1;
        let device = if for_host { HOST } else { self.device };
        let missing = |error| Error::new(ErrorKind::Unavailable, format_args!("the driver takes no hints: {error}"));
        // SAFETY: each symbol gets its documented type. The driver checks the range, and changes no contents. cudarc
        // has only the second versions of these calls, which drivers before CUDA 12.2 lack.
        unsafe {
            match hint {
                Hint::Prefetch => {
                    let prefetch = sys::culib().get::<Prefetch>(b"cuMemPrefetchAsync").map_err(missing)?;
                    status("cuMemPrefetchAsync", prefetch(data as u64, bytes, device, raw(stream)))
                }
                Hint::Advice(advice @ 1..=6) => {
                    let advise = sys::culib().get::<Advise>(b"cuMemAdvise").map_err(missing)?;
                    status("cuMemAdvise", advise(data as u64, bytes, advice, device))
                }
                Hint::Advice(other) => Err(Error::invalid("advice", "from 1 to 6", other)),
            }
        }
    }

    unsafe fn copy(
        &self,
        from: *const u8,
        to: *mut u8,
        bytes: usize,
        way: Direction,
        stream: StreamHandle,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match way {
                Direction::Upload => call!(cuMemcpyHtoDAsync_v2(to as u64, from.cast(), bytes, raw(stream))),
                Direction::Download => call!(cuMemcpyDtoHAsync_v2(to.cast(), from as u64, bytes, raw(stream))),
                Direction::Within => call!(cuMemcpyDtoDAsync_v2(to as u64, from as u64, bytes, raw(stream))),
            }
        }
    }

    unsafe fn zero(&self, data: *mut u8, bytes: usize, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemsetD8Async(data as u64, 0, bytes, raw(stream))) }
    }

    fn synchronize(&self, stream: StreamHandle) -> Result<()> {
        // SAFETY: a context's stream is valid.
        unsafe { call!(cuStreamSynchronize(raw(stream))) }
    }

    fn create_stream(&self) -> Result<StreamHandle> {
        let mut stream = null_mut();
        let mut least = 0;
        let mut greatest = 0;
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
            call!(cuStreamCreateWithPriority(
                &mut stream,
                sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32,
                greatest
            ))?;
        }
        Ok(StreamHandle(stream as usize))
    }

    fn create_event(&self) -> Result<EventHandle> {
        let mut event = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))? };
        Ok(EventHandle(event as usize))
    }

    fn record(&self, event: EventHandle, stream: StreamHandle) -> Result<()> {
        // SAFETY: streams and events are never destroyed while in use.
        unsafe { call!(cuEventRecord(event.0 as _, raw(stream))) }
    }

    fn wait(&self, stream: StreamHandle, event: EventHandle) -> Result<()> {
        // SAFETY: as in `record`.
        unsafe { call!(cuStreamWaitEvent(raw(stream), event.0 as _, 0)) }
    }

    fn load(&self, image: &[u8], entries: &[&str]) -> Result<Vec<Function>> {
        let mut module = null_mut();
        // SAFETY: the image is a whole cubin, from the compiler, an `aot` build or a cache entry whose hash is right.
        unsafe { call!(cuModuleLoadData(&mut module, image.as_ptr().cast()))? };
        let find = |entry: &&str| {
            let name = CString::new(*entry).unwrap_or_default();
            let mut function = null_mut();
            // SAFETY: the module is loaded, and the pointers are to locals.
            unsafe { call!(cuModuleGetFunction(&mut function, module, name.as_ptr()))? };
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
        let function = function.0 as _;
        let mut params = params.cast_mut();
        // SAFETY: the caller's promise. The driver copies the parameter before it returns.
        unsafe { call!(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, raw(stream), &mut params, null_mut())) }
    }

    unsafe fn launch_clusters(
        &self,
        function: Function,
        grid: ClusterGrid,
        threads: u32,
        params: *const c_void,
        stream: StreamHandle,
    ) -> Result<()> {
        use sys::CUlaunchAttributeID::*;
        // SAFETY: the caller's promise. Attributes are plain numbers, and the driver copies them and the parameter.
        unsafe {
            let mut shared_limits = lock(&self.shared_limits);
            let allowed = shared_limits.entry(function.0).or_default();
            if grid.shared_bytes > *allowed {
                let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                call!(cuFuncSetAttribute(function.0 as _, limit, grid.shared_bytes as i32))?;
                *allowed = grid.shared_bytes;
            }
            drop(shared_limits);
            let mut attributes: [sys::CUlaunchAttribute; 2] = std::mem::zeroed();
            let [pdl, cluster] = &mut attributes;
            pdl.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            pdl.value.programmaticStreamSerializationAllowed = grid.pdl.into();
            cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            cluster.value.clusterDim.x = grid.blocks_per_cluster;
            cluster.value.clusterDim.y = 1;
            cluster.value.clusterDim.z = 1;
            let config = sys::CUlaunchConfig {
                gridDimX: grid.clusters * grid.blocks_per_cluster,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: grid.shared_bytes,
                hStream: raw(stream),
                attrs: attributes.as_mut_ptr(),
                numAttrs: if grid.blocks_per_cluster > 1 { 2 } else { 1 },
            };
            call!(cuLaunchKernelEx(&config, function.0 as _, &mut params.cast_mut(), null_mut()))
        }
    }

    fn tensor_map(&self, descriptor: &TmaDescriptor, outer: Option<[OuterAxis; 2]>) -> Result<TensorMap> {
        use sys::{CUtensorMapDataType::*, CUtensorMapSwizzle::*};
        let element = match descriptor.element {
            1 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4 => CU_TENSOR_MAP_DATA_TYPE_UINT32,
            _ => CU_TENSOR_MAP_DATA_TYPE_UINT64,
        };
        let swizzle = match (descriptor.swizzled, descriptor.tile[0] * descriptor.element) {
            (false, _) => CU_TENSOR_MAP_SWIZZLE_NONE,
            (true, 32) => CU_TENSOR_MAP_SWIZZLE_32B,
            (true, 64) => CU_TENSOR_MAP_SWIZZLE_64B,
            (true, _) => CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let mut map = TensorMap::UNUSED;
        let [x, y, z] = descriptor.extents;
        let [fourth, fifth] = outer.unwrap_or([OuterAxis { extent: 1, pitch: 0 }; 2]);
        let extents = [x, y, z, fourth.extent, fifth.extent];
        let pitches = [descriptor.pitches[0], descriptor.pitches[1], fourth.pitch, fifth.pitch];
        let tile = [descriptor.tile[0], descriptor.tile[1], 1, 1, 1];
        // SAFETY: the map has the driver's size and alignment, and each list has the length that five axes need.
        unsafe {
            call!(cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                element,
                if outer.is_some() { 5 } else { 3 },
                descriptor.data.cast_mut().cast(),
                extents.map(|extent| extent as u64).as_ptr(),
                pitches.map(|pitch| pitch as u64).as_ptr(),
                tile.as_ptr(),
                [1; 5].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
            ))?;
        }
        Ok(map)
    }
}
