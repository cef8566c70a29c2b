//! The cache of records in RAM: a hash index over paged slots, with CLOCK replacement.

use fbgemm_core::internal::lists;
use fbgemm_core::internal::random::mix;
use fbgemm_core::{Error, ErrorKind, Result};
use hashbrown::HashTable;

/// What a row costs beside its record, at the worst moment of each list's growth.
const OVERHEAD: usize = 64;
/// Records are allocated as they are needed, in pages of about this size.
const PAGE_BYTES: usize = 1 << 18;

/// Keys sort as the disk's B-trees do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub table: u32,
    pub id: i64,
}

impl Key {
    pub fn new(table: usize, id: i64) -> Self {
        Self { table: table as u32, id }
    }

    pub fn hash(self) -> u64 {
        mix(mix(1, self.table.into()), self.id as u64)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Slot {
    id: i64,
    table: u32,
    live: bool,
    /// CLOCK's reference bit.
    referenced: bool,
    pub dirty: bool,
}

impl Slot {
    pub fn key(&self) -> Key {
        Key { table: self.table, id: self.id }
    }
}

pub(super) struct Ram {
    pub capacity: usize,
    record_bytes: usize,
    page_rows: usize,
    pages: Vec<Vec<u8>>,
    pub slots: Vec<Slot>,
    index: HashTable<u32>,
    free: Vec<u32>,
    /// The slot that CLOCK looked at last.
    hand: usize,
}

impl Ram {
    pub fn new(bytes: usize, record_bytes: usize) -> Result<Self> {
        let capacity = (bytes / (record_bytes + OVERHEAD)).min(u32::MAX as usize);
        if capacity == 0 {
            let sentence = format_args!("`memory` leaves {bytes} bytes, too few for a row of {record_bytes} bytes");
            return Err(Error::bad_argument("memory", sentence));
        }
        let page_rows = (PAGE_BYTES / record_bytes).clamp(1, capacity);
        let index = HashTable::new();
        Ok(Self { capacity, record_bytes, page_rows, pages: vec![], slots: vec![], index, free: vec![], hand: 0 })
    }

    pub fn len(&self) -> usize {
        self.index.len()
    }

    pub fn find(&self, key: Key) -> Option<usize> {
        self.index.find(key.hash(), |&slot| self.slots[slot as usize].key() == key).map(|&slot| slot as usize)
    }

    /// As `find`, and sets the row's reference bit.
    pub fn touch(&mut self, key: Key) -> Option<usize> {
        self.find(key).inspect(|&slot| self.slots[slot].referenced = true)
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
        self.index.try_reserve(rows, |&slot| self.slots[slot as usize].key().hash()).map_err(|_| no_room())
    }

    /// Adds a row that is not here. There must be fewer than `capacity`.
    pub fn insert(&mut self, key: Key, record: &[u8]) -> Result<usize> {
        self.reserve(1)?;
        let occupied = Slot { table: key.table, id: key.id, live: true, referenced: false, dirty: false };
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(occupied);
            self.slots.len() as u32 - 1
        });
        self.slots[slot as usize] = occupied;
        self.index.insert_unique(key.hash(), slot, |&slot| self.slots[slot as usize].key().hash());
        self.record_mut(slot as usize, record.len()).copy_from_slice(record);
        Ok(slot as usize)
    }

    pub fn remove(&mut self, slot: usize) {
        if let Ok(entry) = self.index.find_entry(self.slots[slot].key().hash(), |&found| found as usize == slot) {
            entry.remove();
            self.free.push(slot as u32);
            self.slots[slot].live = false;
            self.slots[slot].dirty = false;
        }
    }

    /// The slots that hold a row for which `wanted` is true.
    pub fn list(&self, wanted: impl Fn(&Slot) -> bool) -> Vec<u32> {
        (0..).zip(&self.slots).filter(|(_, slot)| slot.live && wanted(slot)).map(|(index, _)| index).collect()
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
            if slot.live && !std::mem::take(&mut slot.referenced) {
                victims.push(self.hand as u32);
            }
        }
        victims
    }
}
