//! Reading and writing a batch of rows. Misses are loaded from the disk on all threads.

use super::ram::Key;
use super::{Store, Usage};
use fbgemm_core::internal::{lists, lock};
use fbgemm_core::{Context, Result};
use std::sync::Mutex;

/// The bytes of records that are read from the disk at a time.
const STAGING_BYTES: usize = 1 << 22;
/// The records that one thread initializes at a time.
const TASK_ROWS: usize = 64;

/// Given a table and an id, writes the initial bytes of a row that has never been written.
pub type Initializer<'a> = &'a (dyn Fn(usize, i64, &mut [u8]) + Sync);

/// Where a row's record was found.
enum Found<'a> {
    InRam {
        slot: usize,
    },
    OnDisk(&'a mut [u8]),
    /// The row does not exist. This is its initial record.
    Absent(&'a mut [u8]),
}

impl Store {
    /// Calls `each` with the position in `ids` and the record of every row. Rows in RAM come first. The ids must be
    /// distinct.
    fn visit(
        &mut self,
        context: &Context,
        table: usize,
        ids: &[i64],
        initialize: Initializer<'_>,
        mut each: impl FnMut(&mut Self, usize, Found<'_>) -> Result<()>,
    ) -> Result<()> {
        if let Some(disk) = &self.disk {
            disk.check()?;
        }
        let mut misses = lists::with_capacity(ids.len())?;
        for (position, &id) in ids.iter().enumerate() {
            match self.ram.touch(Key::new(table, id)) {
                Some(slot) => each(self, position, Found::InRam { slot })?,
                None => misses.push(position),
            }
        }

        let record_bytes = self.record_bytes[table];
        let mut staging = Vec::new();
        for chunk in misses.chunks((STAGING_BYTES / record_bytes).max(1)) {
            staging.resize(chunk.len() * record_bytes, 0);
            let missing: Vec<_> = chunk.iter().map(|&position| ids[position]).collect();
            let exists = match &mut self.disk {
                Some(disk) if self.row_counts[table] > 0 => disk.get(context, table, &missing, &mut staging)?,
                _ => vec![false; chunk.len()],
            };
            let records = staging.chunks_mut(record_bytes).zip(missing);
            let mut absent: Vec<_> =
                records.zip(&exists).filter_map(|(row, exists)| (!exists).then_some(row)).collect();
            let tasks: Vec<_> = absent.chunks_mut(TASK_ROWS).map(Mutex::new).collect();
            context.parallel_for(tasks.len(), &|task| {
                for (record, id) in lock(&tasks[task]).iter_mut() {
                    record[..Usage::BYTES].fill(0);
                    initialize(table, *id, &mut record[Usage::BYTES..]);
                }
            });
            for ((record, &position), exists) in staging.chunks_mut(record_bytes).zip(chunk).zip(exists) {
                each(self, position, if exists { Found::OnDisk(record) } else { Found::Absent(record) })?;
            }
        }
        Ok(())
    }

    /// Calls `read` with the position and the bytes of each of a table's distinct `ids`. Returns how many do not exist.
    pub fn read(
        &mut self,
        context: &Context,
        table: usize,
        ids: &[i64],
        initialize: Initializer<'_>,
        mut read: impl FnMut(usize, &[u8]),
    ) -> Result<usize> {
        let mut absent = 0;
        self.visit(context, table, ids, initialize, |store, position, found| {
            let record = match found {
                Found::InRam { slot } => {
                    store.statistics.hits += 1;
                    store.ram.record(slot, store.record_bytes[table])
                }
                Found::OnDisk(record) => {
                    store.statistics.misses += 1;
                    store.admit(table, ids[position], record)?;
                    record
                }
                Found::Absent(record) => {
                    store.statistics.misses += 1;
                    absent += 1;
                    record
                }
            };
            read(position, &record[Usage::BYTES..]);
            Ok(())
        })?;
        Ok(absent)
    }

    /// Calls `read` with the position and the record of each of a table's distinct `ids` that exists.
    pub(super) fn read_records(
        &mut self,
        context: &Context,
        table: usize,
        ids: &[i64],
        mut read: impl FnMut(usize, &[u8]),
    ) -> Result<()> {
        self.visit(context, table, ids, &|_, _, _| {}, |store, position, found| {
            match found {
                Found::InRam { slot } => read(position, store.ram.record(slot, store.record_bytes[table])),
                Found::OnDisk(record) => {
                    store.admit(table, ids[position], record)?;
                    read(position, record);
                }
                Found::Absent(_) => {}
            }
            Ok(())
        })
    }

    /// As [`Store::read`], for changing the rows, which then exist. It counts as a use of each.
    pub fn write(
        &mut self,
        context: &Context,
        table: usize,
        ids: &[i64],
        initialize: Initializer<'_>,
        mut write: impl FnMut(usize, &mut [u8]),
    ) -> Result<()> {
        let time = self.time;
        let count_per_update = self.count_per_update;
        self.write_records(context, table, ids, initialize, |position, record| {
            let (usage, row) = record.split_at_mut(Usage::BYTES);
            Usage { time, count: Usage::of(usage).count + count_per_update }.store(usage);
            write(position, row);
        })
    }

    /// As [`Store::write`], where `write` gets whole records and sets their usage.
    pub(super) fn write_records(
        &mut self,
        context: &Context,
        table: usize,
        ids: &[i64],
        initialize: Initializer<'_>,
        mut write: impl FnMut(usize, &mut [u8]),
    ) -> Result<()> {
        self.changes.note(table, ids);
        let mut modify = |store: &mut Self, position: usize, slot: usize| {
            store.ram.slots[slot].dirty = true;
            write(position, store.ram.record_mut(slot, store.record_bytes[table]));
        };
        // New rows near the limit come last, since making room for them may evict any other.
        let mut deferred = Vec::new();
        self.visit(context, table, ids, initialize, |store, position, found| {
            let slot = match found {
                Found::InRam { slot } => slot,
                Found::OnDisk(record) => store.admit(table, ids[position], record)?,
                Found::Absent(record) if store.free_rows(table) > ids.len() as u64 => {
                    let slot = store.admit(table, ids[position], record)?;
                    store.row_counts[table] += 1;
                    slot
                }
                Found::Absent(_) => {
                    deferred.push(position);
                    return Ok(());
                }
            };
            modify(store, position, slot);
            Ok(())
        })?;
        let mut record = vec![0; self.record_bytes[table]];
        for position in deferred {
            self.make_room(table)?;
            initialize(table, ids[position], &mut record[Usage::BYTES..]);
            let slot = self.admit(table, ids[position], &record)?;
            modify(self, position, slot);
            self.row_counts[table] += 1;
        }
        Ok(())
    }

    /// Adds its score to the count of each of a table's distinct `ids` that exists. That is no use of the row.
    pub fn add_to_counts(&mut self, context: &Context, table: usize, ids: &[i64], scores: &[f32]) -> Result<()> {
        self.visit(context, table, ids, &|_, _, _| {}, |store, position, found| {
            let slot = match found {
                Found::InRam { slot } => slot,
                Found::OnDisk(record) => store.admit(table, ids[position], record)?,
                Found::Absent(_) => return Ok(()),
            };
            store.ram.slots[slot].dirty = true;
            let record = store.ram.record_mut(slot, Usage::BYTES);
            Usage::of(record).with_score(scores[position]).store(record);
            Ok(())
        })
    }
}
