//! The row cache of a training or an inference module.

use crate::handles::{Handle, lock};
use crate::ops::tbe_training::sources::{BoundCache, SOURCES, Source};
use crate::stack::operators;
use crate::tensor::TorchTensor;
use crate::{contexts, runtime_error, shim, value_error};
use fbgemm::cache::internal::lines::{self, Description};
use fbgemm::{Error, Result};
use pyo3::prelude::*;
use std::sync::{Arc, Mutex};

/// `tables` is a list of `Home` and `sizing` a `Sizing`, both as JSON.
fn describe(tables: &str, sizing: &str) -> PyResult<Description> {
    let tables = serde_json::from_str(tables).map_err(value_error)?;
    Description::new(tables, serde_json::from_str(sizing).map_err(value_error)?).map_err(value_error)
}

/// The `Shapes` of a cache's tensors, as JSON.
#[pyfunction]
pub fn cache_shapes(tables: &str, sizing: &str) -> PyResult<String> {
    serde_json::to_string(&describe(tables, sizing)?.shapes().map_err(value_error)?).map_err(value_error)
}

/// The leases on a cache. `cache_bind` gives it its tensors.
#[pyclass(frozen, module = "fbgemm_gpu._native")]
pub struct RowCache(Handle<Source>);

#[pymethods]
impl RowCache {
    #[new]
    fn new(ordinal: u32, tables: &str, sizing: &str) -> PyResult<Self> {
        let description = describe(tables, sizing)?;
        let context = contexts::current(shim::gpu(ordinal)).map_err(runtime_error)?;
        let cache = lines::RowCache::new(&context, description).map_err(runtime_error)?;
        let bound = BoundCache { cache: Mutex::new(cache), tensors: Mutex::new(None) };
        Ok(Self(SOURCES.add(Source::Cached(Box::new(bound)))))
    }

    #[getter]
    fn handle(&self) -> i64 {
        self.0.number
    }
}

operators! {
    // The cache keeps the tensors, and later calls on it write them.
    fbgemm_rs "(int cache, Tensor(a!)[] storage) -> ()"
    fn cache_bind(cache: i64, storage: Vec<TorchTensor>) -> Result<()> {
        let wrong = |tensors: Vec<_>| Error::invalid("storage", "7 tensors", tensors.len());
        let tensors = Arc::new(<[TorchTensor; 7]>::try_from(storage).map_err(wrong)?);
        // Dropping a tensor may wait for Python's lock, so the old ones go after the cache's is free.
        let old = lock(&SOURCES.get("cache", cache)?.cached("cache")?.tensors).replace(tensors);
        drop(old);
        Ok(())
    }

    // `like` only brings the call to the cache's kind of device.
    fbgemm_rs "(int cache, Tensor like, bool clear) -> ()"
    fn cache_flush(cache: i64, _like: TorchTensor, clear: bool) -> Result<()> {
        SOURCES.get("cache", cache)?.cached("cache")?.with(|call, cache, storage| match clear {
            true => cache.clear(&call.context, storage),
            false => cache.flush(&call.context, storage),
        })
    }
}
