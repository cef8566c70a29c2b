//! Inference on tables behind a row cache, and on growing ones.

use super::stored::{read_usages, read_vector, usage_tensors};
use crate::arguments::TensorArg;
use crate::borrows::Borrows;
use crate::handles::Handles;
use crate::ops::tbe_training::sources::SOURCES;
use crate::plans;
use fbgemm::inference::ops::{self, Options, Rows};
use fbgemm::inference::{self, Batch, Plan, Pooling};
use fbgemm::{Context, Error, Result, Tensor, View, ViewMut};
use fbgemm_core::internal::lock;
use fbgemm_tbe_training::Access;
use fbgemm_torch_macros::operator;
use std::sync::Mutex;

pub static MODULES: Handles<Mutex<inference::GrowingBags>> = Handles::new();

/// As in FBGEMM, weights belong to pooling, and an empty tensor stands for none.
fn batch<'a>(plan: &Plan, indices: View<'a>, offsets: View<'a>, per_sample_weights: Option<View<'a>>) -> Batch<'a> {
    let batch = Batch::new(indices, offsets);
    match per_sample_weights {
        Some(weights) if plan.pooling() != Pooling::None && !weights.is_empty() => batch.with_weights(weights),
        _ => batch,
    }
}

#[operator(fbgemm_rs)]
fn cache_inference_prefetch(borrows: &Borrows, cache: i64, plan: &str, indices: View, offsets: View) -> Result<()> {
    SOURCES.get("cache", cache)?.cached("cache")?.with(borrows, |context, cache, storage| {
        let plan = plans::inference(context, plan)?;
        cache.prefetch(context, storage, plan.shapes(), &Batch::new(indices, offsets))
    })
}

#[operator(fbgemm_rs)]
fn cache_inference(
    borrows: &Borrows,
    cache: i64,
    plan: &str,
    indices: View,
    offsets: View,
    per_sample_weights: Option<View>,
    warning: ViewMut,
) -> Result<Tensor> {
    SOURCES.get("cache", cache)?.cached("cache")?.with(borrows, |context, cache, storage| {
        let plan = plans::inference(context, plan)?;
        if !cache.row_bytes().eq((0..).map_while(|table| plan.row_bytes(table))) {
            return Err(Error::bad_argument("plan", "`plan` has rows of other sizes than the cache was made for"));
        }
        let batch = batch(&plan, indices, offsets, per_sample_weights);
        let options = Options::new().with_warning(warning);
        let (output, _) =
            cache.read(context, storage, plan.shapes(), &batch, Access::Lookup, |addresses, aligned| {
                // SAFETY: the addresses are this batch's, of rows that have the plan's sizes.
                ops::lookup(context, &plan, unsafe { Rows::addressed(addresses, aligned) }, &batch, options)
            })?;
        Ok(output)
    })
}

#[operator(fbgemm_rs)]
fn growing_lookup(
    context: &Context,
    bags: i64,
    plan: &str,
    indices: View,
    offsets: View,
    per_sample_weights: Option<View>,
) -> Result<Tensor> {
    let plan = plans::inference(context, plan)?;
    let batch = batch(&plan, indices, offsets, per_sample_weights);
    lock(&*MODULES.get("bags", bags)?).lookup(context, &batch)
}

#[operator(fbgemm_rs)]
fn growing_update(
    context: &Context,
    bags: i64,
    table: usize,
    ids: Vec<i64>,
    #[name("rows")] update_weights: View,
    #[name("time")] inplace_update_ts_sec: usize,
) -> Result<()> {
    lock(&*MODULES.get("bags", bags)?).update(context, table, &ids, update_weights, inplace_update_ts_sec as u64)
}

/// The result is on the CPU.
#[operator(fbgemm_rs)]
fn growing_read(context: &Context, bags: i64, table: usize, ids: View) -> Result<Tensor> {
    let ids: Vec<i64> = read_vector(context, "ids", ids, ids.len())?;
    lock(&*MODULES.get("bags", bags)?).read(context, table, &ids)
}

/// As `stored_rows`.
#[operator(fbgemm_rs)]
fn growing_rows(context: &Context, bags: i64, table: usize, _like: TensorArg) -> Result<(Tensor, Tensor, Tensor)> {
    usage_tensors(context, &lock(&*MODULES.get("bags", bags)?).rows(table)?)
}

/// As `stored_retain`.
#[operator(fbgemm_rs)]
fn growing_retain(context: &Context, bags: i64, table: usize, ids: View, times: View, counts: View) -> Result<()> {
    lock(&*MODULES.get("bags", bags)?).retain(table, read_usages(context, ids, times, counts)?)
}
