//! Row caches, and growing tables for inference.

use super::stored::python_error;
use crate::handles::{Handle, lock};
use crate::ops::cache::serving::MODULES;
use crate::ops::tbe_training::sources::{BoundCache, SOURCES, Source};
use crate::plans::InferencePlan;
use crate::{contexts, runtime_error, shim, value_error};
use fbgemm::cache::internal::lines::{self, Description};
use fbgemm::inference;
use pyo3::prelude::*;
use std::sync::Mutex;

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

/// A module's growing tables.
#[pyclass(frozen, module = "fbgemm_gpu._native")]
pub struct GrowingBags(Handle<Mutex<inference::GrowingBags>>);

#[pymethods]
impl GrowingBags {
    #[new]
    fn new(plan: &InferencePlan, fallbacks: Vec<Vec<u8>>) -> PyResult<Self> {
        let make = || {
            let mut bags = inference::GrowingBags::new(plan.0.to_builder().build()?, usize::MAX)?;
            fallbacks.iter().enumerate().try_for_each(|(table, rows)| bags.set_stand_ins(table, rows)).map(|()| bags)
        };
        Ok(Self(MODULES.add(Mutex::new(make().map_err(python_error)?))))
    }

    #[getter]
    fn handle(&self) -> i64 {
        self.0.number
    }

    fn evict_before(&self, python: Python<'_>, time: u64) -> PyResult<()> {
        python.detach(|| lock(&self.0.object).evict_before(time)).map_err(python_error)
    }

    fn row_count(&self, python: Python<'_>, table: usize) -> PyResult<u64> {
        python.detach(|| lock(&self.0.object).row_count(table)).map_err(python_error)
    }
}
