//! Defines the operators in torch's dispatcher, and gives them their kernels.

use crate::ops;
use crate::shim::{self, ABI_VERSION, fetch, torch};
use crate::stack::Operator;
use fbgemm::{Error, ErrorKind, Result};
use fbgemm_torch_sys::shim::TorchLibraryHandle;
use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::MaybeUninit;

/// The file that torch names as the origin of a registration.
const ORIGIN: &CStr = c"fbgemm-rs";

pub fn register_all() -> Result<()> {
    let tagging = Tagging::find()?;
    ops::all().try_for_each(|operator| register(operator, &tagging))
}

/// torch keeps the addresses of some strings.
fn leaked(text: &str) -> &'static CStr {
    Box::leak(CString::new(text).expect("no name or schema has a zero byte").into_boxed_c_str())
}

/// The `torch::Library` objects are leaked, since each would take its registrations with it.
fn register(operator: &Operator, tagging: &Tagging) -> Result<()> {
    let namespace = leaked(operator.namespace);
    let name = operator.name;
    let qualified = format!("{}::{name}", operator.namespace);
    // SAFETY: the strings live for good.
    let library = unsafe { fetch!(aoti_torch_library_init_fragment(namespace.as_ptr(), ORIGIN.as_ptr(), 0))? };
    let schema = leaked(&operator.schema());
    let is_defined = if operator.traceable {
        tagging.define(library, leaked(&qualified), schema)
    } else {
        // SAFETY: the library is live.
        unsafe { torch().shim.aoti_torch_library_def(library, schema.as_ptr()) == 0 }
    };
    if !is_defined {
        let message = format_args!("torch has refused to define {qualified}. Is FBGEMM, or another fbgemm-rs, loaded?");
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    for key in operator.dispatch.keys() {
        // SAFETY: the strings and the kernel live for good, and the kernel follows the schema.
        let status = unsafe {
            let library = fetch!(aoti_torch_library_init_impl(namespace.as_ptr(), key.as_ptr(), ORIGIN.as_ptr(), 0))?;
            torch().shim.torch_library_impl(library, leaked(name).as_ptr(), Some(operator.kernel), ABI_VERSION)
        };
        if status != 0 {
            return Err(shim::failure("torch_library_impl"));
        }
    }
    Ok(())
}

/// How an operator gets the tag `pt2_compliant_tag`.
enum Tagging {
    /// From torch 2.12.
    Shim { define: unsafe extern "C" fn(TorchLibraryHandle, *const c_char, *const i32, i32) -> i32, tag: i32 },
    /// The shim of 2.11 has no tags, so the tag goes into the dispatcher's entry. No later release comes this way, so
    /// the C++ names, the layouts and the tag's number cannot change.
    Entry {
        dispatcher: unsafe extern "C" fn() -> *mut c_void,
        find: unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char) -> OperatorHandle,
        tags: unsafe extern "C" fn(*mut c_void) -> *mut TagVector,
    },
}

/// `at::Tag::pt2_compliant_tag` in torch 2.11.
const TAG_IN_2_11: i32 = 15;

/// `c10::OperatorHandle`. C++ returns it through memory, as C does only with a struct of more than two words.
#[repr(C)]
struct OperatorHandle {
    entry: *mut c_void,
    rest: MaybeUninit<[usize; 2]>,
}

/// `std::vector<at::Tag>`.
#[repr(C)]
struct TagVector {
    begin: *mut i32,
    end: *mut i32,
    end_of_capacity: *mut i32,
}

impl Tagging {
    fn find() -> Result<Self> {
        // SAFETY: by their names, the functions have these types.
        unsafe {
            let major_and_minor = torch().shim.aoti_torch_abi_version() >> 48;
            if major_and_minor == ABI_VERSION >> 48 {
                return Ok(Self::Entry {
                    dispatcher: shim::function("_ZN3c1010Dispatcher13realSingletonEv")?,
                    find: shim::function("_ZN3c1010Dispatcher17findSchemaOrThrowEPKcS2_")?,
                    tags: shim::function("_ZNK3c104impl13OperatorEntry7getTagsEv")?,
                });
            }
            let tag: unsafe extern "C" fn() -> i32 = shim::function("torch_tag_pt2_compliant_tag")?;
            Ok(Self::Shim { define: shim::function("torch_library_def_with_tags")?, tag: tag() })
        }
    }

    /// Returns whether torch has taken the schema.
    fn define(&self, library: TorchLibraryHandle, qualified_name: &CStr, schema: &CStr) -> bool {
        match *self {
            // SAFETY: the library is live, and the list has one tag.
            Self::Shim { define, tag } => unsafe { define(library, schema.as_ptr(), &tag, 1) == 0 },
            // SAFETY: the operator has just been defined, so it is found, nothing uses it yet, and its vector of tags is
            // empty and owns no memory. The vector frees the new memory with the `delete` that matches this `new`.
            Self::Entry { dispatcher, find, tags } => unsafe {
                if torch().shim.aoti_torch_library_def(library, schema.as_ptr()) != 0 {
                    return false;
                }
                let handle = find(dispatcher(), qualified_name.as_ptr(), c"".as_ptr());
                let begin = (torch().new)(size_of::<i32>()).cast::<i32>();
                begin.write(TAG_IN_2_11);
                tags(handle.entry).write(TagVector { begin, end: begin.add(1), end_of_capacity: begin.add(1) });
                true
            },
        }
    }
}
