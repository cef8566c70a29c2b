//! Giving a GPU the addresses of records in RAM, so that it moves rows and the host only finds them.
//!
//! Only a store without a disk does that, since no transfer moves its other records.

use super::bulk::TASK_ROWS;
use super::{Key, Pinner, Store};
use fbgemm_core::internal::lock;
use fbgemm_core::{Context, Error, ErrorKind, Result};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

impl Store {
    /// Pins all records, and returns whether that has worked. Then they stay pinned.
    pub fn pin(&mut self, pinner: &dyn Pinner) -> bool {
        !self.is_durable() && self.ram.pin(|_| 0, pinner)
    }

    pub fn unpin(&mut self) {
        self.ram.unpin();
    }

    /// An error in a process that was forked while records were pinned.
    pub fn check_process(&self) -> Result<()> {
        if self.ram.is_lost() {
            let message = "a forked process cannot use these tables, since their rows in RAM are pinned for a GPU";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(())
    }

    /// As [`Store::load`], after [`Store::pin`]. Each key gets the `entry` for whether it exists, and its record's
    /// address.
    pub fn locate<T: Send>(
        &mut self,
        context: &Context,
        key: impl Fn(usize) -> Key + Sync,
        entries: &mut [T],
        entry: impl Fn(Key, bool) -> T + Sync,
        records: &mut [usize],
    ) {
        let count = entries.len() as u64;
        let tasks: Vec<_> = entries.chunks_mut(TASK_ROWS).zip(records.chunks_mut(TASK_ROWS)).map(Mutex::new).collect();
        let hits = AtomicU64::new(0);
        let ram = &self.ram;
        context.parallel_for(tasks.len(), &|task| {
            let (entries, records) = &mut *lock(&tasks[task]);
            let key = |row| key(task * TASK_ROWS + row);
            let mut found = 0;
            ram.find_all((0..entries.len()).map(|row| (row, key(row))), |row, key, slot| {
                entries[row] = entry(key, slot.is_some());
                records[row] = slot.map_or(0, |slot| ram.record_pointer(slot).expose_provenance());
                found += u64::from(slot.is_some());
            });
            hits.fetch_add(found, Ordering::Relaxed);
        });
        let hits = hits.into_inner();
        self.statistics.hits += hits;
        self.statistics.misses += count - hits;
    }

    /// As [`Store::put`], but the caller must write the records. Each entry gets the address of its own, which is
    /// pinned, or zero if it has no key. If that cannot be done, it returns false and has added no row.
    pub fn claim<T: Sync>(
        &mut self,
        context: &Context,
        entries: &[T],
        key: impl Fn(&T) -> Option<Key> + Sync,
        records: &mut [usize],
        pinner: &dyn Pinner,
    ) -> Result<bool> {
        let tasks: Vec<_> = records.chunks_mut(TASK_ROWS).map(Mutex::new).collect();
        let others = Mutex::new(Vec::new());
        let ram = &self.ram;
        context.parallel_for(tasks.len(), &|task| {
            let records = &mut *lock(&tasks[task]);
            let first = task * TASK_ROWS;
            let keys = (0..records.len()).filter_map(|row| Some((row, key(&entries[first + row])?)));
            let mut missed = Vec::new();
            records.fill(0);
            ram.find_all(keys, |row, key, slot| match slot {
                Some(slot) => records[row] = ram.record_pointer(slot).expose_provenance(),
                None => missed.push((first + row, key)),
            });
            if !missed.is_empty() {
                lock(&others).extend(missed);
            }
        });
        drop(tasks);
        let others = std::mem::take(&mut *lock(&others));

        let mut new = vec![0; self.row_counts.len()];
        others.iter().for_each(|(_, key)| new[key.table as usize] += 1);
        if self.is_durable() || self.spare_rows(|table| new[table] as u64).is_none() {
            return Ok(false);
        }
        self.ram.reserve(new.iter().copied().enumerate())?;
        if !self.ram.pin(|table| new[table], pinner) {
            return Ok(false);
        }
        self.ram
            .insert_all_reserved(&others, |ram, row, slot| records[row] = ram.record_pointer(slot).expose_provenance());
        self.row_counts.iter_mut().zip(new).for_each(|(count, new)| *count += new as u64);
        if self.changes.is_kept() {
            entries.iter().filter_map(key).for_each(|key| self.changes.note(key.table as usize, &[key.id]));
        }
        Ok(true)
    }
}
