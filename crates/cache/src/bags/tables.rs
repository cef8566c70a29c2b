//! Reading, writing and evicting the rows of one table.

use super::{NAME, StoredBags};
use crate::distinct::{host_context, on_host};
use crate::store::{Expiry, Usage};
use fbgemm_core::internal::validate;
use fbgemm_core::{Error, Result, Tensor, View};
use fbgemm_tbe_training_backward::Slot;

impl StoredBags {
    pub(super) fn check_table(&self, table: usize) -> Result<()> {
        let tables = self.rows.layout.plan.tables().len();
        if table < tables {
            Ok(())
        } else {
            Err(Error::invalid("table", format_args!("below {tables}"), table).during(NAME))
        }
    }

    /// The part's number, and the distinct ids with the places in `ids` of each.
    fn locate(&self, table: usize, slot: Option<Slot>, ids: &[i64]) -> Result<(usize, Vec<i64>, Vec<Vec<usize>>)> {
        self.check_table(table)?;
        let part = self.rows.layout.parts.iter().position(|part| part.slot == slot);
        let part = part.ok_or_else(|| Error::invalid("slot", "one of the optimizer's", format_args!("{slot:?}")))?;
        let rows = self.rows.layout.plan.tables()[table].rows;
        if let Some(at) = ids.iter().position(|&id| !self.rows.layout.growing && id as u64 >= rows as u64) {
            return Err(Error::out_of_bounds("ids", at as i64, format_args!("one of the {rows} rows"), ids[at]));
        }
        let mut order: Vec<_> = (0..ids.len()).collect();
        order.sort_by_key(|&at| ids[at]);
        let (ids, places) = order.chunk_by(|&a, &b| ids[a] == ids[b]).map(|run| (ids[run[0]], run.to_vec())).unzip();
        Ok((part, ids, places))
    }

    /// Some rows of a table, or with a `slot` their optimizer state, as `[ids, width]` on the CPU. It creates none.
    pub fn read(&mut self, table: usize, slot: Option<Slot>, ids: &[i64]) -> Result<Tensor> {
        validate::named(NAME, || {
            let (part, distinct, places) = self.locate(table, slot, ids)?;
            let host = host_context(&self.context);
            let layout = &self.rows.layout;
            let counted = self.rows.store.statistics;
            let range = layout.ranges(table).swap_remove(part);
            let part = layout.parts[part];
            let mut rows = host.zeros(part.dtype, &[ids.len(), range.len() / part.dtype.size()])?;
            let bytes = rows.view_mut().into_bytes()?;
            self.rows.store.read(&host, (table, &distinct), &|t, id, row| layout.fresh(t, id, row), |i, row| {
                places[i]
                    .iter()
                    .for_each(|at| bytes[at * range.len()..][..range.len()].copy_from_slice(&row[range.clone()]));
            })?;
            (self.rows.store.statistics.hits, self.rows.store.statistics.misses) = (counted.hits, counted.misses);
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
            let (part, distinct, places) = self.locate(table, slot, ids)?;
            self.rows.touch();
            let host = host_context(&self.context);
            let layout = &self.rows.layout;
            let range = layout.ranges(table).swap_remove(part);
            let dtype = layout.parts[part].dtype;
            validate::dtype("values", &values, &[dtype])?;
            validate::len("values", &values, ids.len() * (range.len() / dtype.size()))?;
            let values = on_host(&self.context, values)?;
            let (bytes, fresh) = (values.view().as_bytes()?, |t, id, row: &mut [u8]| layout.fresh(t, id, row));
            self.rows.store.write(&host, (table, &distinct), &fresh, |i, row| {
                row[range.clone()]
                    .copy_from_slice(&bytes[places[i][places[i].len() - 1] * range.len()..][..range.len()]);
            })
        })
    }

    /// How many rows of a table have been updated or written, and not evicted.
    pub fn row_count(&self, table: usize) -> Result<u64> {
        self.check_table(table).map(|()| self.rows.store.rows(table))
    }

    /// Those rows, by ascending id.
    pub fn rows(&mut self, table: usize) -> Result<Vec<(i64, Usage)>> {
        self.check_table(table)?;
        validate::named(NAME, || self.rows.store.list(table))
    }

    /// Evicts rows of a table, in one pass over it, and returns their number. An evicted row starts anew.
    pub fn evict(&mut self, table: usize, expiry: Expiry) -> Result<u64> {
        self.check_table(table)?;
        self.rows.touch();
        validate::named(NAME, || self.rows.store.expire(table, expiry))
    }
}
