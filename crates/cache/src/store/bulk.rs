//! Moving whole records to and from the cache above the store. Those in RAM are found and copied on all threads.

use super::{Key, Store, Usage};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::{lists, lock};
use fbgemm_core::{Context, Result};
use fbgemm_simd::prefetch;
use std::sync::Mutex;

/// The rows that one thread takes at a time.
const TASK_ROWS: usize = 128;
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
            slots.iter_mut().enumerate().for_each(|(row, slot)| *slot = ram.find(key(row)));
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
        let mut places = lists::filled(Place::Unchanged, entries.len())?;
        let tasks: Vec<_> = places.chunks_mut(TASK_ROWS).zip(entries.chunks(TASK_ROWS)).map(Mutex::new).collect();
        let ram = &self.ram;
        context.parallel_for(tasks.len(), &|task| {
            let (places, entries) = &mut *lock(&tasks[task]);
            for (place, entry) in places.iter_mut().zip(*entries) {
                let Some((key, _)) = describe(entry) else { continue };
                *place = ram.find(key).map_or(Place::Elsewhere, |slot| Place::InRam(slot as u32, ram.place(slot)));
            }
        });
        drop(tasks);

        let mut records = lists::with_capacity(entries.len())?;
        let mut others = Vec::new();
        let is_watched = self.is_durable() || self.changes.is_kept();
        for (row, &place) in places.iter().enumerate() {
            match place {
                Place::Unchanged => {}
                Place::Elsewhere => others.extend(describe(&entries[row]).map(|(key, _)| (row, key))),
                Place::InRam(slot, place) => {
                    if is_watched {
                        let slot = &mut self.ram.slots[slot as usize];
                        slot.dirty = true;
                        self.changes.note(place.0 as usize, &[slot.key().id]);
                    }
                    records.push((row, Shared(self.ram.record_pointer(place)), self.record_bytes[place.0 as usize]));
                }
            }
        }
        context.parallel_ranges(records.len(), TASK_ROWS, &|range| {
            let records = &records[range];
            for (number, (row, record, bytes)) in records.iter().enumerate() {
                if let Some((_, later, bytes)) = records.get(number + PREFETCH_ROWS) {
                    prefetch(later.0, *bytes);
                }
                // SAFETY: distinct keys have records of their own, and nothing else uses the RAM meanwhile.
                join(*row, unsafe { std::slice::from_raw_parts_mut(record.0, *bytes) });
            }
        });

        let others = by_table(others);
        // A failure half way would leave rows that both the store and the cache count as their own.
        self.ram.reserve(others.iter().map(|(table, _, ids)| (*table, ids.len())))?;
        for (table, positions, ids) in others {
            self.write_records(context, table, &ids, &|_, _, _| {}, |other, record| join(positions[other], record))?;
        }
        Ok(())
    }
}

/// Where a row that is put has its record.
#[derive(Clone, Copy)]
enum Place {
    Unchanged,
    /// Its slot, and the table and position of its record.
    InRam(u32, (u32, u32)),
    Elsewhere,
}

/// Each table among rows with their keys, with its rows and their ids in the same order.
fn by_table(mut rows: Vec<(usize, Key)>) -> Vec<(usize, Vec<usize>, Vec<i64>)> {
    rows.sort_by_key(|(_, key)| key.table);
    let of_table = |rows: &[(usize, Key)]| {
        let (positions, ids) = rows.iter().map(|&(row, key)| (row, key.id)).unzip();
        (rows[0].1.table as usize, positions, ids)
    };
    rows.chunk_by(|a, b| a.1.table == b.1.table).map(of_table).collect()
}
