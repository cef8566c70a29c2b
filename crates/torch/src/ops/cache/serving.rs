//! Inference on tables behind a row cache, and on growing ones.

use super::stored::python_error;
use crate::call::Call;
use crate::handles::{Handle, Handles, lock};
use crate::ops::size;
use crate::ops::tbe_training::sources::SOURCES;
use crate::plans::{self, InferencePlan};
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::inference::ops::{self, Options, Rows};
use fbgemm::inference::{self, Batch, Plan, Pooling};
use fbgemm::{Error, Result, Tensor};
use fbgemm_tbe_training::Access;
use pyo3::prelude::*;
use std::sync::Mutex;

static MODULES: Handles<Mutex<inference::GrowingBags>> = Handles::new();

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

/// As in FBGEMM, weights belong to pooling.
fn batch<'a>(
    call: &Call,
    plan: &Plan,
    lists: [&'a TorchTensor; 2],
    scales: &'a Option<TorchTensor>,
) -> Result<Batch<'a>> {
    let batch = Batch::new(call.view("indices", lists[0])?, call.view("offsets", lists[1])?);
    let scales = call.optional("per_sample_weights", scales)?.filter(|_| plan.pooling() != Pooling::None);
    Ok(scales.map_or(batch, |scales| batch.with_weights(scales)))
}

operators! {
    fbgemm_rs "(int cache, str plan, Tensor indices, Tensor offsets) -> ()"
    fn cache_inference_prefetch(cache: i64, plan: String, indices: TorchTensor, offsets: TorchTensor) -> Result<()> {
        SOURCES.get("cache", cache)?.cached("cache")?.with(|call, cache, storage| {
            let plan = plans::inference(&call.context, &plan)?;
            cache.prefetch(&call.context, storage, plan.shapes(), &batch(call, &plan, [&indices, &offsets], &None)?)
        })
    }

    fbgemm_rs "(int cache, str plan, Tensor indices, Tensor offsets, Tensor? per_sample_weights, Tensor(a!) warning) -> Tensor"
    fn cache_inference(
        cache: i64, plan: String, indices: TorchTensor, offsets: TorchTensor, scales: Option<TorchTensor>, warning: TorchTensor,
    ) -> Result<Tensor> {
        SOURCES.get("cache", cache)?.cached("cache")?.with(|call, cache, storage| {
            let context = &call.context;
            let plan = plans::inference(context, &plan)?;
            if !cache.row_bytes().eq((0..).map_while(|table| plan.row_bytes(table))) {
                return Err(Error::invalid("plan", "for the tables that the cache was made for", "for rows of other sizes"));
            }
            let batch = batch(call, &plan, [&indices, &offsets], &scales)?;
            let options = Options::new().with_warning(call.view_mut("warning", &warning)?);
            let (output, _) = cache.read(context, storage, plan.shapes(), &batch, Access::Lookup, |addresses, aligned| {
                // SAFETY: the addresses are this batch's, of rows that have the plan's sizes.
                ops::lookup(context, &plan, unsafe { Rows::addressed(addresses, aligned) }, &batch, options)
            })?;
            Ok(output)
        })
    }

    fbgemm_rs "(int bags, str plan, Tensor indices, Tensor offsets, Tensor? per_sample_weights) -> Tensor"
    fn growing_lookup(bags: i64, plan: String, indices: TorchTensor, offsets: TorchTensor, scales: Option<TorchTensor>) -> Result<Tensor> {
        let call = Call::on("indices", &indices)?;
        let batch = batch(&call, &*plans::inference(&call.context, &plan)?, [&indices, &offsets], &scales)?;
        lock(&*MODULES.get("bags", bags)?).lookup(&call.context, &batch)
    }

    fbgemm_rs "(int bags, int table, int[] ids, Tensor rows, int time) -> ()"
    fn growing_update(bags: i64, table: i64, ids: Vec<i64>, rows: TorchTensor, time: i64) -> Result<()> {
        let (call, table, time) = (Call::on("update_weights", &rows)?, size("table", table)?, size("inplace_update_ts_sec", time)?);
        lock(&*MODULES.get("bags", bags)?).update(&call.context, table, &ids, call.view("update_weights", &rows)?, time as u64)
    }
}
