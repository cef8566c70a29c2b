//! Moving whole records to and from the cache above the store. Those in RAM are found and copied on all threads.

use super::ram::Key;
use super::{Store, Usage};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::{lists, lock};
use fbgemm_core::{Context, Result};
use std::sync::Mutex;

/// The rows that one thread takes at a time.
const TASK_ROWS: usize = 256;

impl Store {
    /// An error if the disk has failed.
    pub fn check(&self) -> Result<()> {
        self.disk.as_ref().map_or(Ok(()), |disk| disk.check())
    }

    /// The slot in RAM of each id.
    fn find_in_ram(&self, context: &Context, table: usize, ids: &[i64]) -> Result<Vec<Option<usize>>> {
        self.check()?;
        let mut slots = lists::filled(None, ids.len())?;
        let tasks: Vec<_> = slots.chunks_mut(TASK_ROWS).zip(ids.chunks(TASK_ROWS)).map(Mutex::new).collect();
        let ram = &self.ram;
        context.parallel_for(tasks.len(), &|task| {
            let (slots, ids) = &mut *lock(&tasks[task]);
            slots.iter_mut().zip(*ids).for_each(|(slot, &id)| *slot = ram.find(Key::new(table, id)));
        });
        drop(tasks);
        Ok(slots)
    }

    /// The usage of each of a table's distinct `ids` that exists. Its bytes go to `rows`, which has `stride` for each id.
    pub fn load(
        &mut self,
        context: &Context,
        table: usize,
        ids: &[i64],
        rows: &mut [u8],
        stride: usize,
    ) -> Result<Vec<Option<Usage>>> {
        let slots = self.find_in_ram(context, table, ids)?;
        let record_bytes = self.record_bytes[table];
        let split = |record: &[u8], row: &mut [u8]| {
            row[..record_bytes - Usage::BYTES].copy_from_slice(&record[Usage::BYTES..]);
            Some(Usage::of(record))
        };
        let mut usages = lists::filled(None, ids.len())?;
        let tasks: Vec<_> =
            usages.chunks_mut(TASK_ROWS).zip(rows.chunks_mut(TASK_ROWS * stride)).map(Mutex::new).collect();
        let ram = &self.ram;
        context.parallel_for(tasks.len(), &|task| {
            let (usages, rows) = &mut *lock(&tasks[task]);
            for ((usage, row), slot) in usages.iter_mut().zip(rows.chunks_mut(stride)).zip(&slots[task * TASK_ROWS..]) {
                *usage = slot.and_then(|slot| split(ram.record(slot, record_bytes), row));
            }
        });
        drop(tasks);

        slots.iter().flatten().for_each(|&slot| self.ram.slots[slot].referenced = true);
        let (positions, others) = not_in_ram(&slots, ids);
        self.statistics.hits += (ids.len() - others.len()) as u64;
        self.statistics.misses += others.len() as u64;
        if self.is_durable() {
            self.read_records(context, table, &others, |other, record| {
                usages[positions[other]] = split(record, &mut rows[positions[other] * stride..]);
            })?;
        }
        Ok(usages)
    }

    /// Gives a table's distinct `ids` this usage and these bytes, of which `rows` has `stride` for each.
    pub fn put(
        &mut self,
        context: &Context,
        table: usize,
        ids: &[i64],
        usages: &[Usage],
        rows: &[u8],
        stride: usize,
    ) -> Result<()> {
        let slots = self.find_in_ram(context, table, ids)?;
        let record_bytes = self.record_bytes[table];
        let join = |position: usize, record: &mut [u8]| {
            usages[position].store(record);
            record[Usage::BYTES..].copy_from_slice(&rows[position * stride..][..record_bytes - Usage::BYTES]);
        };
        let mut records = lists::with_capacity(ids.len())?;
        for (position, &slot) in slots.iter().enumerate() {
            let Some(slot) = slot else { continue };
            self.ram.slots[slot].dirty = true;
            self.changes.note(table, &ids[position..=position]);
            records.push((position, Shared(self.ram.record_pointer(slot))));
        }
        context.parallel_ranges(records.len(), TASK_ROWS, &|range| {
            for (position, record) in &records[range] {
                // SAFETY: distinct ids have records of their own, and nothing else uses the RAM meanwhile.
                join(*position, unsafe { std::slice::from_raw_parts_mut(record.at(0), record_bytes) });
            }
        });

        let (positions, others) = not_in_ram(&slots, ids);
        self.write_records(context, table, &others, &|_, _, _| {}, |other, record| join(positions[other], record))
    }
}

/// The positions of the ids without a slot, and those ids.
fn not_in_ram(slots: &[Option<usize>], ids: &[i64]) -> (Vec<usize>, Vec<i64>) {
    ids.iter().copied().enumerate().filter(|&(position, _)| slots[position].is_none()).unzip()
}
