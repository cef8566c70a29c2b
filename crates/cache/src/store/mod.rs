//! A key-value store of embedding rows, by table and 64-bit id: a bounded cache in RAM, over an optional directory on
//! disk.
//!
//! A record is a row's [`Usage`] followed by its bytes. A row exists from its first write. Until then a read returns
//! what the caller's [`Initializer`] makes of its id, so a table of any size costs nothing to create.

mod access;
mod bulk;
mod changes;
mod disk;
mod evict;
mod in_place;
mod page;
mod ram;
mod room;

pub use access::Initializer;
pub use changes::{ChangeLog, Mark};
pub use evict::{EvictBy, Expiry, Usage};
pub use page::{Pin, Pinner};
pub use ram::Key;

pub(crate) use disk::survey;

use disk::Disk;
use fbgemm_core::{Error, Result};
use ram::Ram;
use serde_json::Value;
use std::path::Path;

/// The latest changes to the disk's index get one part in this many of the memory.
const INDEX_SHARE: usize = 16;
/// The most rows that are handed to the disk at a time.
const WRITE_BACK_ROWS: usize = 1 << 13;
/// A full RAM cache evicts one part in this many at once, so that the write-back can be sorted.
const VICTIM_SHARE: usize = 16;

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
    record_bytes: Vec<usize>,
    limits: Limits,
    ram: Ram,
    disk: Option<Disk>,
    /// The number of rows in each table.
    row_counts: Vec<u64>,
    /// The timestamp that writes get.
    pub time: u64,
    pub statistics: Statistics,
    /// What each update adds to a row's count: 1, or 0 where the counts are sums of feature scores.
    pub count_per_update: f32,
    /// The tables whose rows never make room for others.
    pub protected: Vec<bool>,
    /// Whatever writes a row notes it here.
    pub changes: ChangeLog,
}

impl Store {
    pub fn in_memory(row_bytes: &[usize], limits: Limits) -> Result<Self> {
        let record_bytes: Vec<_> = row_bytes.iter().map(|bytes| Usage::BYTES + bytes).collect();
        let ram = Ram::new(limits.memory, &record_bytes)?;
        if limits.rows == 0 {
            return Err(Error::invalid("max_rows", "at least 1", 0));
        }
        let row_counts = vec![0; record_bytes.len()];
        Ok(Self {
            protected: vec![false; record_bytes.len()],
            record_bytes,
            limits,
            ram,
            disk: None,
            row_counts,
            time: 0,
            statistics: Statistics::default(),
            count_per_update: 1.0,
            changes: ChangeLog::default(),
        })
    }

    /// Opens the last checkpoint in a directory. `accept` checks the directory's description. A new directory gets
    /// `description`.
    pub fn open(
        directory: &Path,
        row_bytes: &[usize],
        limits: Limits,
        description: Value,
        accept: impl FnOnce(Value) -> Result<()>,
    ) -> Result<Self> {
        let index_memory = limits.memory / INDEX_SHARE;
        let mut store = Self::in_memory(row_bytes, Limits { memory: limits.memory - index_memory, ..limits })?;
        let disk = store.disk.insert(Disk::open(directory, &store.record_bytes, index_memory, description, accept)?);
        if let Some(state) = disk.state("store")? {
            match serde_json::from_slice::<(u64, Vec<u64>)>(&state) {
                Ok((time, row_counts)) if row_counts.len() == row_bytes.len() => {
                    store.time = time;
                    store.row_counts = row_counts;
                }
                _ => return Err(disk.damaged("its counts of rows are unreadable")),
            }
        }
        Ok(store)
    }

    pub fn is_durable(&self) -> bool {
        self.disk.is_some()
    }

    pub fn has_in_ram(&self, table: usize, id: i64) -> bool {
        self.ram.find(Key::new(table, id)).is_some()
    }

    pub fn row_count(&self, table: usize) -> u64 {
        self.row_counts[table]
    }

    /// What the last checkpoint stored under this name.
    pub fn state(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        self.disk.as_mut().map_or(Ok(None), |disk| disk.state(name))
    }

    /// Makes all rows and `state` durable, atomically.
    pub fn checkpoint(&mut self, state: &[(&str, &[u8])]) -> Result<()> {
        self.write_back(self.ram.list(|slot| slot.dirty))?;
        let Some(disk) = &mut self.disk else {
            return Err(Error::bad_argument(
                "store",
                "a checkpoint needs a directory, but the store is only in memory",
            ));
        };
        let own_state = serde_json::json!([self.time, self.row_counts]).to_string();
        disk.commit(&[state, &[("store", own_state.as_bytes())]].concat())
    }

    /// Writes the dirty ones of these slots to the disk, in the order of their keys.
    fn write_back(&mut self, mut slots: Vec<u32>) -> Result<()> {
        let Some(disk) = &mut self.disk else { return Ok(()) };
        let ram = &mut self.ram;
        slots.retain(|&slot| ram.slots[slot as usize].dirty);
        let key = |slot: u32| ram.slots[slot as usize].key();
        slots.sort_unstable_by_key(|&slot| key(slot));
        for of_table in slots.chunk_by(|&a, &b| key(a).table == key(b).table) {
            let table = key(of_table[0]).table as usize;
            let record = |&slot: &u32| (key(slot).id, ram.record(slot as usize, self.record_bytes[table]));
            for chunk in of_table.chunks(WRITE_BACK_ROWS) {
                disk.put(table, &chunk.iter().map(record).collect::<Vec<_>>())?;
            }
        }
        for &slot in &slots {
            ram.slots[slot as usize].dirty = false;
        }
        self.statistics.written += slots.len() as u64;
        Ok(())
    }

    /// Puts a record that is not in RAM there, and returns its slot.
    fn admit(&mut self, table: usize, id: i64, record: &[u8]) -> Result<usize> {
        while self.ram.free_rows(table) == 0 {
            let victims = self.ram.victims(self.ram.len().div_ceil(VICTIM_SHARE));
            self.write_back(victims.clone())?;
            for slot in victims {
                self.ram.remove(slot as usize);
            }
        }
        self.ram.insert(Key::new(table, id), record)
    }
}
