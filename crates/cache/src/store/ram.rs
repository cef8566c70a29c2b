//! Records in RAM, found by table and id, and evicted by the clock algorithm.

use fbgemm_core::internal::lists;
use fbgemm_core::internal::random::mix;
use fbgemm_core::{Error, ErrorKind, Result};
use hashbrown::HashTable;

/// What a row costs beside its record, at the worst moment of each list's growth.
const OVERHEAD: usize = 64;
/// Records are allocated as they are needed, in pages of about this size.
const PAGE_BYTES: usize = 1 << 18;

pub(super) type Key = (u32, i64);

#[derive(Clone, Copy)]
pub(super) struct Slot {
    id: i64,
    table: u32,
    live: bool,
    used: bool,
    pub dirty: bool,
}

impl Slot {
    pub fn key(&self) -> Key {
        (self.table, self.id)
    }
}

pub(super) fn hash((table, id): Key) -> u64 {
    mix(mix(1, table.into()), id as u64)
}

pub(super) struct Ram {
    pub capacity: usize,
    record_bytes: usize,
    page_rows: usize,
    pages: Vec<Vec<u8>>,
    pub slots: Vec<Slot>,
    index: HashTable<u32>,
    free: Vec<u32>,
    hand: usize,
}

impl Ram {
    pub fn new(bytes: usize, record_bytes: usize) -> Result<Self> {
        let capacity = (bytes / (record_bytes + OVERHEAD)).min(u32::MAX as usize);
        if capacity == 0 {
            return Err(Error::invalid("memory", format_args!("room for a row of {record_bytes} bytes"), bytes));
        }
        let page_rows = (PAGE_BYTES / record_bytes).clamp(1, capacity);
        let index = HashTable::new();
        Ok(Self { capacity, record_bytes, page_rows, pages: vec![], slots: vec![], index, free: vec![], hand: 0 })
    }

    pub fn len(&self) -> usize {
        self.index.len()
    }

    pub fn find(&self, key: Key) -> Option<usize> {
        self.index.find(hash(key), |&slot| self.slots[slot as usize].key() == key).map(|&slot| slot as usize)
    }

    /// As `find`, and gives the row another turn of the clock.
    pub fn touch(&mut self, key: Key) -> Option<usize> {
        self.find(key).inspect(|&slot| self.slots[slot].used = true)
    }

    pub fn record(&self, slot: usize, bytes: usize) -> &[u8] {
        &self.pages[slot / self.page_rows][slot % self.page_rows * self.record_bytes..][..bytes]
    }

    pub fn record_mut(&mut self, slot: usize, bytes: usize) -> &mut [u8] {
        &mut self.pages[slot / self.page_rows][slot % self.page_rows * self.record_bytes..][..bytes]
    }

    /// Allocates what this many more rows need, as far as the capacity goes.
    pub fn reserve(&mut self, rows: usize) -> Result<()> {
        let no_room = || Error::new(ErrorKind::OutOfMemory, "cannot allocate the rows that `memory` allows");
        let rows = rows.min(self.capacity - self.len());
        let new_slots = rows.saturating_sub(self.free.len());
        while self.slots.len() + new_slots > self.pages.len() * self.page_rows {
            self.pages.push(lists::filled(0, self.page_rows * self.record_bytes).map_err(|_| no_room())?);
        }
        self.slots.try_reserve(new_slots).map_err(|_| no_room())?;
        self.index.try_reserve(rows, |&slot| hash(self.slots[slot as usize].key())).map_err(|_| no_room())
    }

    /// Adds a row that is not here. There must be fewer than `capacity`.
    pub fn insert(&mut self, key: Key, record: &[u8]) -> Result<usize> {
        self.reserve(1)?;
        let fresh = Slot { table: key.0, id: key.1, live: true, used: false, dirty: false };
        if self.free.is_empty() {
            self.free.push(self.slots.len() as u32);
            self.slots.push(Slot { live: false, ..fresh });
        }
        let slot = self.free.pop().expect("a slot was freed above");
        self.slots[slot as usize] = fresh;
        self.index.insert_unique(hash(key), slot, |&slot| hash(self.slots[slot as usize].key()));
        self.record_mut(slot as usize, record.len()).copy_from_slice(record);
        Ok(slot as usize)
    }

    pub fn remove(&mut self, slot: usize) {
        if let Ok(entry) = self.index.find_entry(hash(self.slots[slot].key()), |&found| found as usize == slot) {
            self.free.push(entry.remove().0);
            (self.slots[slot].live, self.slots[slot].dirty) = (false, false);
        }
    }

    /// The slots that hold a row for which `wanted` is true.
    pub fn list(&self, wanted: impl Fn(&Slot) -> bool) -> Vec<u32> {
        (0..).zip(&self.slots).filter(|(_, slot)| slot.live && wanted(slot)).map(|(at, _)| at).collect()
    }

    /// Up to `count` rows that have not been used since the hand last passed them. There is one if there is any row.
    pub fn victims(&mut self, count: usize) -> Vec<u32> {
        let mut victims = Vec::with_capacity(count);
        let len = self.slots.len();
        // A second round is needed only if the first finds nothing, so no row is listed twice.
        for step in 0..2 * len {
            if victims.len() == count || (step == len && !victims.is_empty()) {
                break;
            }
            self.hand = (self.hand + 1) % len;
            let slot = &mut self.slots[self.hand];
            if slot.live && !std::mem::take(&mut slot.used) {
                victims.push(self.hand as u32);
            }
        }
        victims
    }
}
