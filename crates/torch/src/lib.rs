//! `fbgemm_gpu._native`: registers the operators with PyTorch through its stable C shim.
//!
//! Nothing of torch is needed at build time, so one wheel serves every torch from 2.11. This crate only translates
//! arguments. Python defines the schemas listed here, because the shim cannot give them tags, and adds shape
//! functions and gradients.

mod call;
mod contexts;
mod handles;
mod ops;
mod plans;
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
        _ = writeln!(std::io::stderr(), "fbgemm_gpu: warning: {}", record.args());
    }

    fn flush(&self) {}
}

#[pymodule]
mod _native {
    use super::*;

    #[pymodule_export]
    use crate::plans::Plan;

    #[pymodule_export]
    use crate::ops::cache::{
        memory::HostMemory, rows::Lease, rows::RowCache, serving::GrowingBags, stored::Pending, stored::StoredBags,
    };

    #[pymodule_export]
    use crate::ops::genai::{nccl::nccl_join, nccl::nccl_unique_id, ranks::PeerMemory};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// The namespace and schema of every operator.
    #[pyfunction]
    fn schemas() -> Vec<(&'static str, &'static str)> {
        ops::all().map(|operator| (operator.namespace, operator.schema)).collect()
    }

    /// Gives the operators their kernels. torch must have been imported.
    #[pyfunction]
    fn register() -> PyResult<()> {
        shim::load()
            .and_then(|()| ops::all().try_for_each(stack::Operator::register))
            .map_err(|e| PyImportError::new_err(e.to_string()))?;
        if log::set_logger(&Warnings).is_ok() {
            log::set_max_level(log::LevelFilter::Warn);
        }
        Ok(())
    }

    /// Raises `ValueError` unless the JSON describes a valid optimizer.
    #[pyfunction]
    fn check_optimizer(description: &str) -> PyResult<()> {
        plans::optimizer(description).and_then(|optimizer| optimizer.check()).map_err(value_error)
    }

    /// Raises `ValueError` unless the JSON describes a valid set of inference tables.
    #[pyfunction]
    fn check_inference_plan(description: &str) -> PyResult<()> {
        plans::inference(description).map(drop).map_err(value_error)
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

    /// The set of a row cache that a key belongs to.
    #[pyfunction]
    fn cache_set(key: i64, sets: std::num::NonZeroU64) -> u64 {
        fbgemm::cache::internal::lxu::set_of(key, sets)
    }

    #[pyfunction]
    fn set_strict(strict: bool) {
        contexts::set_strict(strict);
    }

    /// Waits for a GPU's current stream, and raises what its kernels have met.
    #[pyfunction]
    fn check(python: Python<'_>, ordinal: u32) -> PyResult<()> {
        let checked = python.detach(|| contexts::current(shim::gpu(ordinal))?.check());
        checked.map_err(runtime_error)
    }
}
