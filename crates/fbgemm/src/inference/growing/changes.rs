//! Applying a trainer's changes to serving tables.
//!
//! A full export empties nothing at its start, since the tables are in use. It sets the counts of their rows to zero
//! instead, and at its end drops the rows that have not been written since.

use super::{GrowingBags, NAME};
use crate::inference::ops;
use fbgemm_cache::internal::distinct::host_context;
use fbgemm_cache::{Changes, Mark, TableChanges, Usage};
use fbgemm_core::internal::{lists, validate};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View, bf16, f16};
use serde::{Deserialize, Serialize};
use std::ops::RangeInclusive;

/// Some ids of one table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Shard {
    table: usize,
    ids: RangeInclusive<i64>,
}

impl Shard {
    fn overlaps(&self, other: &Self) -> bool {
        self.table == other.table && self.ids.start() <= other.ids.end() && other.ids.start() <= self.ids.end()
    }
}

/// A trainer whose changes the tables follow. The fields' names are part of the stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Feed {
    mark: Mark,
    shards: Vec<Shard>,
}

fn bad_changes(sentence: impl std::fmt::Display) -> Error {
    Error::bad_argument("changes", format_args!("`changes` {sentence}"))
}

impl GrowingBags {
    /// The mark of the last chunk from each trainer, for [`StoredBags::changes`](fbgemm_cache::StoredBags::changes).
    pub fn marks(&self) -> Vec<Mark> {
        self.feeds.iter().map(|feed| feed.mark).collect()
    }

    /// Quantizes a chunk's rows, gives them this `time`, and removes its evicted ids. The last chunk of a full export
    /// also removes the rows that the trainer does not have.
    ///
    /// # Errors
    /// If the chunk does not follow the last one from its trainer, if it does not fit the tables or the memory, or if a
    /// row cannot be quantized. The mark stays then, so that nothing is ever skipped.
    pub fn apply(&mut self, context: &Context, changes: &Changes, time: u64) -> Result<()> {
        validate::named(NAME, || {
            let host = host_context(context);
            let shard = |own: &TableChanges| Shard { table: own.table, ids: own.id_range.clone() };
            let shards: Vec<_> = changes.tables.iter().map(shard).collect();
            for (position, shard) in shards.iter().enumerate() {
                if shards[..position].iter().any(|other| other.overlaps(shard)) {
                    return Err(bad_changes(format_args!("has table {} twice", shard.table)));
                }
            }
            let is_followed = |since| self.feeds.iter().any(|feed| feed.mark == since && feed.shards == shards);
            if !changes.since.is_none_or(is_followed) {
                return Err(bad_changes(
                    "does not follow the last chunk that these tables have had: ask the trainer again with their marks",
                ));
            }
            let encoded = changes.tables.iter().map(|own| self.encode(&host, own)).collect::<Result<Vec<_>>>()?;

            let is_replaced = |feed: &Feed| feed.shards.iter().any(|old| shards.iter().any(|new| new.overlaps(old)));
            if changes.since.is_none() {
                self.feeds.retain(|feed| !is_replaced(feed));
                self.filter_shards(&shards, |usage| Some(Usage::new(usage.time, 0.0)))?;
            }
            for own in &changes.tables {
                self.remove(own.table, &own.evicted)?;
            }
            for (own, rows) in changes.tables.iter().zip(&encoded) {
                self.update(&host, own.table, &own.ids, rows, time)?;
            }
            let was_full = changes.since.is_none_or(|since| since.is_within_full_export());
            if was_full && !changes.mark.is_within_full_export() {
                self.filter_shards(&shards, |usage| (usage.count > 0.0).then_some(usage))?;
            }
            self.feeds.retain(|feed| !is_replaced(feed));
            self.feeds.push(Feed { mark: changes.mark, shards });
            Ok(())
        })
    }

    /// Checks one table's changes, and returns its rows as the table stores them.
    fn encode(&self, host: &Context, own: &TableChanges) -> Result<Tensor> {
        let table = own.table;
        let tables = self.plan.tables();
        let Some(shape) = tables.get(table) else {
            return Err(bad_changes(format_args!("has table {table}, but there are only {}", tables.len())));
        };
        let [rows, dim] = [own.ids.len(), shape.dim];
        if Some(own.rows.len()) != rows.checked_mul(dim) {
            let found = own.rows.len();
            return Err(bad_changes(format_args!(
                "must have {rows} rows of {dim} for table {table}, not {found} values"
            )));
        }
        if let Some(id) = own.ids.iter().chain(&own.evicted).find(|id| !own.id_range.contains(id)) {
            let range = &own.id_range;
            return Err(bad_changes(format_args!("has the id {id} for table {table}, outside its shard's {range:?}")));
        }
        let quantize = |values: View<'_>| ops::quantize_rows(host, &self.plan, table, values.reshape(&[rows, dim])?);
        let values = own.rows.iter().copied();
        match shape.row_type.dtype() {
            Some(DType::F16) => quantize(View::from(&lists::collect(values.map(f16::from_f32))?)),
            Some(DType::BF16) => quantize(View::from(&lists::collect(values.map(bf16::from_f32))?)),
            _ => quantize(View::from(&own.rows)),
        }
    }

    /// `filter` returns the new usage of a row in these shards, or `None` to remove it.
    fn filter_shards(&mut self, shards: &[Shard], filter: impl Fn(Usage) -> Option<Usage>) -> Result<()> {
        for shard in shards {
            self.store
                .scan(shard.table, |id, usage| if shard.ids.contains(&id) { filter(usage) } else { Some(usage) })?;
        }
        Ok(())
    }
}
