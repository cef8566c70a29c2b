//! What holds for the whole process.

use super::json::{Exception, Reply, runtime_error};
use crate::stack::Operator;
use crate::{LOADED, contexts, ops, shim};
use serde::Serialize;

#[derive(Serialize)]
pub struct Library {
    version: &'static str,
    has_emulator: bool,
    /// The counters of a cache that come before each table's, the clock included.
    cache_counters: usize,
}

/// Raises `ImportError` if loading has not registered the operators.
pub fn describe() -> Reply<Library> {
    if let Some(Err(error)) = LOADED.get() {
        return Err(Exception::Import(error.to_string()));
    }
    Ok(Library {
        version: env!("CARGO_PKG_VERSION"),
        has_emulator: cfg!(feature = "emulator"),
        cache_counters: 1 + fbgemm::cache::internal::lines::COUNTERS,
    })
}

/// The namespace and schema of every operator.
pub fn schemas() -> Reply<Vec<(&'static str, String)>> {
    Ok(ops::all().map(|operator| (operator.namespace, operator.schema())).collect())
}

/// The qualified name of each operator that has a fake rule, and that rule as the source of a Python function.
pub fn fakes() -> Reply<Vec<(String, &'static str)>> {
    let name = |operator: &Operator| format!("{}::{}", operator.namespace, operator.name);
    Ok(ops::all().filter_map(|operator| Some((name(operator), operator.fake?))).collect())
}

pub fn set_strict(strict: bool) -> Reply<()> {
    contexts::set_strict(strict);
    Ok(())
}

#[cfg(feature = "emulator")]
pub fn emulate(on: bool) -> Reply<()> {
    crate::emulation::emulate(on);
    Ok(())
}

/// The ordinals of the GPUs that an operator has run on.
pub fn open_gpus() -> Reply<Vec<u32>> {
    Ok(contexts::open_gpus())
}

/// Makes the process end with status 1, after Python has shut down in its usual way.
pub fn fail_at_exit() -> Reply<()> {
    extern "C" fn fail() {
        // SAFETY: the first call flushes all of C's streams, and the second ends the process.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(1)
        }
    }
    // SAFETY: the function stays loaded, since the library is never unloaded.
    unsafe { libc::atexit(fail) };
    Ok(())
}

/// Waits for a GPU's current stream, and raises what its kernels have met.
pub fn check(ordinal: u32) -> Reply<()> {
    contexts::current(shim::gpu(ordinal)).and_then(|context| context.check()).map_err(runtime_error)
}
