//! Moving rows between the hash table and the store. All of it waits for the device.

use super::keys::Key;
use super::table::params::{DIRTY, LIVE, REPLAYED, STORED, SlotEntry, TransferKind};
use super::table::{Staged, Window};
use super::{Backing, Tier};
use crate::distinct::host_context;
use crate::store::{self, Usage};
use fbgemm_core::internal::lists;
use fbgemm_core::{Result, View};
use std::ops::Range;

/// An eviction looks at this many slots for each row that it wants, so its cost follows the rows that go and not those
/// that stay.
const CANDIDATES: usize = 8;

fn in_store(key: &Key) -> store::Key {
    store::Key { table: key.table, id: key.id }
}

/// The entry of a row that comes from the store. Without a usage the store lacks it.
fn entry_of(store::Key { table, id }: store::Key, stamp: u32, usage: Option<Usage>) -> SlotEntry {
    let flags = if usage.is_some() { LIVE | STORED } else { 0 };
    let Usage { time, count } = usage.unwrap_or(Usage::new(0, 0.0));
    SlotEntry { id, table, stamp, time, count, flags }
}

impl Tier {
    /// Gives the store the dirty ones among the rows in these slots, and then settles or frees them.
    ///
    /// # Safety
    /// As for `Table::export`.
    unsafe fn store_rows(&mut self, backing: &mut Backing<'_>, slots: View<'_>, then: TransferKind) -> Result<()> {
        let host = host_context(&self.table.context);
        let now = backing.store.time;
        let describe = |entry: &SlotEntry| {
            let usage = Usage::new(if entry.flags & REPLAYED == 0 { entry.time } else { now }, entry.count);
            (entry.flags & DIRTY != 0).then_some((store::Key { table: entry.table, id: entry.id }, usage))
        };
        let put = |rows: Staged<'_>| backing.store.put(&host, rows.entries, describe, rows.bytes, rows.stride);
        // SAFETY: the caller's promise.
        unsafe { self.table.export(slots, then, now, put) }
    }

    /// Moves the rows in these slots to the store.
    ///
    /// # Safety
    /// As for `Table::export`.
    unsafe fn free_rows(&mut self, backing: &mut Backing<'_>, slots: View<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        #[cfg(feature = "gpu")]
        let slots = unsafe { self.free_in_place(backing, slots)? };
        if slots.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.store_rows(backing, slots, TransferKind::Free) }
    }

    /// Has a GPU write rows into the store's RAM, as far as that can be pinned. Returns the slots that are left.
    ///
    /// # Safety
    /// As for `Table::export`.
    #[cfg(feature = "gpu")]
    unsafe fn free_in_place<'a>(&mut self, backing: &mut Backing<'_>, slots: View<'a>) -> Result<View<'a>> {
        let Some(pinner) = self.table.pinner().filter(|pinner| backing.store.pin(pinner)) else { return Ok(slots) };
        let host = host_context(&self.table.context);
        let now = backing.store.time;
        let if_dirty = |key: &Key| (key.tag & DIRTY != 0).then_some(in_store(key));
        let claim = |keys: &[Key], records: &mut [usize]| backing.store.claim(&host, keys, if_dirty, records, &pinner);
        // SAFETY: the caller's promise, and the store has pinned the records that it gives.
        let done = unsafe { self.table.free_to_records(slots, now, claim)? };
        slots.narrow(0, done, slots.len() - done)
    }

    /// Gives the store all changes. With `by_id` their order does not depend on the slots, which matters if the store
    /// evicts rows to make room for them: those that it has come first, and then the new ones.
    ///
    /// It takes no memory on a GPU, so a job that has run out of that can still save.
    pub(super) fn flush(&mut self, backing: &mut Backing<'_>, by_id: bool) -> Result<()> {
        if !self.has_changes && !self.is_captured {
            return Ok(());
        }
        self.wait()?;
        let mut dirty = [Vec::new(), Vec::new()];
        // A key takes four times a slot's memory, so a plain write-back lists none.
        let mut keys = [Vec::new(), Vec::new()];
        for class in 0..self.budget.classes.len() {
            let first = self.table.slots.plan.table_layouts()[class].first_row;
            self.table.visit_entries(first..first + self.table.high_water[class], |first, entries| {
                for (slot, entry) in (first as i32..).zip(entries).filter(|(_, entry)| entry.flags & DIRTY != 0) {
                    let is_new = usize::from(entry.flags & STORED == 0);
                    if by_id {
                        lists::reserve(&mut keys[is_new], 1)?;
                        keys[is_new].push((entry.table, entry.id, slot));
                    }
                    lists::reserve(&mut dirty[is_new], 1)?;
                    dirty[is_new].push(slot);
                }
                Ok(())
            })?;
        }
        for (mut slots, mut keys) in dirty.into_iter().zip(keys).filter(|(slots, _)| !slots.is_empty()) {
            keys.sort_unstable();
            slots.iter_mut().zip(keys).for_each(|(slot, (.., sorted))| *slot = sorted);
            let slots = self.table.slot_list(&slots)?;
            // SAFETY: each slot with a dirty row has been listed once.
            unsafe { self.store_rows(backing, slots.view(), TransferKind::Settle)? };
        }
        self.has_changes = false;
        Ok(())
    }

    /// Moves up to `count` cold rows of a class to the store, of those that no call has had for `min_age` ticks. The
    /// counters must be current.
    pub(super) fn evict(&mut self, backing: &mut Backing<'_>, class: usize, count: usize, min_age: u32) -> Result<()> {
        let before = self.table.known.used[class];
        let result = self.sweep(backing, class, before.saturating_sub(count), min_age);
        if self.table.known.used[class] < before {
            let spared_since = (self.tick + 1).saturating_sub(min_age.into()).max(self.last_unstamped + 1);
            self.complete_since = self.complete_since.max(spared_since);
            self.table.reindex()?;
        }
        result
    }

    /// The hand goes round the class's slots until only `kept` have rows, or a whole turn has freed none.
    fn sweep(&mut self, backing: &mut Backing<'_>, class: usize, kept: usize, min_age: u32) -> Result<()> {
        let len = self.table.high_water[class];
        let mut in_vain = 0;
        while self.table.known.used[class] > kept && in_vain < len {
            let wanted = self.table.known.used[class] - kept;
            let window = Window { class, start: self.hands[class], size: (CANDIDATES * wanted).max(in_vain).min(len) };
            self.hands[class] = (window.start + window.size) % len;
            let (victims, count) = self.table.choose_victims(&window, wanted, self.tick as u32, min_age)?;
            in_vain = if count == 0 { in_vain + window.size } else { 0 };
            if count > 0 {
                // SAFETY: the victims are distinct slots with rows, and the caller makes the index anew.
                unsafe { self.free_rows(backing, victims.view().narrow(0, 0, count)?)? };
            }
        }
        Ok(())
    }

    /// Copies the store's rows with these distinct keys here, as far as there are free slots, and returns how many it has
    /// added. Unless it `replaces`, none of them may be here. The counters must be current.
    pub(super) fn fetch(&mut self, backing: &mut Backing<'_>, keys: &[Key], replaces: bool) -> Result<usize> {
        if keys.is_empty() {
            return Ok(0);
        }
        let host = host_context(&self.table.context);
        let stamp = self.tick as u32;
        let entry = |key, usage| entry_of(key, stamp, usage);
        let load = |rows: Range<usize>, staged: Staged<'_>| {
            let key = |row: usize| in_store(&keys[rows.start + row]);
            backing.store.load(&host, key, staged.entries, entry, staged.bytes, staged.stride)
        };
        let kinds: &[_] =
            if replaces { &[TransferKind::Replace, TransferKind::Insert] } else { &[TransferKind::Insert] };
        let before: usize = self.table.known.used.iter().sum();
        // SAFETY: the keys are distinct, and those that are here have been replaced before any is inserted.
        unsafe { self.table.import(keys.len(), kinds, load, |_, _| {})? };
        Ok(self.table.known.used.iter().sum::<usize>() - before)
    }

    /// As [`Tier::fetch`], for a batch's misses. A GPU reads them from the store's RAM, if that can be pinned.
    pub(super) fn fetch_misses(&mut self, backing: &mut Backing<'_>, keys: &[Key]) -> Result<usize> {
        #[cfg(feature = "gpu")]
        if !keys.is_empty() && self.table.pinner().is_some_and(|pinner| backing.store.pin(&pinner)) {
            let host = host_context(&self.table.context);
            let stamp = self.tick as u32;
            let entry = |key, exists: bool| entry_of(key, stamp, exists.then_some(Usage::new(0, 0.0)));
            let locate = |rows: Range<usize>, entries: &mut [SlotEntry], records: &mut [usize]| {
                let key = |row: usize| in_store(&keys[rows.start + row]);
                backing.store.locate(&host, key, entries, entry, records);
            };
            let before: usize = self.table.known.used.iter().sum();
            // SAFETY: the keys are distinct and not here, and all records have been pinned.
            unsafe { self.table.insert_from_records(keys.len(), locate)? };
            return Ok(self.table.known.used.iter().sum::<usize>() - before);
        }
        self.fetch(backing, keys, false)
    }

    /// Adds to the counts of the rows with these distinct ids, and returns the positions of the ids that have no row here.
    pub fn add_to_counts(&mut self, table: usize, ids: &[i64], amounts: &[f32]) -> Result<Vec<usize>> {
        self.wait()?;
        self.has_changes = true;
        let mut elsewhere = lists::with_capacity(ids.len())?;
        let fill = |rows: Range<usize>, staged: Staged<'_>| {
            for (entry, row) in staged.entries.iter_mut().zip(rows) {
                let table = table as u32;
                *entry = SlotEntry { id: ids[row], table, stamp: 0, time: 0, count: amounts[row], flags: LIVE };
            }
            Ok(())
        };
        let note = |rows: Range<usize>, entries: &[SlotEntry]| {
            elsewhere.extend(rows.zip(entries).filter(|(_, entry)| entry.flags != 0).map(|(row, _)| row));
        };
        // SAFETY: the rows are distinct, and have no bytes.
        unsafe { self.table.import(ids.len().min(amounts.len()), &[TransferKind::AddCount], fill, note)? };
        Ok(elsewhere)
    }
}
