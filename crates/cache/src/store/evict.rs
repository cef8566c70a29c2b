//! Evicting rows for good. The choice depends only on the rows' usage, and not on whether they are in RAM or on disk.

use super::Store;
use super::disk::Verdict;
use super::ram::{Key, Ram};
use fbgemm_core::internal::lists;
use fbgemm_core::{Error, Result};

/// A full store drops one part in this many of its rows at once, since each time takes two passes over all of them.
const DROPPED_SHARE: u64 = 8;
/// The eviction threshold is estimated from about this many rows.
const SAMPLE: u64 = 1 << 15;

/// Which rows make room for new ones when growing tables are at their limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EvictBy {
    /// Those whose last update is longest ago.
    #[doc(alias = "LRU")]
    Age,
    /// Those with the lowest count, of updates or of scores, and of those the oldest.
    #[doc(alias = "LFU")]
    Count,
}

/// Which rows of a table to evict now. Without a rule it is none, and with several it is those that meet all.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
#[doc(alias("TTL", "eviction policy"))]
pub struct Expiry {
    max_age: Option<u64>,
    min_count: Option<f32>,
    decay: Option<f32>,
    min_norm: Option<f32>,
    kept_rows: Option<u64>,
}

impl Expiry {
    /// Evicts nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Evicts the rows whose last update was more than `age` ticks of the clock ago.
    pub fn with_max_age(self, age: u64) -> Self {
        Self { max_age: Some(age), ..self }
    }

    /// Evicts the rows with a count, of updates or of scores, below this.
    pub fn with_min_count(self, count: f32) -> Self {
        Self { min_count: Some(count), ..self }
    }

    /// First multiplies every count by this, which is from 0 to 1, so that old updates weigh less.
    pub fn with_decay(self, factor: f32) -> Self {
        Self { decay: Some(factor), ..self }
    }

    /// Evicts the rows whose weights have an L2 norm below this. That reads every row of the table.
    pub fn with_min_norm(self, norm: f32) -> Self {
        Self { min_norm: Some(norm), ..self }
    }

    /// Evicts all but this many rows: those with the highest counts, and of equal counts the newest.
    #[doc(alias = "feature score")]
    pub fn with_kept_rows(self, rows: u64) -> Self {
        Self { kept_rows: Some(rows), ..self }
    }

    pub(crate) fn min_norm(&self) -> Option<f32> {
        self.min_norm
    }

    pub(crate) fn check(&self) -> Result<()> {
        if let Some(decay) = self.decay.filter(|decay| !(0.0..=1.0).contains(decay)) {
            return Err(Error::bad_argument("expiry", format_args!("`expiry` needs a decay from 0 to 1, not {decay}")));
        }
        for (name, least) in [("count", self.min_count), ("norm", self.min_norm)] {
            if least.is_some_and(f32::is_nan) {
                return Err(Error::bad_argument("expiry", format_args!("`expiry` has a minimum {name} of NaN")));
            }
        }
        Ok(())
    }
}

/// When and how often a row has been updated.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Usage {
    /// The clock at its last update.
    pub time: u64,
    /// The number of its updates and the sum of its feature scores, less any decay.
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
    pub(crate) const BYTES: usize = 12;

    pub(super) fn of(record: &[u8]) -> Self {
        let time = record[..8].try_into();
        let count = record[8..Self::BYTES].try_into();
        Self { time: time.map_or(0, u64::from_le_bytes), count: count.map_or(0.0, f32::from_le_bytes) }
    }

    pub(super) fn store(self, record: &mut [u8]) {
        record[..8].copy_from_slice(&self.time.to_le_bytes());
        record[8..Self::BYTES].copy_from_slice(&self.count.to_le_bytes());
    }

    /// The count stays finite.
    pub(super) fn with_score(self, score: f32) -> Self {
        Self { count: (self.count + score).clamp(f32::MIN, f32::MAX), ..self }
    }

    /// An integer that sorts as the count does.
    fn count_order(self) -> u32 {
        let bits = self.count.to_bits();
        if self.count.is_sign_negative() { !bits } else { bits | 1 << 31 }
    }

    /// Rows with the lowest priority are evicted first. The key's hash breaks ties.
    fn priority(self, by: EvictBy, key: Key) -> u128 {
        let time = u128::from(self.time);
        let count = u128::from(self.count_order());
        let order = match by {
            EvictBy::Age => time << 32 | count,
            EvictBy::Count => count << 64 | time,
        };
        order << 32 | u128::from(key.hash() as u32)
    }
}

/// Gives a row in RAM its new usage, or evicts it.
fn apply(ram: &mut Ram, slot: usize, usage: Option<Usage>) {
    match usage {
        Some(usage) => usage.store(ram.record_mut(slot, Usage::BYTES)),
        None => ram.remove(slot),
    }
}

impl Store {
    /// Calls `filter` on every row of a table. It returns the row's new usage, or `None` to evict it.
    pub fn scan(&mut self, table: usize, mut filter: impl FnMut(i64, Usage) -> Option<Usage>) -> Result<()> {
        let cached = self.ram.list(|slot| slot.key().table as usize == table);
        self.write_back(cached.clone())?;
        let ram = &mut self.ram;
        let mut evicted = 0;
        match &mut self.disk {
            None => {
                for slot in cached {
                    let slot = slot as usize;
                    let kept = filter(ram.slots[slot].key().id, Usage::of(ram.record(slot, Usage::BYTES)));
                    evicted += u64::from(kept.is_none());
                    apply(ram, slot, kept);
                }
            }
            Some(disk) => disk.scan(table, |id, record| {
                let usage = Usage::of(record);
                let kept = filter(id, usage);
                if kept == Some(usage) {
                    return Verdict::Keep;
                }
                if let Some(slot) = ram.find(Key::new(table, id)) {
                    apply(ram, slot, kept);
                }
                let Some(changed) = kept else {
                    evicted += 1;
                    return Verdict::Remove;
                };
                changed.store(record);
                Verdict::Rewrite
            })?,
        }
        self.row_counts[table] = self.row_counts[table].saturating_sub(evicted);
        self.statistics.evicted += evicted;
        Ok(())
    }

    /// Evicts those of a table's distinct `ids` that exist, without a pass over the table.
    pub fn remove(&mut self, table: usize, ids: &[i64]) -> Result<()> {
        self.changes.note(table, ids);
        let on_disk = match &mut self.disk {
            Some(disk) => disk.remove(table, ids)?,
            None => vec![false; ids.len()],
        };
        let mut evicted = 0;
        for (&id, is_on_disk) in ids.iter().zip(on_disk) {
            let slot = self.ram.find(Key::new(table, id));
            if let Some(slot) = slot {
                self.ram.remove(slot);
            }
            evicted += u64::from(is_on_disk || slot.is_some());
        }
        self.row_counts[table] = self.row_counts[table].saturating_sub(evicted);
        self.statistics.evicted += evicted;
        Ok(())
    }

    /// The rows of a table that exist, by ascending id.
    pub fn list(&mut self, table: usize) -> Result<Vec<(i64, Usage)>> {
        let mut rows = Vec::new();
        self.scan(table, |id, usage| {
            rows.push((id, usage));
            Some(usage)
        })?;
        rows.sort_unstable_by_key(|&(id, _)| id);
        Ok(rows)
    }

    /// The ids alone.
    pub fn ids(&mut self, table: usize) -> Result<Vec<i64>> {
        let mut ids = lists::with_capacity(self.row_count(table) as usize)?;
        self.scan(table, |id, usage| {
            ids.push(id);
            Some(usage)
        })?;
        ids.sort_unstable();
        Ok(ids)
    }

    /// As [`Store::scan`], and notes the evicted rows for exports.
    fn sweep(&mut self, table: usize, mut filter: impl FnMut(i64, Usage) -> Option<Usage>) -> Result<()> {
        let mut changes = std::mem::take(&mut self.changes);
        let result = self.scan(table, |id, usage| {
            let kept = filter(id, usage);
            if kept.is_none() {
                changes.note(table, &[id]);
            }
            kept
        });
        self.changes = changes;
        result
    }

    /// Gives these rows of a table their usage, and drops the others, which does not count as eviction.
    pub fn retain(&mut self, table: usize, mut rows: Vec<(i64, Usage)>) -> Result<()> {
        self.changes.forget();
        rows.sort_unstable_by_key(|&(id, _)| id);
        let evicted = self.statistics.evicted;
        self.scan(table, |id, _| {
            let position = rows.binary_search_by_key(&id, |&(id, _)| id).ok()?;
            let (_, usage) = rows[position];
            Some(usage)
        })?;
        self.statistics.evicted = evicted;
        Ok(())
    }

    /// Returns the number of rows that it has evicted. `faint` has the ids, ascending, of the rows whose norm is below
    /// the expiry's.
    pub fn expire(&mut self, table: usize, expiry: Expiry, faint: &[i64]) -> Result<u64> {
        let before = self.row_count(table);
        let now = self.time;
        let decay = expiry.decay.unwrap_or(1.0);
        let rank = |id: i64, usage: Usage| (usage.count_order(), usage.time, id);
        let mut highest_surplus = None;
        if let Some(kept_rows) = expiry.kept_rows.filter(|&rows| rows < before) {
            let mut rows = self.list(table)?;
            if let Some(last) = rows.len().checked_sub(kept_rows as usize + 1) {
                let (_, &mut (id, usage), _) = rows.select_nth_unstable_by_key(last, |&(id, usage)| rank(id, usage));
                highest_surplus = Some(rank(id, usage));
            }
        }
        self.sweep(table, |id, usage| {
            let count = usage.count * decay;
            let verdicts = [
                expiry.max_age.map(|max_age| now.saturating_sub(usage.time) > max_age),
                expiry.min_count.map(|min_count| count < min_count),
                expiry.min_norm.map(|_| faint.binary_search(&id).is_ok()),
                expiry.kept_rows.map(|_| Some(rank(id, usage)) <= highest_surplus),
            ];
            let expired = verdicts.into_iter().flatten().reduce(|a, b| a && b).unwrap_or(false);
            (!expired).then_some(Usage { count, ..usage })
        })?;
        Ok(before - self.row_count(table))
    }

    /// Makes sure of room for one more row of a table.
    pub(super) fn make_room(&mut self, table: usize) -> Result<()> {
        let one_row = |other| usize::from(other == table);
        self.check_room(one_row)?;
        let Some(by) = self.limits.evict_by else { return Ok(()) };
        while self.free_rows(table) == 0 {
            let threshold = self.eviction_threshold(by)?;
            self.check_room(one_row)?;
            for table in self.unprotected() {
                self.sweep(table, |id, usage| (usage.priority(by, Key::new(table, id)) > threshold).then_some(usage))?;
            }
        }
        Ok(())
    }

    fn unprotected(&self) -> Vec<usize> {
        (0..self.protected.len()).filter(|&table| !self.protected[table]).collect()
    }

    /// The priority up to which a full store drops its rows, from a sample that the keys' hashes pick. It also recounts
    /// the rows.
    fn eviction_threshold(&mut self, by: EvictBy) -> Result<u128> {
        let tables = self.unprotected();
        let stride = tables.iter().map(|&table| self.row_count(table)).sum::<u64>().div_ceil(SAMPLE);
        let mut sample = Vec::new();
        for table in tables {
            let mut count = 0;
            self.scan(table, |id, usage| {
                let key = Key::new(table, id);
                if (key.hash() >> 32).is_multiple_of(stride) {
                    sample.push(usage.priority(by, key));
                }
                count += 1;
                Some(usage)
            })?;
            self.row_counts[table] = count;
        }
        sample.sort_unstable();
        let rank = sample.len().saturating_sub(1) / DROPPED_SHARE as usize;
        Ok(sample.get(rank).copied().unwrap_or(u128::MAX))
    }
}
