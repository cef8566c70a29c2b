//! Whether new rows are within a store's limits. Without a disk, the bytes of RAM are one of those.

use super::Store;
use fbgemm_core::{Error, ErrorKind, Result};

impl Store {
    /// The most rows of all tables together, if the tables' numbers of rows are in this proportion.
    pub fn max_rows(&self, rows: impl Fn(usize) -> u64) -> u64 {
        let in_ram = if self.is_durable() { u64::MAX } else { self.ram.capacity(rows) };
        in_ram.min(self.limits.rows as u64)
    }

    fn holds(&self, rows: impl Fn(usize) -> u64) -> bool {
        (0..self.row_counts.len()).map(&rows).sum::<u64>() <= self.max_rows(rows)
    }

    /// How many more rows of a table the limits allow.
    pub(super) fn free_rows(&self, table: usize) -> u64 {
        let in_ram = if self.is_durable() { u64::MAX } else { self.ram.free_rows(table) as u64 };
        (self.limits.rows as u64).saturating_sub(self.row_counts.iter().sum()).min(in_ram)
    }

    /// How many rows of any tables the limits allow beside these more of each, unless those pass the limits already.
    pub fn spare_rows(&self, new: impl Fn(usize) -> u64) -> Option<u64> {
        let tables = 0..self.row_counts.len();
        let rows = tables.clone().fold(0u64, |rows, table| rows.saturating_add(self.row_counts[table] + new(table)));
        // A directory may have been opened under a lower limit than it was filled under.
        let is_none_new = tables.clone().all(|table| new(table) == 0);
        let spare = (self.limits.rows as u64).checked_sub(rows).or(is_none_new.then_some(0))?;
        if self.is_durable() {
            return Some(spare);
        }
        let cost = |table| self.ram.cost(table) as u64;
        let bytes =
            tables.clone().fold(0u64, |bytes, table| bytes.saturating_add(new(table).saturating_mul(cost(table))));
        let left = (self.ram.free_bytes() as u64).checked_sub(bytes)?;
        Some(spare.min(left / tables.map(cost).max().unwrap_or(1)))
    }

    /// An error if new rows would pass the limits, and none may be evicted. `new` gives their number in each table.
    pub fn check_room(&self, new: impl Fn(usize) -> usize) -> Result<()> {
        let all = |table: usize| self.row_counts[table] + new(table) as u64;
        // The rows of other tables make room for each other, one at a time.
        let staying = |table: usize| if self.protected[table] { all(table) } else { new(table).min(1) as u64 };
        let can_evict = self.limits.evict_by.is_some() && (!self.protected.contains(&true) || self.holds(staying));
        if can_evict || self.holds(all) || (0..self.row_counts.len()).all(|t| new(t) == 0) {
            return Ok(());
        }
        let limit = self.max_rows(all);
        let message = format_args!("the tables are at their limit of {limit} rows: raise it, or let rows be evicted");
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }

    /// As [`Store::check_room`], and allocates their RAM, so that writing them does not fail half way.
    pub fn reserve(&mut self, new: impl Fn(usize) -> usize) -> Result<()> {
        self.check_room(&new)?;
        self.ram.reserve((0..self.row_counts.len()).map(|table| (table, new(table))))
    }
}
