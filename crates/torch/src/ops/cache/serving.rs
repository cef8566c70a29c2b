//! Inference on tables behind a row cache, and on growing ones.

use crate::call::Call;
use crate::handles::{Handles, lock};
use crate::ops::size;
use crate::ops::tbe_training::sources::SOURCES;
use crate::plans;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::inference::ops::{self, Options, Rows};
use fbgemm::inference::{self, Batch, Plan, Pooling};
use fbgemm::{Error, Result, Tensor};
use fbgemm_tbe_training::Access;
use std::sync::Mutex;

pub static MODULES: Handles<Mutex<inference::GrowingBags>> = Handles::new();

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
