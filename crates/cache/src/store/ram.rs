//! The cache of records in RAM: a hash index over slots, with CLOCK replacement.
//!
//! The tables share one budget of bytes. Each keeps its records in pages of its own, without gaps, so that what one
//! gives up another can use.

use super::page::{Page, Pinner};
use fbgemm_core::internal::random::mix;
use fbgemm_core::{Error, ErrorKind, Result};
use fbgemm_simd::prefetch;
use hashbrown::HashTable;

/// What a row costs beside its record, at the worst moment of each list's growth.
const OVERHEAD: usize = 64;
/// Records are allocated in pages of up to this size. Large ones take memory only as they are written, in huge pages.
const PAGE_BYTES: usize = 1 << 26;
/// All tables' unused parts of pages take at most one part in this many of the budget.
const SLACK_SHARE: usize = 16;
/// The searches whose cache misses are in flight together.
const SEARCH_GROUP: usize = 32;

/// Keys sort as the disk's index does.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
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
    /// Where its record is among those of its table.
    position: u32,
    live: bool,
    /// CLOCK's reference bit.
    pub referenced: bool,
    pub dirty: bool,
}

impl Slot {
    pub fn key(&self) -> Key {
        Key { table: self.table, id: self.id }
    }
}

/// The records of one table.
struct Records {
    record_bytes: usize,
    /// A page has two to the power of this many records.
    page_bits: u32,
    pages: Vec<Page>,
    /// The slot of each record.
    slots: Vec<u32>,
}

impl Records {
    /// What a row takes from the budget.
    fn cost(&self) -> usize {
        self.record_bytes + OVERHEAD
    }

    fn locate(&self, position: usize) -> *mut [u8] {
        let page = &self.pages[position >> self.page_bits];
        let start = position % (1 << self.page_bits) * self.record_bytes;
        std::ptr::slice_from_raw_parts_mut(page.data().wrapping_add(start), self.record_bytes)
    }

    fn reserve(&mut self, rows: usize) -> Option<()> {
        while self.slots.len() + rows > self.pages.len() << self.page_bits {
            self.pages.push(Page::new(self.record_bytes << self.page_bits)?);
        }
        self.slots.try_reserve(rows).ok()
    }

    /// Pins the records, and so many more that have been reserved. All pages but the first are pinned whole.
    fn pin(&mut self, more: usize, pinner: &dyn Pinner) -> Option<()> {
        let rows = self.slots.len() + more;
        let mut pages = self.pages.iter_mut().take(rows.div_ceil(1 << self.page_bits));
        pages.try_for_each(|page| page.pin(rows * self.record_bytes, pinner))
    }

    /// Moves the last record to the place of this one, and returns the slot of the moved one.
    fn swap_remove(&mut self, position: usize) -> Option<u32> {
        let last = self.slots.len() - 1;
        // SAFETY: both records are inside their pages, which nothing else uses meanwhile.
        unsafe { self.locate(position).cast::<u8>().copy_from(self.locate(last).cast(), self.record_bytes) };
        self.pages.truncate((last >> self.page_bits) + 1);
        self.slots.swap_remove(position);
        self.slots.get(position).copied()
    }
}

pub(super) struct Ram {
    budget: usize,
    /// The cost of the rows that are here.
    used: usize,
    tables: Vec<Records>,
    pub slots: Vec<Slot>,
    index: HashTable<u32>,
    free: Vec<u32>,
    /// The slot that CLOCK looked at last.
    hand: usize,
    /// Whether pinning has failed, so that it is not tried for every transfer.
    cannot_pin: bool,
}

impl Ram {
    pub fn new(budget: usize, record_bytes: &[usize]) -> Result<Self> {
        if let Some(bytes) = record_bytes.iter().find(|&bytes| bytes + OVERHEAD > budget) {
            let sentence = format_args!("`memory` leaves {budget} bytes, too few for a row of {bytes} bytes");
            return Err(Error::bad_argument("memory", sentence));
        }
        // Slots have 32-bit numbers.
        let least_cost = record_bytes.iter().min().unwrap_or(&0) + OVERHEAD;
        let budget = budget.min(least_cost.saturating_mul(u32::MAX as usize));
        let page_bytes = PAGE_BYTES.min(budget / SLACK_SHARE / record_bytes.len().max(1));
        let records = |&record_bytes: &usize| {
            let page_bits = (page_bytes / record_bytes).max(1).ilog2();
            Records { record_bytes, page_bits, pages: vec![], slots: vec![] }
        };
        let tables = record_bytes.iter().map(records).collect();
        Ok(Self {
            budget,
            used: 0,
            tables,
            slots: vec![],
            index: HashTable::new(),
            free: vec![],
            hand: 0,
            cannot_pin: false,
        })
    }

    /// How many more rows of this table fit.
    pub fn free_rows(&self, table: usize) -> usize {
        (self.budget - self.used) / self.tables[table].cost()
    }

    /// How many rows the budget holds, if the tables' numbers of rows are in this proportion.
    pub fn capacity(&self, rows: impl Fn(usize) -> u64) -> u64 {
        let mut total = 0;
        let mut cost = 0;
        for (table, records) in self.tables.iter().enumerate() {
            total += u128::from(rows(table));
            cost += u128::from(rows(table)) * records.cost() as u128;
        }
        total.saturating_mul(self.budget as u128).checked_div(cost).map_or(u64::MAX, |rows| rows as u64)
    }

    pub fn len(&self) -> usize {
        self.index.len()
    }

    pub fn find(&self, key: Key) -> Option<usize> {
        self.index.find(key.hash(), |&slot| self.slots[slot as usize].key() == key).map(|&slot| slot as usize)
    }

    /// Calls `each` with every numbered key and its slot. That is faster than one `find` after another, each of which
    /// waits for three cache misses.
    pub fn find_all(
        &self,
        mut keys: impl Iterator<Item = (usize, Key)>,
        mut each: impl FnMut(usize, Key, Option<usize>),
    ) {
        let mut group = [(0, Key::new(0, 0), 0); SEARCH_GROUP];
        let mut candidates = [None; SEARCH_GROUP];
        loop {
            let mut len = 0;
            for (own, (number, key)) in group.iter_mut().zip(&mut keys) {
                *own = (number, key, key.hash());
                len += 1;
            }
            for (candidate, &(.., hash)) in candidates.iter_mut().zip(&group[..len]) {
                *candidate = self.index.find(hash, |_| true);
                candidate.inspect(|&slot| prefetch(std::ptr::from_ref(slot).cast(), 1));
            }
            for &&slot in candidates[..len].iter().flatten() {
                prefetch(self.slots.as_ptr().wrapping_add(slot as usize).cast(), size_of::<Slot>());
            }
            for (candidate, &(number, key, _)) in candidates.iter().zip(&group[..len]) {
                let verified = |&slot: &u32| match self.slots[slot as usize].key() == key {
                    true => Some(slot as usize),
                    false => self.find(key),
                };
                each(number, key, candidate.and_then(verified));
            }
            if len < SEARCH_GROUP {
                return;
            }
        }
    }

    /// Pins all records, and `more` of each table that have been reserved. If it fails, none is pinned from then on.
    pub fn pin(&mut self, more: impl Fn(usize) -> usize, pinner: &dyn Pinner) -> bool {
        let mut tables = self.tables.iter_mut().enumerate();
        if !self.cannot_pin && !tables.all(|(table, records)| records.pin(more(table), pinner).is_some()) {
            self.cannot_pin = true;
            self.unpin();
        }
        !self.cannot_pin
    }

    pub fn unpin(&mut self) {
        self.tables.iter_mut().flat_map(|records| &mut records.pages).for_each(Page::unpin);
    }

    /// Whether this is a forked process, which lacks pages that were pinned.
    pub fn is_lost(&self) -> bool {
        // A table's first page is pinned first and unmapped last.
        self.tables.iter().filter_map(|records| records.pages.first()).any(Page::is_lost)
    }

    /// As `find`, and sets the row's reference bit.
    pub fn touch(&mut self, key: Key) -> Option<usize> {
        self.find(key).inspect(|&slot| self.slots[slot].referenced = true)
    }

    /// A slot's record, which stays there until a row is removed.
    pub fn record_pointer(&self, slot: usize) -> *mut [u8] {
        let Slot { table, position, .. } = self.slots[slot];
        self.tables[table as usize].locate(position as usize)
    }

    /// The first bytes of a slot's record.
    pub fn record(&self, slot: usize, bytes: usize) -> &[u8] {
        // SAFETY: the record is inside an initialised page. Whoever writes through a pointer has the RAM to itself.
        unsafe { &(&*self.record_pointer(slot))[..bytes] }
    }

    pub fn record_mut(&mut self, slot: usize, bytes: usize) -> &mut [u8] {
        // SAFETY: as above, and the borrow is exclusive.
        unsafe { &mut (&mut *self.record_pointer(slot))[..bytes] }
    }

    /// What a row of this table takes from the budget.
    pub fn cost(&self, table: usize) -> usize {
        self.tables[table].cost()
    }

    pub fn free_bytes(&self) -> usize {
        self.budget - self.used
    }

    /// Allocates what more rows need, as far as the budget goes. `new` has tables, each with a number of rows. Slots may
    /// get other numbers.
    pub fn reserve(&mut self, new: impl Iterator<Item = (usize, usize)>) -> Result<()> {
        let no_room = || Error::new(ErrorKind::OutOfMemory, "cannot allocate the rows that `memory` allows");
        if self.tables.len() > 1 && self.free.len() > self.len() / 2 {
            self.drop_free_slots();
        }
        let mut room = self.budget - self.used;
        let mut total = 0;
        for (table, rows) in new {
            let records = &mut self.tables[table];
            let rows = rows.min(room / records.cost());
            records.reserve(rows).ok_or_else(no_room)?;
            room -= rows * records.cost();
            total += rows;
        }
        self.slots.try_reserve(total.saturating_sub(self.free.len())).map_err(|_| no_room())?;
        self.index.try_reserve(total, |&slot| self.slots[slot as usize].key().hash()).map_err(|_| no_room())
    }

    /// The budget counts only the slots in use, and the wide rows that displace narrow ones need fewer.
    fn drop_free_slots(&mut self) {
        self.slots.retain(|slot| slot.live);
        self.slots.shrink_to_fit();
        self.free = Vec::new();
        self.index.clear();
        self.index.shrink_to(self.slots.len(), |_| 0);
        self.tables.iter_mut().for_each(|records| records.slots.shrink_to_fit());
        for (number, slot) in (0..).zip(&self.slots) {
            self.tables[slot.table as usize].slots[slot.position as usize] = number;
            self.index.insert_unique(slot.key().hash(), number, |&slot| self.slots[slot as usize].key().hash());
        }
    }

    /// Adds a row that is not here, and for which there is room. Other slots may get other numbers.
    pub fn insert(&mut self, key: Key, record: &[u8]) -> Result<usize> {
        self.reserve([(key.table as usize, 1)].into_iter())?;
        let slot = self.insert_reserved(key);
        self.record_mut(slot, record.len()).copy_from_slice(record);
        Ok(slot)
    }

    /// Adds a row that is not here, and that has been reserved. Its record is the caller's to write.
    pub fn insert_reserved(&mut self, key: Key) -> usize {
        let Key { table, id } = key;
        let records = &mut self.tables[table as usize];
        let position = records.slots.len() as u32;
        let occupied = Slot { table, id, position, live: true, referenced: false, dirty: false };
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(occupied);
            self.slots.len() as u32 - 1
        });
        self.slots[slot as usize] = occupied;
        records.slots.push(slot);
        self.used += records.cost();
        self.index.insert_unique(key.hash(), slot, |&slot| self.slots[slot as usize].key().hash());
        slot as usize
    }

    /// As [`Ram::insert_reserved`] for each numbered key. Calls `each` with its number and its slot.
    pub fn insert_all_reserved(&mut self, keys: &[(usize, Key)], mut each: impl FnMut(&Self, usize, usize)) {
        for group in keys.chunks(SEARCH_GROUP) {
            // These searches only bring the index into the cache, with their misses in flight together.
            for (_, key) in group {
                std::hint::black_box(self.index.find(key.hash(), |_| true));
            }
            for &(number, key) in group {
                let slot = self.insert_reserved(key);
                each(self, number, slot);
            }
        }
    }

    /// Other slots keep their numbers.
    pub fn remove(&mut self, slot: usize) {
        if let Ok(entry) = self.index.find_entry(self.slots[slot].key().hash(), |&found| found as usize == slot) {
            entry.remove();
            let Slot { table, position, .. } = self.slots[slot];
            let records = &mut self.tables[table as usize];
            if let Some(moved) = records.swap_remove(position as usize) {
                self.slots[moved as usize].position = position;
            }
            self.used -= records.cost();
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
