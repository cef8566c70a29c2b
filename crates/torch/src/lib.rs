//! `fbgemm_gpu._native`: registers the operators with PyTorch through its stable C shim.
//!
//! Nothing of torch is needed at build time, so one wheel serves every torch from 2.11. This crate only translates
//! arguments. Python defines the schemas listed here, because the shim cannot give them tags, and adds shape
//! functions and gradients.

mod arguments;
mod borrows;
mod contexts;
#[cfg(feature = "emulator")]
mod emulation;
mod gates;
mod handles;
mod ops;
mod out_of_memory;
mod plans;
mod python;
mod schema;
mod shim;
mod slots;
mod stack;
mod tensor;

use pyo3::exceptions::{PyImportError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

fn value_error(error: impl ToString) -> PyErr {
    PyValueError::new_err(error.to_string())
}

fn runtime_error(error: impl ToString) -> PyErr {
    PyRuntimeError::new_err(error.to_string())
}

/// Writes warnings to standard error. They arise inside operators, where Python's lock is not held.
struct Warnings;

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        use std::io::Write;
        let level = if record.level() == log::Level::Error { "error" } else { "warning" };
        _ = writeln!(std::io::stderr(), "fbgemm_gpu: {level}: {}", record.args());
    }

    fn flush(&self) {}
}

#[pymodule]
mod _native {
    use super::*;

    #[pymodule_export]
    use crate::plans::InferencePlan;

    #[pymodule_export]
    use crate::python::training::{Hold, OptimizerFacts, Step, StepShapes, check_plan};

    #[pymodule_export]
    use crate::python::{
        cache::GrowingBags, cache::RowCache, cache::cache_shapes, memory::HostMemory, stored::StoredBags,
    };

    #[cfg(feature = "emulator")]
    #[pymodule_export]
    use crate::emulation::emulate;

    #[pymodule_export]
    use crate::python::collectives::{PeerMemory, nccl_join, nccl_unique_id};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The counters of a cache that come before each table's, the clock included.
    #[pymodule_export]
    const CACHE_COUNTERS: usize = 1 + fbgemm::cache::internal::lines::COUNTERS;

    /// The namespace and schema of every operator.
    #[pyfunction]
    fn schemas() -> Vec<(&'static str, String)> {
        ops::all().map(|operator| (operator.namespace, operator.schema())).collect()
    }

    /// The qualified name of each operator that has a fake rule, and that rule as the source of a Python function.
    #[pyfunction]
    fn fakes() -> Vec<(String, &'static str)> {
        let name = |operator: &stack::Operator| format!("{}::{}", operator.namespace, operator.name);
        ops::all().filter_map(|operator| Some((name(operator), operator.fake?))).collect()
    }

    /// Gives the operators their kernels. torch must have been imported.
    #[pyfunction]
    fn register() -> PyResult<()> {
        shim::load()
            .and_then(|()| ops::all().try_for_each(stack::Operator::register))
            .map_err(|e| PyImportError::new_err(e.to_string()))?;
        gates::reset_after_fork();
        if log::set_logger(&Warnings).is_ok() {
            log::set_max_level(log::LevelFilter::Warn);
        }
        Ok(())
    }

    /// Asks for huge pages under a range of host memory. It changes no contents.
    #[pyfunction]
    fn prefer_huge_pages(address: usize, bytes: usize) {
        fbgemm_core::internal::backend::prefer_huge_pages(std::ptr::without_provenance_mut(address), bytes);
    }

    /// Raises `RuntimeError` if the host has less memory than this.
    #[pyfunction]
    fn check_room(bytes: usize) -> PyResult<()> {
        fbgemm_core::internal::backend::check_room(bytes).map_err(runtime_error)
    }

    /// The bytes of RAM that this process may use.
    #[pyfunction]
    fn memory_limit() -> u64 {
        fbgemm_core::internal::backend::memory_limit()
    }

    /// The set of a row cache that a key belongs to.
    #[pyfunction]
    fn cache_set(key: i64, sets: std::num::NonZeroU64) -> u64 {
        fbgemm::cache::internal::lxu::set_of(key, sets)
    }

    #[pyfunction]
    fn set_strict(strict: bool) {
        contexts::set_strict(strict);
    }

    /// The ordinals of the GPUs that an operator has run on.
    #[pyfunction]
    fn open_gpus() -> Vec<u32> {
        contexts::open_gpus()
    }

    /// Makes the process end with status 1, after Python has shut down in its usual way.
    #[pyfunction]
    fn fail_at_exit() {
        extern "C" fn fail() {
            // SAFETY: the first call flushes all of C's streams, and the second ends the process.
            unsafe {
                libc::fflush(std::ptr::null_mut());
                libc::_exit(1)
            }
        }
        // SAFETY: the function stays loaded, since Python never unloads a module.
        unsafe { libc::atexit(fail) };
    }

    /// Waits for a GPU's current stream, and raises what its kernels have met.
    #[pyfunction]
    fn check(python: Python<'_>, ordinal: u32) -> PyResult<()> {
        let checked = python.detach(|| contexts::current(shim::gpu(ordinal))?.check());
        checked.map_err(runtime_error)
    }
}
