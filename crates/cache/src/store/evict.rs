//! Which rows go for good. The choice depends only on the rows' history, and not on where they are.

use super::ram::hash;
use super::{Store, disk};
use fbgemm_core::{Error, ErrorKind, Result};
use redb::ReadableTable;
use std::ops::Bound;

/// A full store drops this part of its rows at once, since each time takes two passes over all of them.
const DROPPED_SHARE: u64 = 8;
/// About this many rows decide where that part ends.
const SAMPLE: u64 = 1 << 15;
/// The rows of a disk that are looked at between its writes.
const CHUNK: usize = 1 << 14;

/// Which rows make room for new ones when growing tables are at their limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EvictBy {
    /// Those whose last update is longest ago.
    Age,
    /// Those with the fewest updates, and of those the oldest.
    Count,
}

/// Which rows of a table to evict now. Without a rule it is none, and with both it is those that meet both.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct Expiry {
    age: Option<u64>,
    count: Option<f32>,
    decay: Option<f32>,
}

impl Expiry {
    /// Evicts nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Evicts the rows whose last update was more than `age` ticks of the clock ago.
    pub fn with_max_age(self, age: u64) -> Self {
        Self { age: Some(age), ..self }
    }

    /// Evicts the rows with a count of updates below this.
    pub fn with_min_count(self, count: f32) -> Self {
        Self { count: Some(count), ..self }
    }

    /// First multiplies every count by this, which is from 0 to 1, so that old updates weigh less.
    pub fn with_decay(self, factor: f32) -> Self {
        Self { decay: Some(factor), ..self }
    }
}

/// A row's history.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Usage {
    /// The clock at its last update.
    pub time: u64,
    /// The number of its updates, less any decay.
    pub count: f32,
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl Usage {
    pub fn new(time: u64, count: f32) -> Self {
        Self { time, count }
    }
}

impl Usage {
    pub(super) const BYTES: usize = 12;

    pub(super) fn of(record: &[u8]) -> Self {
        let time = record[..8].try_into();
        let count = record[8..Self::BYTES].try_into();
        Self { time: time.map_or(0, u64::from_le_bytes), count: count.map_or(0.0, f32::from_le_bytes) }
    }

    pub(super) fn store(self, record: &mut [u8]) {
        record[..8].copy_from_slice(&self.time.to_le_bytes());
        record[8..Self::BYTES].copy_from_slice(&self.count.to_le_bytes());
    }

    /// Rows with the least go first. A hash breaks ties.
    fn worth(self, by: EvictBy, hash: u64) -> u128 {
        let time = u128::from(self.time);
        let count = u128::from(self.count.to_bits());
        (if by == EvictBy::Age { time << 32 | count } else { count << 64 | time }) << 32 | u128::from(hash as u32)
    }
}

/// The next rows of a disk after `last`, with their histories.
fn scan(rows: &disk::Rows<'_>, last: Bound<i64>) -> Result<Vec<(i64, Usage)>, redb::Error> {
    let entry = |entry: Result<(redb::AccessGuard<'_, i64>, redb::AccessGuard<'_, &[u8]>), _>| {
        entry.map(|(id, record)| (id.value(), Usage::of(record.value())))
    };
    Ok(rows.range((last, Bound::Unbounded))?.take(CHUNK).map(entry).collect::<Result<_, redb::StorageError>>()?)
}

impl Store {
    /// Calls `judge` on every row of a table. It gives the row's new history, or none to evict it.
    pub fn sweep(&mut self, table: usize, mut judge: impl FnMut(i64, Usage) -> Option<Usage>) -> Result<()> {
        let cached = self.ram.list(|slot| slot.key().0 as usize == table);
        let mut evicted = 0;
        self.write_back(cached.clone())?;
        let mut follow = |ram: &mut super::Ram, slot: Option<usize>, verdict: Option<Usage>| {
            evicted += u64::from(verdict.is_none());
            match (slot, verdict) {
                (Some(slot), Some(usage)) => usage.store(ram.record_mut(slot, Usage::BYTES)),
                (Some(slot), None) => ram.remove(slot),
                (None, _) => {}
            }
        };
        match &mut self.disk {
            None => cached.into_iter().map(|slot| slot as usize).for_each(|slot| {
                let verdict = judge(self.ram.slots[slot].key().1, Usage::of(self.ram.record(slot, Usage::BYTES)));
                follow(&mut self.ram, Some(slot), verdict);
            }),
            Some(disk) => disk.rows(table as u32, |rows| {
                let mut chunk = scan(rows, Bound::Unbounded)?;
                while let Some(&(last, _)) = chunk.last() {
                    for (id, usage) in chunk {
                        let verdict = judge(id, usage);
                        match verdict {
                            Some(same) if same == usage => continue,
                            Some(changed) => {
                                let mut record =
                                    rows.get(id)?.map(|record| record.value().to_vec()).unwrap_or_default();
                                changed.store(&mut record);
                                rows.insert(id, &record[..])?;
                            }
                            None => drop(rows.remove(id)?),
                        }
                        let slot = self.ram.find((table as u32, id));
                        follow(&mut self.ram, slot, verdict);
                    }
                    chunk = scan(rows, Bound::Excluded(last))?;
                }
                Ok(())
            })?,
        }
        self.counts[table] = self.counts[table].saturating_sub(evicted);
        self.statistics.evicted += evicted;
        Ok(())
    }

    /// The rows of a table that exist, by ascending id.
    pub fn list(&mut self, table: usize) -> Result<Vec<(i64, Usage)>> {
        let mut rows = Vec::new();
        self.sweep(table, |id, usage| {
            rows.push((id, usage));
            Some(usage)
        })?;
        rows.sort_unstable_by_key(|&(id, _)| id);
        Ok(rows)
    }

    /// Gives these rows of a table their histories, and drops the others, which does not count as eviction.
    pub fn retain(&mut self, table: usize, mut rows: Vec<(i64, Usage)>) -> Result<()> {
        rows.sort_unstable_by_key(|&(id, _)| id);
        let evicted = self.statistics.evicted;
        self.sweep(table, |id, _| rows.binary_search_by_key(&id, |&(own, _)| own).ok().map(|at| rows[at].1))?;
        self.statistics.evicted = evicted;
        Ok(())
    }

    /// The most rows of all tables together.
    pub fn max_rows(&self) -> usize {
        self.limits.rows
    }

    /// Returns the number of rows that have gone.
    pub fn expire(&mut self, table: usize, expiry: Expiry) -> Result<u64> {
        let before = self.counts[table];
        let now = self.time;
        let decay = expiry.decay.unwrap_or(1.0);
        if !(0.0..=1.0).contains(&decay) || expiry.count.is_some_and(f32::is_nan) {
            return Err(Error::invalid("expiry", "of a count and a decay from 0 to 1", format_args!("{expiry:?}")));
        }
        self.sweep(table, |_, Usage { time, count }| {
            let rules =
                [expiry.age.map(|age| now.saturating_sub(time) > age), expiry.count.map(|least| count * decay < least)];
            let expired = rules.contains(&Some(true)) && !rules.contains(&Some(false));
            (!expired).then_some(Usage { time, count: count * decay })
        })?;
        Ok(before - self.counts[table])
    }

    /// How many more rows the limit allows.
    pub(super) fn room(&self) -> u64 {
        (self.limits.rows as u64).saturating_sub(self.counts.iter().sum())
    }

    /// An error if this many more rows would pass the limit, and none may be evicted.
    pub fn check_room(&self, rows: usize) -> Result<()> {
        if self.limits.evict_by.is_some() || rows as u64 <= self.room() {
            return Ok(());
        }
        let limit = self.limits.rows;
        let message = format_args!("the tables are at their limit of {limit} rows: raise it, or let rows be evicted");
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }

    /// As [`Store::check_room`], and allocates their RAM, so that writing them does not fail half way.
    pub fn reserve(&mut self, rows: usize) -> Result<()> {
        self.check_room(rows)?;
        self.ram.reserve(rows)
    }

    /// Makes sure of room for one more row.
    pub(super) fn make_room(&mut self) -> Result<()> {
        self.check_room(1)?;
        while let Some(by) = self.limits.evict_by.filter(|_| self.room() == 0) {
            let rows = self.counts.iter().sum::<u64>();
            let mut sample = Vec::new();
            for table in 0..self.counts.len() {
                let mut count = 0;
                self.sweep(table, |id, usage| {
                    let hash = hash((table as u32, id));
                    sample.extend((hash >> 32).is_multiple_of(rows.div_ceil(SAMPLE)).then(|| usage.worth(by, hash)));
                    count += 1;
                    Some(usage)
                })?;
                self.counts[table] = count;
            }
            sample.sort_unstable();
            let last =
                sample.get(sample.len().saturating_sub(1) / DROPPED_SHARE as usize).copied().unwrap_or(u128::MAX);
            for table in 0..self.counts.len() {
                self.sweep(table, |id, usage| (usage.worth(by, hash((table as u32, id))) > last).then_some(usage))?;
            }
        }
        Ok(())
    }
}
