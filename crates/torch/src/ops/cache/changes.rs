//! Incremental export, from stored tables to growing ones. Marks go as JSON.

use super::serving::MODULES;
use super::stored::{read_vector, with_module};
use crate::arguments::TensorArg;
use fbgemm::cache::{Changes, Mark, TableChanges};
use fbgemm::{Context, Error, Result, Tensor, View};
use fbgemm_core::internal::lock;
use fbgemm_torch_macros::operator;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

/// What a chunk has beside its tensors.
#[derive(Deserialize)]
struct Header {
    since: Option<Mark>,
    mark: Mark,
    /// For each table, its number and its first and last id.
    shards: Vec<(usize, i64, i64)>,
}

fn parse<T: DeserializeOwned>(name: &str, text: &str) -> Result<T> {
    serde_json::from_str(text)
        .map_err(|error| Error::bad_argument(name, format_args!("`{name}` is unreadable: {error}")))
}

/// On the device of `like`: the bytes of the JSON list `[since, mark, is_last]`, and then for each table its ids, their
/// flat rows, and its evicted ids.
#[operator(fbgemm_rs)]
fn stored_changes(
    context: &Context,
    module: i64,
    since: &str,
    max_rows: usize,
    _like: TensorArg,
) -> Result<Vec<Tensor>> {
    let since: Vec<Mark> = parse("since", since)?;
    let changes = with_module(context, module, |bags| bags.changes(&since, max_rows))?;
    let header = json!([changes.since, changes.mark, changes.is_last]).to_string();
    let mut tensors = vec![context.copy(header.as_bytes())?];
    for table in &changes.tables {
        tensors.push(context.copy(&table.ids)?);
        tensors.push(context.copy(&table.rows)?);
        tensors.push(context.copy(&table.evicted)?);
    }
    Ok(tensors)
}

/// `tables` has the three tensors of `stored_changes` for each of the header's shards.
#[operator(fbgemm_rs)]
fn growing_apply(context: &Context, bags: i64, header: &str, tables: Vec<View>, time: usize) -> Result<()> {
    let Header { since, mark, shards } = parse("header", header)?;
    if tables.len() != 3 * shards.len() {
        return Err(Error::invalid("tables", format_args!("{} tensors", 3 * shards.len()), tables.len()));
    }
    let mut changes = Changes::new(since, mark, Vec::new());
    for ((table, first, last), &[ids, rows, evicted]) in shards.into_iter().zip(tables.as_chunks().0) {
        let mut own = TableChanges::new(table, first..=last);
        own.ids = read_vector(context, "ids", ids, ids.len())?;
        own.rows = read_vector(context, "rows", rows, rows.len())?;
        own.evicted = read_vector(context, "evicted", evicted, evicted.len())?;
        changes.tables.push(own);
    }
    lock(&*MODULES.get("bags", bags)?).apply(context, &changes, time as u64)
}
