//! Tables in a store. They train through the operators of `tbe_training`.

use crate::arguments::TensorArg;
use crate::ops::tbe_training::sources::{SOURCES, with_stored};
use fbgemm::cache::{StoredBags, Usage};
use fbgemm::tbe::Slot;
use fbgemm::{Context, Element, Error, Result, Tensor, View};
use fbgemm_core::internal::validate;
use fbgemm_torch_macros::operator;

pub(super) fn with_module<T>(
    context: &Context,
    module: i64,
    body: impl FnOnce(&mut StoredBags) -> Result<T>,
) -> Result<T> {
    with_stored(SOURCES.get("module", module)?.stored("module")?, context, body)
}

/// The `len` elements of a one-dimensional argument.
pub(super) fn read_vector<T: Element>(context: &Context, name: &str, vector: View<'_>, len: usize) -> Result<Vec<T>> {
    validate::vector(name, &vector, &[T::DTYPE], context)?;
    validate::len(name, &vector, len)?;
    context.to_vec(vector)
}

/// No name means the weights.
fn find_slot(name: Option<&str>) -> Result<Option<Slot>> {
    let Some(name) = name else { return Ok(None) };
    match Slot::ALL.iter().find(|slot| slot.name() == name) {
        Some(&slot) => Ok(Some(slot)),
        None => Err(Error::bad_argument("slot", format_args!("`slot` is {name:?}, which no optimizer has"))),
    }
}

/// The ids are on the CPU, as are the results.
#[operator(fbgemm_rs)]
fn stored_read(context: &Context, module: i64, table: usize, slot: Option<&str>, ids: View) -> Result<Tensor> {
    with_module(context, module, |bags| bags.read(table, find_slot(slot)?, ids.as_slice()?))
}

#[operator(fbgemm_rs, device = values)]
fn stored_write(
    context: &Context,
    module: i64,
    table: usize,
    slot: Option<&str>,
    ids: View,
    values: View,
) -> Result<()> {
    with_module(context, module, |bags| bags.write(table, find_slot(slot)?, ids.as_slice()?, values))
}

/// The id, the time and the count of each row that exists, on the device of `like`.
#[operator(fbgemm_rs)]
fn stored_rows(context: &Context, module: i64, table: usize, _like: TensorArg) -> Result<(Tensor, Tensor, Tensor)> {
    usage_tensors(context, &with_module(context, module, |bags| bags.rows(table))?)
}

/// The ids, the times and the counts.
pub(super) fn usage_tensors(context: &Context, rows: &[(i64, Usage)]) -> Result<(Tensor, Tensor, Tensor)> {
    let ids: Vec<_> = rows.iter().map(|(id, _)| *id).collect();
    let times: Vec<_> = rows.iter().map(|(_, usage)| usage.time as i64).collect();
    let counts: Vec<_> = rows.iter().map(|(_, usage)| usage.count).collect();
    Ok((context.copy(&ids)?, context.copy(&times)?, context.copy(&counts)?))
}

/// Gives these rows what `stored_rows` gave for them, and drops the table's others.
#[operator(fbgemm_rs)]
fn stored_retain(context: &Context, module: i64, table: usize, ids: View, times: View, counts: View) -> Result<()> {
    let rows = read_usages(context, ids, times, counts)?;
    with_module(context, module, |bags| bags.retain(table, rows))
}

/// The reverse of [`usage_tensors`].
pub(super) fn read_usages(context: &Context, ids: View, times: View, counts: View) -> Result<Vec<(i64, Usage)>> {
    let ids: Vec<i64> = read_vector(context, "ids", ids, ids.len())?;
    let times: Vec<i64> = read_vector(context, "times", times, ids.len())?;
    let counts: Vec<f32> = read_vector(context, "counts", counts, ids.len())?;
    let usages = times.into_iter().zip(counts).map(|(time, count)| Usage::new(time as u64, count));
    Ok(ids.into_iter().zip(usages).collect())
}

#[operator(fbgemm_rs)]
fn stored_add_scores(context: &Context, module: i64, table: usize, ids: View, scores: View) -> Result<()> {
    let ids: Vec<i64> = read_vector(context, "ids", ids, ids.len())?;
    let scores: Vec<f32> = read_vector(context, "scores", scores, ids.len())?;
    with_module(context, module, |bags| bags.add_scores(table, &ids, &scores))
}
