//! Raises `torch.OutOfMemoryError`, which programs catch to skip a batch or to try a smaller one.
//!
//! The shim can only raise `RuntimeError`. The other class is `c10::Error` under another name, so this has torch
//! construct that and throws it as the other type. The mangled names fix the layouts that are used here. A torch that
//! lacks any of them gets a `RuntimeError` with the same words.

use crate::shim::torch;
use libloading::os::unix::Library;
use std::ffi::c_void;
use std::sync::OnceLock;

/// `c10::Error::Error(std::string, std::shared_ptr<const LazyValue<std::string>>, const void*)`, for libstdc++'s
/// strings since C++11.
const CONSTRUCTOR: &str =
    "_ZN3c105ErrorC1ENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESt10shared_ptrIKNS_9LazyValueIS6_EEEPKv";
const TYPE_INFO: &str = "_ZTIN3c1016OutOfMemoryErrorE";
/// Many times the size of a `c10::Error`, which no symbol gives.
const ERROR_BYTES: usize = 4096;

/// libstdc++'s `std::string`, with its characters on the heap. Once moved from, it points to its own last two words.
#[repr(C)]
struct CppString {
    data: *mut u8,
    len: usize,
    capacity: [usize; 2],
}

type Destructor = unsafe extern "C" fn(*mut c_void);

struct Symbols {
    construct: unsafe extern "C-unwind" fn(*mut c_void, *mut CppString, *mut [usize; 2], *const c_void),
    allocate: unsafe extern "C" fn(usize) -> *mut c_void,
    throw: unsafe extern "C-unwind" fn(*mut c_void, usize, Destructor) -> !,
    type_info: usize,
}

fn find() -> Option<Symbols> {
    // SAFETY: only a library that is loaded already is opened, and never unloaded. By their names, its symbols and
    // those of its dependencies have these types.
    unsafe {
        let library = Library::open(Some("libtorch_python.so"), libc::RTLD_NOW | libc::RTLD_NOLOAD).ok()?;
        Some(Symbols {
            construct: *library.get(CONSTRUCTOR).ok()?,
            allocate: *library.get("__cxa_allocate_exception").ok()?,
            throw: *library.get("__cxa_throw").ok()?,
            type_info: *library.get(TYPE_INFO).ok()?,
        })
    }
}

/// Throws, or returns if this torch has no way to.
///
/// # Safety
/// The C++ exception must not pass through `catch_unwind`.
pub unsafe fn raise(message: &str) {
    static SYMBOLS: OnceLock<Option<Symbols>> = OnceLock::new();
    let Some(symbols) = SYMBOLS.get_or_init(find) else { return };
    // SAFETY: the string's characters come from the `new` that torch deletes them with, if it takes them. The
    // arguments by value go by address, as the Itanium ABI has it, and the second is an empty `shared_ptr`. The first
    // entry of the error's virtual table is its destructor, as for every `std::exception`.
    unsafe {
        let len = message.len();
        let data = (torch().new)(len + 1).cast::<u8>();
        data.copy_from_nonoverlapping(message.as_ptr(), len);
        data.add(len).write(0);
        let mut text = CppString { data, len, capacity: [len, 0] };
        let error = (symbols.allocate)(ERROR_BYTES);
        (symbols.construct)(error, &mut text, &mut [0; 2], std::ptr::null());
        if text.data == data {
            (torch().delete)(data.cast());
        }
        let destructor = error.cast::<*const Destructor>().read().read();
        (symbols.throw)(error, symbols.type_info, destructor)
    }
}
