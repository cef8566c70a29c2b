//! Finding and loading NCCL.
//!
//! This does not go through cudarc, whose loader misses the library that pip installs, and panics without one.

use fbgemm_core::{DType, Error, ErrorKind, Result};
use libloading::Library;
use std::ffi::{CStr, c_char, c_int};
use std::path::PathBuf;
use std::sync::OnceLock;

/// Names the library to use instead of searching.
const VARIABLE: &str = "FBGEMM_RS_NCCL";

pub(super) type Status = c_int;
/// `ncclSum`.
pub(super) const SUM: c_int = 0;
/// `ncclUint8`, as which tensors of any type are moved.
pub(super) const BYTES: c_int = 1;
/// The types that NCCL reduces, each with its `ncclDataType_t`.
pub(super) const DATA_TYPES: [(DType, c_int); 8] = [
    (DType::F32, 7),
    (DType::F16, 6),
    (DType::BF16, 9),
    (DType::F64, 8),
    (DType::I32, 2),
    (DType::I64, 4),
    (DType::U8, 1),
    (DType::I8, 0),
];

/// `ncclUniqueId`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Id(pub(super) [u8; 128]);

/// `ncclComm_t` and `cudaStream_t`.
type Comm = usize;
type Stream = usize;

macro_rules! functions {
    ($($name:ident = $symbol:literal ($($argument:ty),*) -> $result:ty;)*) => {
        /// The entry points of a library that stays loaded.
        pub(super) struct Nccl {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        fn load(path: PathBuf) -> Result<Nccl, libloading::Error> {
            // SAFETY: the library is NCCL by its name or by the user's word, each symbol gets its documented type, and
            // it is never unloaded.
            unsafe {
                let library = Library::new(&path)?;
                let nccl = Nccl { $($name: *library.get($symbol)?,)* };
                std::mem::forget(library);
                Ok(nccl)
            }
        }
    };
}

functions! {
    error_string = "ncclGetErrorString" (Status) -> *const c_char;
    last_error = "ncclGetLastError" (Comm) -> *const c_char;
    unique_id = "ncclGetUniqueId" (*mut Id) -> Status;
    init_rank = "ncclCommInitRank" (*mut Comm, c_int, Id, c_int) -> Status;
    destroy = "ncclCommDestroy" (Comm) -> Status;
    abort = "ncclCommAbort" (Comm) -> Status;
    all_reduce = "ncclAllReduce" (*const u8, *mut u8, usize, c_int, c_int, Comm, Stream) -> Status;
    reduce_scatter = "ncclReduceScatter" (*const u8, *mut u8, usize, c_int, c_int, Comm, Stream) -> Status;
    all_gather = "ncclAllGather" (*const u8, *mut u8, usize, c_int, Comm, Stream) -> Status;
    broadcast = "ncclBroadcast" (*const u8, *mut u8, usize, c_int, c_int, Comm, Stream) -> Status;
    send = "ncclSend" (*const u8, usize, c_int, c_int, Comm, Stream) -> Status;
    receive = "ncclRecv" (*mut u8, usize, c_int, c_int, Comm, Stream) -> Status;
    group_start = "ncclGroupStart" () -> Status;
    group_end = "ncclGroupEnd" () -> Status;
}

impl Nccl {
    /// The NCCL that the process has loaded already, as torch does, or else the first that is found.
    pub(super) fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Nccl>> = OnceLock::new();
        LOADED.get_or_init(find).as_ref().map_err(Error::clone)
    }

    pub(super) fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the string is static.
        let what = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        // SAFETY: the string stays allocated, and the call ignores its argument.
        let why = unsafe { CStr::from_ptr((self.last_error)(0)) }.to_string_lossy();
        Err(Error::new(ErrorKind::Device, format_args!("NCCL failed with {what}: {}", why.trim())))
    }
}

fn find() -> Result<Nccl> {
    let unavailable = |message: String| Error::new(ErrorKind::Unavailable, message);
    if let Some(path) = std::env::var_os(VARIABLE).filter(|value| !value.is_empty()) {
        let unusable = |error| unavailable(format!("{VARIABLE}={} is not a usable NCCL: {error}", path.display()));
        return load(path.clone().into()).map_err(unusable);
    }
    let files = [("libnccl.so.2".to_owned(), "nvidia/nccl/lib")];
    fbgemm_gpu::library_paths(&files).find_map(|path| load(path).ok()).ok_or_else(|| {
        let advice = "run `pip install nvidia-nccl-cu13`, or `-cu12` for CUDA 12";
        unavailable(format!("NCCL 2.13 or later was not found: {advice}, or set {VARIABLE} to its path"))
    })
}
