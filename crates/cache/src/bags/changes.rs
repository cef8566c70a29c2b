//! Incremental export: the rows that have changed and the ids that were evicted since a mark.

use super::tables::read_weights;
use super::{NAME, StoredBags};
use crate::distinct::host_context;
use crate::store::Mark;
use fbgemm_core::internal::{lists, validate};
use fbgemm_core::{Error, Result};
use serde::{Deserialize, Serialize};
use std::ops::RangeInclusive;

/// One chunk of an export, from [`StoredBags::changes`]. It can be sent elsewhere with serde.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[doc(alias("delta", "incremental dump"))]
pub struct Changes {
    /// The mark that it follows. Without one it starts a full export, which replaces all that the reader has.
    pub since: Option<Mark>,
    /// The mark to ask with next.
    pub mark: Mark,
    /// Whether a reader with this chunk has the tables as they were when it was taken.
    pub is_last: bool,
    /// One for each table.
    pub tables: Vec<TableChanges>,
}

/// One table's part of [`Changes`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TableChanges {
    /// The reader's table that it is for. That is the trainer's own number for it, unless you change it.
    pub table: usize,
    /// The ids that this trainer speaks for: all of them. Narrow it where the shards of a table have one reader.
    pub id_range: RangeInclusive<i64>,
    /// The ids that have a new row, ascending.
    pub ids: Vec<i64>,
    /// Their weights, `[ids, dim]`.
    pub rows: Vec<f32>,
    /// The ids that have no row any more, ascending. The reader may never have seen some of them.
    pub evicted: Vec<i64>,
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl Changes {
    pub fn new(since: Option<Mark>, mark: Mark, tables: Vec<TableChanges>) -> Self {
        Self { since, mark, is_last: false, tables }
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl TableChanges {
    pub fn new(table: usize, id_range: RangeInclusive<i64>) -> Self {
        Self { table, id_range, ids: Vec::new(), rows: Vec::new(), evicted: Vec::new() }
    }
}

impl StoredBags {
    /// Up to `max_rows` of the rows that have changed or gone since a mark, as they are now. Training may go on between
    /// calls, and any number of readers may each follow their own marks.
    ///
    /// `since` has the mark of the reader's last chunk, and may have those of other trainers too. If none of them can
    /// be served, the chunk starts a full export. So it is after the directory has been opened anew, and for a reader
    /// who is more than [`StoredBags::set_max_tracked_changes`] behind.
    ///
    /// # Errors
    /// [`OutOfMemory`](fbgemm_core::ErrorKind::OutOfMemory) if the reader has fallen that far behind during a full
    /// export.
    pub fn changes(&mut self, since: &[Mark], max_rows: usize) -> Result<Changes> {
        validate::named(NAME, || {
            if max_rows == 0 {
                return Err(Error::invalid("max_rows", "at least 1", 0));
            }
            let host = host_context(&self.context);
            let (layout, store) = self.current_store()?;
            let shapes = layout.plan.tables();
            let fixed_rows: Option<Vec<_>> = (!layout.growing).then(|| shapes.iter().map(|shape| shape.rows).collect());
            let chunk = store.next_chunk(since, max_rows, fixed_rows.as_deref())?;

            let mut tables = Vec::new();
            for (table, ids) in chunk.ids.iter().enumerate() {
                let weights = read_weights(&host, layout, store, table, ids)?;
                let mut own = TableChanges::new(table, i64::MIN..=i64::MAX);
                // In a table of fixed size, a row that does not exist has its initial values.
                if layout.growing {
                    own.evicted = weights.absent;
                }
                lists::reserve(&mut own.rows, weights.values.len())?;
                let dim = shapes[table].dim;
                for (position, &id) in ids.iter().enumerate() {
                    if own.evicted.binary_search(&id).is_err() {
                        own.ids.push(id);
                        own.rows.extend_from_slice(&weights.values[position * dim..][..dim]);
                    }
                }
                tables.push(own);
            }
            Ok(Changes { since: chunk.since, mark: chunk.mark, is_last: chunk.is_last, tables })
        })
    }

    /// How many changed or evicted rows are remembered for [`StoredBags::changes`], from its first call on. Each takes
    /// up to about 70 bytes of RAM. The default is 2^22.
    pub fn set_max_tracked_changes(&mut self, rows: usize) -> Result<()> {
        validate::named(NAME, || {
            let (_, store) = self.current_store()?;
            store.changes.set_limit(rows)
        })
    }
}
