//! What the Python package calls besides the operators, through `ctypes`. `_native.py` is the other side.
//!
//! A call is a function's name and its arguments as a JSON list. So the library links to nothing of Python, and a wrong
//! argument is an error where a C signature would make it undefined behaviour.

mod cache;
mod checkpoints;
mod eviction;
mod json;
mod memory;
mod owners;
mod process;
mod stored;
mod training;

use json::{Exception, Function, Reply, runtime_error};
use std::ffi::{CStr, CString, c_char};

/// Defines `dispatch`, which calls these functions by their paths.
macro_rules! functions {
    ($($module:ident: $($function:ident),*;)*) => {
        fn dispatch(name: &str, arguments: &[u8]) -> Reply<serde_json::Value> {
            match name {
                $($(concat!(stringify!($module), "::", stringify!($function)) => $module::$function.run(arguments),)*)*
                #[cfg(feature = "emulator")]
                "process::emulate" => process::emulate.run(arguments),
                _ => Err(runtime_error(format_args!("the library has no function {name}"))),
            }
        }
    };
}

functions! {
    cache: shapes, new_row_cache, new_inference_plan, new_growing_bags, evict_before, row_count, checkpoint, marks,
        feeds, set_feeds;
    checkpoints: create, finish, open, describe;
    eviction: evict, count_updates, protect, set_max_tracked_changes;
    memory: allocate, find, prefer_huge_pages, check_room, limit;
    process: describe, schemas, fakes, set_strict, open_gpus, fail_at_exit, check;
    stored: open, checkpoint, current_attachment, attach, attachment, layout, progress, set_progress, max_rows,
        set_learning_rate, step, expected_step, set_step, set_time, skipped_rows, row_count, statistics, sightings,
        set_sightings;
    training: check_plan, optimizer_facts, new_step, step_shapes;
}

/// Returns `{"Ok": result}` or `{"Err": {exception: message}}`, which is for [`fbgemm_rs_free_reply`] to free.
///
/// # Safety
/// Both arguments must be C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fbgemm_rs_call(name: *const c_char, arguments: *const c_char) -> *mut c_char {
    // SAFETY: the caller's promise.
    let [name, arguments] = [name, arguments].map(|text| unsafe { CStr::from_ptr(text) });
    let reply = std::panic::catch_unwind(|| dispatch(&name.to_string_lossy(), arguments.to_bytes()));
    let bug = |_| Err(Exception::Runtime("a bug in fbgemm-rs, whose message is on standard error".into()));
    let text = serde_json::to_vec(&reply.unwrap_or_else(bug)).expect("a JSON value can be written");
    CString::new(text).expect("JSON escapes zero bytes").into_raw()
}

/// # Safety
/// The reply must come from [`fbgemm_rs_call`], and not be used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fbgemm_rs_free_reply(reply: *mut c_char) {
    // SAFETY: the caller's promise.
    drop(unsafe { CString::from_raw(reply) });
}
