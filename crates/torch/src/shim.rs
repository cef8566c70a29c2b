//! The functions of the torch that is loaded in this process.

use fbgemm::{DType, Device, Error, ErrorKind, Result};
use fbgemm_torch_sys::aten::AtenShim;
use fbgemm_torch_sys::cuda::CudaShim;
use fbgemm_torch_sys::shim::Shim;
use libloading::os::unix::Library;
use std::sync::OnceLock;

/// The version of the shim that this was written against: 2.11.
pub const ABI_VERSION: u64 = 2 << 56 | 11 << 48;

pub struct Torch {
    pub shim: Shim,
    pub aten: AtenShim,
    /// libtorch_cpu, for functions that the shim of 2.11 lacks.
    library: Library,
    /// In a GPU build of torch. Under ROCm, torch calls its devices CUDA too.
    pub gpu: Option<CudaShim>,
    is_rocm: bool,
    pub dtypes: [(i32, DType); 14],
    pub cpu_type: i32,
    pub gpu_type: i32,
    pub strided: i32,
    /// The `operator new` and `operator delete` that torch uses.
    pub new: unsafe extern "C" fn(usize) -> *mut std::ffi::c_void,
    pub delete: unsafe extern "C" fn(*mut std::ffi::c_void),
    /// `at::globalContext` and its `deterministicAlgorithms`, which the shim lacks, if this torch has them.
    determinism: Option<(unsafe extern "C" fn() -> *const u8, unsafe extern "C" fn(*const u8) -> bool)>,
}

static TORCH: OnceLock<Torch> = OnceLock::new();

/// Finds the functions. The global scope does not have them, so the libraries are opened by name, without loading.
pub fn load() -> Result<()> {
    // SAFETY: only libraries that are loaded already are opened, and by their names they have these functions.
    let torch = unsafe {
        let open = |name: &str| Library::open(Some(name), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let open_torch = || {
            open("libtorch_cpu.so")
                .map_err(|_| Error::new(ErrorKind::Unavailable, "libtorch must be loaded before this library"))
        };
        let missing = |error: libloading::Error| {
            Error::new(
                ErrorKind::Unavailable,
                format_args!("fbgemm-rs needs the C interface of torch 2.11 or later: {error:?}"),
            )
        };
        let library = open_torch()?;
        // A replacement of the allocator, if there is one, comes first in the global scope.
        let delete =
            Library::this().get("_ZdlPv").or_else(|_| library.get("_ZdlPv")).map(|symbol| *symbol).map_err(missing)?;
        let new =
            Library::this().get("_Znwm").or_else(|_| library.get("_Znwm")).map(|symbol| *symbol).map_err(missing)?;
        let determinism = library.get("_ZN2at13globalContextEv").ok().map(|symbol| *symbol);
        let determinism =
            determinism.zip(library.get("_ZNK2at7Context23deterministicAlgorithmsEv").ok().map(|symbol| *symbol));
        let shim = Shim::from_library(open_torch()?).map_err(missing)?;
        let aten = AtenShim::from_library(open_torch()?).map_err(missing)?;
        let [cuda, rocm] =
            ["libtorch_cuda.so", "libtorch_hip.so"].map(|name| CudaShim::from_library(open(name).ok()?).ok());
        Torch {
            is_rocm: rocm.is_some(),
            gpu: rocm.or(cuda),
            dtypes: [
                (shim.aoti_torch_dtype_float32(), DType::F32),
                (shim.aoti_torch_dtype_int64(), DType::I64),
                (shim.aoti_torch_dtype_int32(), DType::I32),
                (shim.aoti_torch_dtype_uint8(), DType::U8),
                (shim.aoti_torch_dtype_float16(), DType::F16),
                (shim.aoti_torch_dtype_bfloat16(), DType::BF16),
                (shim.aoti_torch_dtype_float64(), DType::F64),
                (shim.aoti_torch_dtype_int8(), DType::I8),
                (shim.aoti_torch_dtype_int16(), DType::I16),
                (shim.aoti_torch_dtype_bool(), DType::Bool),
                (shim.aoti_torch_dtype_float8_e4m3fn(), DType::F8E4M3),
                (shim.aoti_torch_dtype_float8_e5m2(), DType::F8E5M2),
                (shim.torch_dtype_float8_e8m0fnu(), DType::F8E8M0),
                (shim.torch_dtype_float4_e2m1fn_x2(), DType::F4E2M1X2),
            ],
            cpu_type: shim.aoti_torch_device_type_cpu(),
            gpu_type: shim.aoti_torch_device_type_cuda(),
            strided: shim.aoti_torch_layout_strided(),
            new,
            delete,
            determinism,
            shim,
            aten,
            library,
        }
    };
    TORCH.get_or_init(|| torch);
    Ok(())
}

#[inline]
pub fn torch() -> &'static Torch {
    TORCH.get().expect("the shim is found before any operator is registered")
}

/// A function of libtorch that the shim of 2.11 lacks.
///
/// # Safety
/// `F` must be the function's type.
pub unsafe fn function<F: Copy>(name: &str) -> Result<F> {
    // SAFETY: the caller's promise. libtorch is never unloaded.
    let symbol = unsafe { torch().library.get::<F>(name) };
    let missing = |_| Error::new(ErrorKind::Unavailable, format_args!("this torch lacks the function {name}"));
    symbol.map(|symbol| *symbol).map_err(missing)
}

/// Whether results must be reproducible. They must where torch cannot be asked.
pub fn is_deterministic() -> bool {
    // SAFETY: by their names, the first returns the object that the second is a method of, and neither throws.
    torch().determinism.is_none_or(|(context, is_on)| unsafe { is_on(context()) })
}

/// What torch calls `cpu`.
#[inline]
pub fn cpu() -> Device {
    #[cfg(feature = "emulator")]
    if let Some(device) = crate::emulation::device() {
        return device;
    }
    Device::Cpu
}

/// What torch calls `cuda:ordinal`.
pub fn gpu(ordinal: u32) -> Device {
    #[cfg(feature = "emulator")]
    if let Some(device) = crate::emulation::device() {
        return device;
    }
    if torch().is_rocm { Device::Rocm(ordinal) } else { Device::Cuda(ordinal) }
}

/// The device that torch knows by this type and index.
#[inline]
pub fn device(name: &str, kind: i32, index: i32) -> Result<Device> {
    match kind {
        _ if kind == torch().cpu_type => Ok(cpu()),
        _ if kind == torch().gpu_type => Ok(gpu(index.max(0) as u32)),
        _ => Err(Error::invalid(name, "on the cpu or a GPU", format_args!("on a device of type {kind}"))),
    }
}

/// The element type that torch knows by this number.
#[inline]
pub fn dtype(name: &str, code: i32) -> Result<DType> {
    let known = torch().dtypes.iter().find(|(known, _)| *known == code).map(|&(_, dtype)| dtype);
    known.ok_or_else(|| {
        Error::invalid(name, "of a floating-point or integer type", format_args!("of torch's type number {code}"))
    })
}

/// torch's number for an element type.
#[inline]
pub fn code(dtype: DType) -> Result<i32> {
    let known = torch().dtypes.iter().find(|(_, known)| *known == dtype);
    known.map(|&(code, _)| code).ok_or_else(|| Error::invalid("dtype", "one of torch's", dtype))
}

/// Calls a function of the shim that has one result, which it writes through its last argument.
macro_rules! fetch {
    ($function:ident($($argument:expr),*)) => {{
        let mut result = std::mem::zeroed();
        let failed = ($crate::shim::torch().shim.$function)($($argument,)* &mut result) != 0;
        if failed { Err($crate::shim::failure(stringify!($function))) } else { Ok(result) }
    }};
}

pub(crate) use fetch;

/// The shim prints its reason and returns only a flag.
#[cold]
pub fn failure(function: &str) -> Error {
    Error::new(ErrorKind::Device, format_args!("torch's {function} failed, and has printed why"))
}
