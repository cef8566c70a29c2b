//! Reading and writing a batch of rows. Misses are loaded from the disk on all threads.

use super::ram::Key;
use super::{Store, Usage, disk};
use fbgemm_core::internal::{lists, lock};
use fbgemm_core::{Context, Result};
use redb::ReadableTable;
use std::sync::Mutex;

/// The bytes of records that are read from the disk at a time.
const STAGING_BYTES: usize = 1 << 20;
/// The records that one thread loads at a time.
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

        // Each staged record is followed by a byte that says whether the row exists.
        let record_bytes = self.record_bytes[table];
        let stride = record_bytes + 1;
        let mut staging = Vec::new();
        for chunk in misses.chunks((STAGING_BYTES / record_bytes).max(1)) {
            staging.resize(chunk.len() * stride, 0);
            let tasks = staging.chunks_mut(TASK_ROWS * stride).zip(chunk.chunks(TASK_ROWS));
            let tasks: Vec<_> = tasks.map(Mutex::new).collect();
            let load_all = |rows: Option<&disk::Rows<'_>>| {
                let failure = Mutex::new(None);
                context.parallel_for(tasks.len(), &|task| {
                    let (records, positions) = &mut *lock(&tasks[task]);
                    for (staged, &position) in records.chunks_mut(stride).zip(*positions) {
                        if let Err(error) = load(rows, table, ids[position], initialize, staged) {
                            *lock(&failure) = Some(error);
                            return;
                        }
                    }
                });
                lock(&failure).take().map_or(Ok(()), Err)
            };
            match &mut self.disk {
                Some(disk) if self.row_counts[table] > 0 => disk.rows(table as u32, |rows| load_all(Some(rows)))?,
                // Only the disk can fail.
                _ => drop(load_all(None)),
            }
            for (staged, &position) in staging.chunks_mut(stride).zip(chunk) {
                let (record, exists) = staged.split_at_mut(record_bytes);
                let found = if exists[0] == 1 { Found::OnDisk(record) } else { Found::Absent(record) };
                each(self, position, found)?;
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

    /// As [`Store::read`], for changing the rows, which then exist. It counts as a use of each.
    pub fn write(
        &mut self,
        context: &Context,
        table: usize,
        ids: &[i64],
        initialize: Initializer<'_>,
        mut write: impl FnMut(usize, &mut [u8]),
    ) -> Result<()> {
        let mut modify = |store: &mut Self, position: usize, slot: usize| {
            store.ram.slots[slot].dirty = true;
            let (usage, row) = store.ram.record_mut(slot, store.record_bytes[table]).split_at_mut(Usage::BYTES);
            Usage { time: store.time, count: Usage::of(usage).count + 1.0 }.store(usage);
            write(position, row);
        };
        // New rows near the limit come last, since making room for them may evict any other.
        let mut deferred = Vec::new();
        self.visit(context, table, ids, initialize, |store, position, found| {
            let slot = match found {
                Found::InRam { slot } => slot,
                Found::OnDisk(record) => store.admit(table, ids[position], record)?,
                Found::Absent(record) if store.free_rows() > ids.len() as u64 => {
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
            self.make_room()?;
            initialize(table, ids[position], &mut record[Usage::BYTES..]);
            let slot = self.admit(table, ids[position], &record)?;
            modify(self, position, slot);
            self.row_counts[table] += 1;
        }
        Ok(())
    }
}

/// Fills a staged record, and the byte after it that says whether the row exists.
fn load(
    rows: Option<&disk::Rows<'_>>,
    table: usize,
    id: i64,
    initialize: Initializer<'_>,
    staged: &mut [u8],
) -> Result<(), redb::Error> {
    let (record, exists) = staged.split_at_mut(staged.len() - 1);
    let stored = match rows {
        Some(rows) => rows.get(id)?,
        None => None,
    };
    exists[0] = stored.is_some().into();
    match stored {
        Some(stored) if stored.value().len() == record.len() => record.copy_from_slice(stored.value()),
        Some(_) => return Err(redb::Error::Corrupted(format!("row {id} of table {table} has the wrong length"))),
        None => {
            record[..Usage::BYTES].fill(0);
            initialize(table, id, &mut record[Usage::BYTES..]);
        }
    }
    Ok(())
}
