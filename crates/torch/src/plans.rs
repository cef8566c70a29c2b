//! Plans and optimizers as operator arguments.
//!
//! A schema cannot hold an object, so a plan goes by a number and an optimizer as JSON. The number is a hash of the
//! plan's description, so that compiled graphs which another process has cached still mean the same plan. An
//! inference plan goes as JSON too, since scripted and exported models run where their module never existed.

use crate::value_error;
use fbgemm::tbe::{self, Optimizer, PlanBuilder};
use fbgemm::{Error, Result, inference};
use pyo3::prelude::*;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock, Weak};

static LIVE: RwLock<BTreeMap<i64, Weak<tbe::Plan>>> = RwLock::new(BTreeMap::new());

/// Keeps a plan alive, so that operators can find it by its handle.
#[pyclass(frozen, module = "fbgemm_gpu._native")]
pub struct Plan {
    #[pyo3(get)]
    handle: i64,
    _plan: Arc<tbe::Plan>,
}

#[pymethods]
impl Plan {
    #[new]
    fn new(description: &str) -> PyResult<Self> {
        let builder: PlanBuilder = serde_json::from_str(description).map_err(value_error)?;
        let plan = builder.clone().build().map_err(value_error)?;
        let (handle, mut live) =
            ((plan.fingerprint() >> 2) as i64, LIVE.write().unwrap_or_else(PoisonError::into_inner));
        live.retain(|_, plan| plan.strong_count() > 0);
        let plan = live.get(&handle).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(plan));
        if plan.to_builder() != builder {
            return Err(value_error("two different sets of tables have the same hash"));
        }
        live.insert(handle, Arc::downgrade(&plan));
        Ok(Self { handle, _plan: plan })
    }
}

pub fn plan(handle: i64) -> Result<Arc<tbe::Plan>> {
    let found = LIVE.read().unwrap_or_else(PoisonError::into_inner).get(&handle).and_then(Weak::upgrade);
    found.ok_or_else(|| Error::invalid("plan", "the handle of a module that still exists", handle))
}

pub fn optimizer(description: &str) -> Result<Optimizer> {
    thread_local!(static LAST: RefCell<Option<(String, Optimizer)>> = const { RefCell::new(None) });
    LAST.with_borrow_mut(|last| {
        if let Some((_, optimizer)) = last.as_ref().filter(|(known, _)| known == description) {
            return Ok(*optimizer);
        }
        let invalid = |error| Error::invalid("optimizer", "valid", format_args!("{description}: {error}"));
        Ok(last.insert((description.to_owned(), serde_json::from_str(description).map_err(invalid)?)).1)
    })
}

/// These are kept for good, since a captured graph may use their tables on the device. Each has a few numbers per table.
pub fn inference(description: &str) -> Result<Arc<inference::Plan>> {
    static KNOWN: RwLock<BTreeMap<String, Arc<inference::Plan>>> = RwLock::new(BTreeMap::new());
    if let Some(plan) = KNOWN.read().unwrap_or_else(PoisonError::into_inner).get(description) {
        return Ok(plan.clone());
    }
    let builder: inference::PlanBuilder =
        serde_json::from_str(description).map_err(|error| Error::invalid("plan", "valid", error))?;
    let plan = Arc::new(builder.build()?);
    Ok(KNOWN.write().unwrap_or_else(PoisonError::into_inner).entry(description.to_owned()).or_insert(plan).clone())
}
