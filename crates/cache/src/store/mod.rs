//! Rows of bytes by table and 64-bit id: in bounded RAM, and beyond that in a folder if there is one.
//!
//! A record is a row's [`Usage`] and then its bytes. A row exists from its first write. Until then a read gives what
//! the caller's `fresh` makes of its id, so a table of any size costs nothing to start.

mod disk;
mod evict;
mod ram;

pub use evict::{EvictBy, Expiry, Usage};

use disk::Disk;
use fbgemm_core::internal::lists;
use fbgemm_core::{Context, Error, Result};
use ram::Ram;
use redb::ReadableTable;
use serde_json::Value;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

/// The database's own cache gets this part of the memory.
const DISK_SHARE: usize = 8;
/// The bytes of records that are read from the disk at a time.
const STAGE_BYTES: usize = 1 << 20;
/// Rows leave RAM by this part of its capacity, so that their writes can be sorted.
const VICTIM_SHARE: usize = 16;

/// Makes the bytes of a table's row that has never been written.
pub type Fresh<'a> = &'a (dyn Fn(usize, i64, &mut [u8]) + Sync);

/// What a store has done since it was opened. Each counts a row once per batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Rows that were in RAM when a batch needed them.
    pub hits: u64,
    /// Rows that were not: they were on the disk, or are new.
    pub misses: u64,
    /// Rows that were written to the disk.
    pub written: u64,
    /// Rows that were evicted for good.
    pub evicted: u64,
}

/// What bounds a store.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub memory: usize,
    pub rows: usize,
    /// Without it, a row beyond the limits is an error.
    pub evict_by: Option<EvictBy>,
}

pub struct Store {
    /// The bytes of each table's records.
    sizes: Vec<usize>,
    limits: Limits,
    ram: Ram,
    disk: Option<Disk>,
    /// The rows of each table.
    counts: Vec<u64>,
    /// What writes are stamped with.
    pub time: u64,
    pub statistics: Statistics,
}

impl Store {
    pub fn in_memory(row_bytes: &[usize], limits: Limits) -> Result<Self> {
        let sizes: Vec<_> = row_bytes.iter().map(|bytes| Usage::BYTES + bytes).collect();
        let ram = Ram::new(limits.memory, sizes.iter().copied().max().unwrap_or(1))?;
        if limits.rows == 0 {
            return Err(Error::invalid("max_rows", "at least 1", 0));
        }
        let limits = Limits { rows: limits.rows.min(ram.capacity), ..limits };
        let counts = vec![0; sizes.len()];
        Ok(Self { sizes, limits, ram, disk: None, counts, time: 0, statistics: Statistics::default() })
    }

    /// The last checkpoint in a folder. `accept` checks the folder's description, which is `own` if the folder is new.
    pub fn open(
        folder: &Path,
        row_bytes: &[usize],
        limits: Limits,
        own: Value,
        accept: impl FnOnce(Value) -> Result<()>,
    ) -> Result<Self> {
        let cache = limits.memory / DISK_SHARE;
        let mut store =
            Self { limits, ..Self::in_memory(row_bytes, Limits { memory: limits.memory - cache, ..limits })? };
        let disk = store.disk.insert(Disk::open(folder, cache, own, accept)?);
        if let Some(state) = disk.state("store")? {
            let state = serde_json::from_slice::<(u64, Vec<u64>)>(&state).ok();
            let state = state.filter(|(_, counts)| counts.len() == row_bytes.len());
            (store.time, store.counts) = state.ok_or_else(|| disk.damaged("its counts of rows are unreadable"))?;
        }
        Ok(store)
    }

    pub fn is_durable(&self) -> bool {
        self.disk.is_some()
    }

    pub fn rows(&self, table: usize) -> u64 {
        self.counts[table]
    }

    /// What the last checkpoint stored under this name.
    pub fn state(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        self.disk.as_mut().map_or(Ok(None), |disk| disk.state(name))
    }

    /// Makes all rows and `state` last, at once.
    pub fn checkpoint(&mut self, state: &[(&str, &[u8])]) -> Result<()> {
        self.write_back(self.ram.list(|slot| slot.dirty))?;
        let own = serde_json::json!([self.time, self.counts]).to_string();
        let missing = || Error::invalid("store", "in a folder", "only in memory");
        self.disk.as_mut().ok_or_else(missing)?.commit(&[state, &[("store", own.as_bytes())]].concat())
    }

    /// Writes those of the slots that are dirty, in the order of the B-tree.
    fn write_back(&mut self, mut slots: Vec<u32>) -> Result<()> {
        let (Some(disk), ram) = (&mut self.disk, &mut self.ram) else { return Ok(()) };
        slots.retain(|&slot| ram.slots[slot as usize].dirty);
        let key = |slot: u32| ram.slots[slot as usize].key();
        slots.sort_unstable_by_key(|&slot| key(slot));
        for run in slots.chunk_by(|&a, &b| key(a).0 == key(b).0) {
            let table = key(run[0]).0;
            let record = |slot: u32| ram.record(slot as usize, self.sizes[table as usize]);
            disk.rows(table, |rows| {
                run.iter().try_for_each(|&slot| Ok(rows.insert(key(slot).1, record(slot)).map(drop)?))
            })?;
        }
        slots.iter().for_each(|&slot| ram.slots[slot as usize].dirty = false);
        self.statistics.written += slots.len() as u64;
        Ok(())
    }

    /// Puts a record in RAM, where it is not yet.
    fn admit(&mut self, table: usize, id: i64, record: &[u8]) -> Result<usize> {
        if self.ram.len() == self.ram.capacity {
            let victims = self.ram.victims(self.ram.capacity.div_ceil(VICTIM_SHARE));
            self.write_back(victims.clone())?;
            victims.into_iter().for_each(|slot| self.ram.remove(slot as usize));
        }
        self.ram.insert((table as u32, id), record)
    }

    /// Calls `each` with the place in `ids` and the record of every row, and whether it exists. Rows in RAM come first,
    /// with their slot. The ids must be distinct.
    fn visit(
        &mut self,
        context: &Context,
        (table, ids): (usize, &[i64]),
        fresh: Fresh<'_>,
        mut each: impl FnMut(&mut Self, usize, Found<'_>) -> Result<()>,
    ) -> Result<()> {
        self.disk.iter().try_for_each(Disk::check)?;
        let size = self.sizes[table];
        let mut missed = lists::with_capacity(ids.len())?;
        for (at, &id) in ids.iter().enumerate() {
            match self.ram.touch((table as u32, id)) {
                Some(slot) => each(self, at, Found::Slot(slot))?,
                None => missed.push(at),
            }
        }
        // Each staged record is followed by a byte that says whether it exists.
        let mut stage = Vec::new();
        for chunk in missed.chunks((STAGE_BYTES / size).max(1)) {
            stage.resize(chunk.len() * (size + 1), 0);
            let tasks: Vec<_> = stage.chunks_mut(64 * (size + 1)).zip(chunk.chunks(64)).map(Mutex::new).collect();
            let load = |rows: Option<&disk::Rows<'_>>| {
                let failure = Mutex::new(None);
                context.parallel_for(tasks.len(), &|task| {
                    let (records, places) = &mut *tasks[task].lock().unwrap_or_else(PoisonError::into_inner);
                    let mut pairs = records.chunks_mut(size + 1).zip(places.iter());
                    if let Err(error) = pairs.try_for_each(|(record, &at)| load(rows, table, ids[at], fresh, record)) {
                        *failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
                    }
                });
                failure.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), Err)
            };
            match &mut self.disk {
                Some(disk) if self.counts[table] > 0 => disk.rows(table as u32, |rows| load(Some(rows)))?,
                _ => drop(load(None)),
            }
            for (record, &at) in stage.chunks_mut(size + 1).zip(chunk) {
                let (record, exists) = record.split_at_mut(size);
                each(self, at, if exists[0] == 1 { Found::Stored(record) } else { Found::Fresh(record) })?;
            }
        }
        Ok(())
    }

    /// Calls `read` with the place and the bytes of each of a table's distinct `ids`. Returns how many do not exist.
    pub fn read(
        &mut self,
        context: &Context,
        (table, ids): (usize, &[i64]),
        fresh: Fresh<'_>,
        mut read: impl FnMut(usize, &[u8]),
    ) -> Result<usize> {
        let mut absent = 0;
        self.visit(context, (table, ids), fresh, |store, at, found| {
            let hit = matches!(found, Found::Slot(_));
            *(if hit { &mut store.statistics.hits } else { &mut store.statistics.misses }) += 1;
            let record = match found {
                Found::Slot(slot) => store.ram.record(slot, store.sizes[table]),
                Found::Stored(record) => store.admit(table, ids[at], record).map(|_| &*record)?,
                Found::Fresh(record) => {
                    absent += 1;
                    record
                }
            };
            read(at, &record[Usage::BYTES..]);
            Ok(())
        })?;
        Ok(absent)
    }

    /// As [`Store::read`], for changing the rows, which then exist. It counts as a use of each.
    pub fn write(
        &mut self,
        context: &Context,
        (table, ids): (usize, &[i64]),
        fresh: Fresh<'_>,
        mut write: impl FnMut(usize, &mut [u8]),
    ) -> Result<()> {
        let mut new = Vec::new();
        let mut change = |store: &mut Self, at: usize, slot: usize| {
            store.ram.slots[slot].dirty = true;
            let (usage, row) = store.ram.record_mut(slot, store.sizes[table]).split_at_mut(Usage::BYTES);
            Usage { time: store.time, count: Usage::of(usage).count + 1.0 }.store(usage);
            write(at, row);
        };
        // New rows come last, since making room for them may evict any other.
        self.visit(context, (table, ids), fresh, |store, at, found| {
            match found {
                Found::Slot(slot) => change(store, at, slot),
                Found::Stored(record) => store.admit(table, ids[at], record).map(|slot| change(store, at, slot))?,
                Found::Fresh(record) if store.room() > (ids.len() as u64) => {
                    store.admit(table, ids[at], record).map(|slot| change(store, at, slot))?;
                    store.counts[table] += 1;
                }
                Found::Fresh(_) => new.push(at),
            }
            Ok(())
        })?;
        let mut record = vec![0; self.sizes[table]];
        for at in new {
            self.make_room()?;
            fresh(table, ids[at], &mut record[Usage::BYTES..]);
            self.admit(table, ids[at], &record).map(|slot| change(self, at, slot))?;
            self.counts[table] += 1;
        }
        Ok(())
    }
}

/// Where a row's record was.
enum Found<'a> {
    Slot(usize),
    Stored(&'a mut [u8]),
    Fresh(&'a mut [u8]),
}

/// Fills a staged record and the byte after it.
fn load(
    rows: Option<&disk::Rows<'_>>,
    table: usize,
    id: i64,
    fresh: Fresh<'_>,
    staged: &mut [u8],
) -> Result<(), redb::Error> {
    let (record, exists) = staged.split_at_mut(staged.len() - 1);
    let stored = rows.map(|rows| rows.get(id)).transpose()?;
    exists[0] = 0;
    match stored.flatten() {
        Some(stored) if stored.value().len() == record.len() => {
            record.copy_from_slice(stored.value());
            exists[0] = 1;
        }
        Some(_) => return Err(redb::Error::Corrupted(format!("row {id} of table {table} has the wrong length"))),
        None => {
            record[..Usage::BYTES].fill(0);
            fresh(table, id, &mut record[Usage::BYTES..]);
        }
    }
    Ok(())
}
