//! Reading and writing the rows of one table.

use super::layout::Layout;
use super::{NAME, StoredBags};
use crate::distinct::{host_context, on_host};
use crate::store::{Store, Usage};
use fbgemm_core::internal::{lists, lock, validate};
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_tbe_common::internal::table_types::read_row;
use fbgemm_tbe_training_backward::Slot;
use std::sync::Mutex;

/// Some ids, without repeats.
struct Deduplicated {
    /// Ascending.
    ids: Vec<i64>,
    /// Where each was in the original list, ascending.
    positions: Vec<Vec<usize>>,
}

/// The weights of some rows.
pub(super) struct Weights {
    /// `[ids, dim]`, with the initial values of the rows that do not exist.
    pub values: Vec<f32>,
    /// The ids of those, ascending.
    pub absent: Vec<i64>,
}

/// The ids must be distinct.
pub(super) fn read_weights(
    host: &Context,
    layout: &Layout,
    store: &mut Store,
    table: usize,
    ids: &[i64],
) -> Result<Weights> {
    let dim = layout.plan.tables()[table].dim;
    let dtype = layout.plan.table_dtype();
    let mut values = lists::filled(0.0, ids.len().saturating_mul(dim))?;
    let absent = Mutex::new(lists::with_capacity(ids.len())?);
    let initialize = |table, id, row: &mut [u8]| {
        lock(&absent).push(id);
        layout.initialize(table, id, row);
    };
    let before = store.statistics;
    store.read(host, table, ids, &initialize, |position, row| {
        read_row(dtype, row, &mut values[position * dim..][..dim]);
    })?;
    store.statistics.hits = before.hits;
    store.statistics.misses = before.misses;
    let mut absent = std::mem::take(&mut *lock(&absent));
    absent.sort_unstable();
    Ok(Weights { values, absent })
}

impl StoredBags {
    pub(super) fn check_table(&self, table: usize) -> Result<()> {
        let tables = self.rows.layout.plan.tables().len();
        if table >= tables {
            return Err(Error::invalid("table", format_args!("below {tables}"), table).during(NAME));
        }
        Ok(())
    }

    /// The index of the part of a row that holds a slot, or the weights.
    fn part_of(&self, slot: Option<Slot>) -> Result<usize> {
        let missing = || {
            let name = slot.map_or("none", Slot::name);
            Error::bad_argument(
                "slot",
                format_args!("`slot` is {name}, which the optimizer does not keep for each row"),
            )
        };
        self.rows.layout.parts.iter().position(|part| part.slot == slot).ok_or_else(missing)
    }

    fn deduplicate(&self, table: usize, ids: &[i64]) -> Result<Deduplicated> {
        let rows = self.rows.layout.plan.tables()[table].rows;
        if let Some(bad) = ids.iter().position(|&id| !self.rows.layout.growing && id as u64 >= rows as u64) {
            return Err(Error::out_of_bounds("ids", bad as i64, format_args!("one of the {rows} rows"), ids[bad]));
        }
        let mut order: Vec<_> = (0..ids.len()).collect();
        order.sort_by_key(|&position| ids[position]);
        let positions: Vec<_> = order.chunk_by(|&a, &b| ids[a] == ids[b]).map(<[usize]>::to_vec).collect();
        Ok(Deduplicated { ids: positions.iter().map(|equal| ids[equal[0]]).collect(), positions })
    }

    /// Some rows of a table, or with a `slot` their optimizer state, as `[ids, dim]` on the CPU. Row-wise state has
    /// one column. No row is created.
    pub fn read(&mut self, table: usize, slot: Option<Slot>, ids: &[i64]) -> Result<Tensor> {
        validate::named(NAME, || {
            self.check_table(table)?;
            let part = self.part_of(slot)?;
            let distinct = self.deduplicate(table, ids)?;
            let host = host_context(&self.context);
            let (layout, store) = self.current_store()?;
            let before = store.statistics;
            let range = layout.ranges(table).swap_remove(part);
            let part = layout.parts[part];
            let mut rows = host.zeros(part.dtype, &[ids.len(), range.len() / part.dtype.size()])?;
            let bytes = rows.view_mut().into_bytes()?;
            let initialize = |table, id, row: &mut [u8]| layout.initialize(table, id, row);
            store.read(&host, table, &distinct.ids, &initialize, |i, row| {
                for position in &distinct.positions[i] {
                    bytes[position * range.len()..][..range.len()].copy_from_slice(&row[range.clone()]);
                }
            })?;
            // Only batches count as hits and misses.
            store.statistics.hits = before.hits;
            store.statistics.misses = before.misses;
            Ok(rows)
        })
    }

    /// Replaces what [`StoredBags::read`] gives, from the CPU or the module's device. Of equal ids the last counts.
    pub fn write<'a>(
        &mut self,
        table: usize,
        slot: Option<Slot>,
        ids: &[i64],
        values: impl Into<View<'a>>,
    ) -> Result<()> {
        let values = values.into();
        validate::named(NAME, || {
            self.check_table(table)?;
            let part = self.part_of(slot)?;
            let distinct = self.deduplicate(table, ids)?;
            let host = host_context(&self.context);
            let layout = &self.rows.layout;
            let range = layout.ranges(table).swap_remove(part);
            let dtype = layout.parts[part].dtype;
            validate::dtype("values", &values, &[dtype])?;
            validate::len("values", &values, ids.len() * (range.len() / dtype.size()))?;
            let values = on_host(&self.context, values)?;
            let bytes = values.view().as_bytes()?;
            self.write_rows(table, &distinct.ids, |layout, store| {
                let initialize = |table, id, row: &mut [u8]| layout.initialize(table, id, row);
                store.write(&host, table, &distinct.ids, &initialize, |i, row| {
                    let positions = &distinct.positions[i];
                    let last = positions[positions.len() - 1];
                    row[range.clone()].copy_from_slice(&bytes[last * range.len()..][..range.len()]);
                })
            })
        })
    }

    /// How many rows of a table have been updated or written, and not evicted.
    pub fn row_count(&self, table: usize) -> Result<u64> {
        self.check_table(table)?;
        let unstored = validate::named(NAME, || self.rows.tier.as_ref().map_or(Ok(0), |tier| tier.unstored(table)))?;
        Ok(self.rows.store.row_count(table) + unstored)
    }

    /// Those rows, by ascending id.
    pub fn rows(&mut self, table: usize) -> Result<Vec<(i64, Usage)>> {
        self.check_table(table)?;
        validate::named(NAME, || {
            let (_, store) = self.current_store()?;
            store.list(table)
        })
    }
}
