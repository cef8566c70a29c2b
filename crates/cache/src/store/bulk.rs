//! Moving whole records to and from the cache above the store. Those in RAM are found and copied on all threads.

use super::ram::Ram;
use super::{Key, Store, Usage};
use fbgemm_core::internal::{lists, lock};
use fbgemm_core::{Context, Result};
use fbgemm_simd::prefetch;
use std::sync::Mutex;

/// The rows that one thread takes at a time.
pub(super) const TASK_ROWS: usize = 128;
/// A record is prefetched this many rows before it is copied.
const PREFETCH_ROWS: usize = 4;

impl Store {
    /// An error if the disk has failed.
    pub fn check(&self) -> Result<()> {
        self.disk.as_ref().map_or(Ok(()), |disk| disk.check())
    }

    /// Looks for as many distinct keys as there are `entries`. Each gets the `entry` for its usage, if it exists. Its
    /// bytes then go to `rows`, which has `stride` for each.
    pub fn load<T: Send>(
        &mut self,
        context: &Context,
        key: impl Fn(usize) -> Key + Sync,
        entries: &mut [T],
        entry: impl Fn(Key, Option<Usage>) -> T + Sync,
        rows: &mut [u8],
        stride: usize,
    ) -> Result<()> {
        self.check()?;
        let split = |record: &[u8], row: &mut [u8]| {
            row[..record.len() - Usage::BYTES].copy_from_slice(&record[Usage::BYTES..]);
            Usage::of(record)
        };
        let mut slots = lists::filled(None, entries.len())?;
        let tasks = slots.chunks_mut(TASK_ROWS).zip(entries.chunks_mut(TASK_ROWS));
        let tasks: Vec<_> = tasks.zip(rows.chunks_mut(TASK_ROWS * stride)).map(Mutex::new).collect();
        let Self { ram, record_bytes, .. } = &*self;
        context.parallel_for(tasks.len(), &|task| {
            let ((slots, entries), rows) = &mut *lock(&tasks[task]);
            let key = |row| key(task * TASK_ROWS + row);
            ram.find_all((0..slots.len()).map(|row| (row, key(row))), |row, _, slot| slots[row] = slot);
            let record = |row| Some(ram.record((*slots.get(row)?)?, record_bytes[key(row).table as usize]));
            for (row, (own, bytes)) in entries.iter_mut().zip(rows.chunks_mut(stride)).enumerate() {
                if let Some(later) = record(row + PREFETCH_ROWS) {
                    prefetch(later.as_ptr(), later.len());
                }
                *own = entry(key(row), record(row).map(|record| split(record, bytes)));
            }
        });
        drop(tasks);

        let hits = slots.iter().flatten().count();
        self.statistics.hits += hits as u64;
        self.statistics.misses += (slots.len() - hits) as u64;
        if !self.is_durable() {
            return Ok(());
        }
        slots.iter().flatten().for_each(|&slot| self.ram.slots[slot].referenced = true);
        let others = slots.iter().enumerate().filter(|(_, slot)| slot.is_none()).map(|(row, _)| (row, key(row)));
        for (table, positions, ids) in by_table(others.collect()) {
            self.read_records(context, table, &ids, |other, record| {
                let row = positions[other];
                entries[row] = entry(key(row), Some(split(record, &mut rows[row * stride..])));
            })?;
        }
        Ok(())
    }

    /// Writes the distinct rows for which `describe` has a key and a usage. `rows` has `stride` bytes for each entry.
    pub fn put<T: Sync>(
        &mut self,
        context: &Context,
        entries: &[T],
        describe: impl Fn(&T) -> Option<(Key, Usage)> + Sync,
        rows: &[u8],
        stride: usize,
    ) -> Result<()> {
        self.check()?;
        let join = |row: usize, record: &mut [u8]| {
            let (own_usage, bytes) = record.split_at_mut(Usage::BYTES);
            describe(&entries[row]).into_iter().for_each(|(_, usage)| usage.store(own_usage));
            bytes.copy_from_slice(&rows[row * stride..][..bytes.len()]);
        };
        let write = |ram: &Ram, placed: &[(usize, usize)]| {
            for (number, &(row, slot)) in placed.iter().enumerate() {
                if let Some(later) = placed.get(number + PREFETCH_ROWS).map(|&(_, slot)| ram.record_pointer(slot)) {
                    prefetch(later.cast(), later.len());
                }
                // SAFETY: distinct keys have records of their own, and this call has the whole store.
                join(row, unsafe { &mut *ram.record_pointer(slot) });
            }
        };

        let is_watched = self.is_durable() || self.changes.is_kept();
        let outcomes = Mutex::new((Vec::new(), Vec::new()));
        let ram = &self.ram;
        context.parallel_ranges(entries.len(), TASK_ROWS, &|range| {
            let mut placed = Vec::with_capacity(range.len());
            let mut missed = Vec::new();
            let keys = range.filter_map(|row| Some((row, describe(&entries[row])?.0)));
            ram.find_all(keys, |row, key, slot| match slot {
                Some(slot) => placed.push((row, slot)),
                None => missed.push((row, key)),
            });
            write(ram, &placed);
            let (written, others) = &mut *lock(&outcomes);
            written.extend(placed.iter().filter(|_| is_watched).map(|&(_, slot)| slot));
            others.extend(missed);
        });
        let (mut written, others) = std::mem::take(&mut *lock(&outcomes));
        written.sort_unstable();
        written.into_iter().for_each(|slot| self.note_written(slot));

        let others = by_table(others);
        let mut new = vec![0; self.row_counts.len()];
        others.iter().for_each(|(table, _, ids)| new[*table] = ids.len());
        // A failure half way would leave rows that both the store and the cache count as their own.
        self.ram.reserve(new.iter().copied().enumerate())?;
        if self.is_durable() || self.spare_rows(|table| new[table] as u64).is_none() {
            return others.into_iter().try_for_each(|(table, positions, ids)| {
                self.write_records(context, table, &ids, &|_, _, _| {}, |other, record| join(positions[other], record))
            });
        }
        // These rows are new and fit, so all threads can share the first writes to their memory, which cost the most.
        let mut placed = lists::with_capacity(new.iter().sum())?;
        for (table, positions, ids) in others {
            self.changes.note(table, &ids);
            self.row_counts[table] += ids.len() as u64;
            placed
                .extend(positions.into_iter().zip(ids.iter().map(|&id| self.ram.insert_reserved(Key::new(table, id)))));
        }
        let ram = &self.ram;
        context.parallel_ranges(placed.len(), TASK_ROWS, &|range| write(ram, &placed[range]));
        Ok(())
    }

    fn note_written(&mut self, slot: usize) {
        let slot = &mut self.ram.slots[slot];
        slot.dirty = true;
        self.changes.note(slot.key().table as usize, &[slot.key().id]);
    }
}

/// Each table among rows with their keys, with its rows in order and their ids.
fn by_table(mut rows: Vec<(usize, Key)>) -> Vec<(usize, Vec<usize>, Vec<i64>)> {
    rows.sort_unstable_by_key(|&(row, key)| (key.table, row));
    let of_table = |rows: &[(usize, Key)]| {
        let (positions, ids) = rows.iter().map(|&(row, key)| (row, key.id)).unzip();
        (rows[0].1.table as usize, positions, ids)
    };
    rows.chunk_by(|a, b| a.1.table == b.1.table).map(of_table).collect()
}
