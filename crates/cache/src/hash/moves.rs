//! Moving rows between the hash table and the store. All of it waits for the device.

use super::table::params::{DIRTY, LIVE, NO_SLOT, REPLAYED, STORED, SlotEntry, StagedRow, TransferKind};
use super::{Backing, Tier};
use crate::distinct::host_context;
use crate::store::Usage;
use fbgemm_core::Result;
use fbgemm_core::internal::backend::ALIGNMENT;
use fbgemm_core::internal::lists;
use fbgemm_core::internal::random::mix;
use std::ops::Range;

/// An eviction takes the coldest of this many rows, so its cost follows the rows that go and not those that stay.
const CANDIDATES: usize = 4;
/// Ages below this many ticks count as equal, and so do those in each doubling after it. Among equals chance decides,
/// because strict LRU misses every row of a cycle that is a little longer than the cache.
const AGE_UNIT: u32 = 16;

/// The rows of one list that go through the staging together with those of other lists.
struct Piece {
    list: usize,
    rows: Range<usize>,
    /// Where their bytes are, and the distance between two rows there.
    bytes: Range<usize>,
    stride: usize,
}

fn staged(slot: usize, entry: SlotEntry) -> StagedRow {
    StagedRow { entry, offset: 0, slot: slot as u32, padding: 0 }
}

impl Tier {
    /// Cuts lists of rows into rounds that fit the staging. `lists` has the table and the length of each.
    fn rounds(&mut self, lists: impl Iterator<Item = (usize, usize)>) -> Result<Vec<Vec<Piece>>> {
        let (staged, bytes) = self.table.staging()?.parts();
        let mut rounds = Vec::new();
        let mut pieces = Vec::new();
        let mut row_count = 0;
        let mut end = 0;
        for (list, (table, len)) in lists.enumerate() {
            let stride = self.budget.classes[self.budget.table_classes[table]].row_bytes.next_multiple_of(ALIGNMENT);
            let mut done = 0;
            while done < len {
                let count = (len - done).min(staged.len() - row_count).min((bytes.len() - end) / stride);
                if count == 0 {
                    rounds.push(std::mem::take(&mut pieces));
                    row_count = 0;
                    end = 0;
                    continue;
                }
                pieces.push(Piece { list, rows: done..done + count, bytes: end..end + count * stride, stride });
                done += count;
                row_count += count;
                end += count * stride;
            }
        }
        rounds.extend((!pieces.is_empty()).then_some(pieces));
        Ok(rounds)
    }

    /// Gives the store these dirty rows. Those that it has come first and then the new ones, each `by_id` if asked for.
    fn store_rows(&mut self, backing: &mut Backing<'_>, rows: &[StagedRow], by_id: bool) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let host = host_context(&self.table.context);
        let tables = self.budget.table_classes.len();
        let mut groups = vec![Vec::new(); 2 * tables];
        for row in rows {
            let is_new = row.entry.flags & STORED == 0;
            let group = &mut groups[usize::from(is_new) * tables + row.entry.table as usize];
            lists::reserve(group, 1)?;
            group.push(*row);
        }
        for group in groups.iter_mut().filter(|_| by_id) {
            group.sort_unstable_by_key(|row| row.entry.id);
        }
        for round in self.rounds(groups.iter().enumerate().map(|(group, rows)| (group % tables, rows.len())))? {
            let (staged, _) = self.table.staging()?.parts();
            let mut count = 0;
            for piece in &round {
                for (row, offset) in
                    groups[piece.list][piece.rows.clone()].iter().zip(piece.bytes.clone().step_by(piece.stride))
                {
                    let time = if row.entry.flags & REPLAYED == 0 { row.entry.time } else { backing.store.time };
                    staged[count] =
                        StagedRow { entry: SlotEntry { time, flags: LIVE | STORED, ..row.entry }, offset, ..*row };
                    count += 1;
                }
            }
            // SAFETY: the rows are those of distinct live slots, and the round fits the staging.
            unsafe { self.table.transfer(TransferKind::Export, count)? };

            let (staged, bytes) = self.table.staging()?.parts();
            let mut stored = 0;
            let result = round.iter().try_for_each(|piece| {
                let own = &staged[stored..][..piece.rows.len()];
                let ids: Vec<_> = own.iter().map(|row| row.entry.id).collect();
                let usages: Vec<_> = own.iter().map(|row| Usage::new(row.entry.time, row.entry.count)).collect();
                backing.store.put(
                    &host,
                    piece.list % tables,
                    &ids,
                    &usages,
                    &bytes[piece.bytes.clone()],
                    piece.stride,
                )?;
                stored += own.len();
                Ok(())
            });
            // SAFETY: as above.
            unsafe { self.table.transfer(TransferKind::Settle, stored)? };
            result?;
        }
        Ok(())
    }

    /// Gives the store all changes. With `by_id` their order does not depend on the slots, which matters if the store
    /// evicts rows to make room for them.
    pub(super) fn flush(&mut self, backing: &mut Backing<'_>, by_id: bool) -> Result<()> {
        if !self.has_changes && !self.is_captured {
            return Ok(());
        }
        self.wait()?;
        let mut dirty = Vec::new();
        for class in 0..self.budget.classes.len() {
            let mut slot = self.table.slots.plan.table_layouts()[class].first_row;
            let end = slot + self.table.high_water[class];
            while slot < end {
                let entries = self.table.entries(slot..end)?;
                lists::reserve(&mut dirty, entries.len())?;
                let changed = (slot..).zip(entries).filter(|(_, entry)| entry.flags & DIRTY != 0);
                dirty.extend(changed.map(|(slot, &entry)| staged(slot, entry)));
                slot += entries.len();
                if !by_id {
                    self.store_rows(backing, &dirty, false)?;
                    dirty.clear();
                }
            }
        }
        self.store_rows(backing, &dirty, true)?;
        self.has_changes = false;
        Ok(())
    }

    /// Moves up to `count` cold rows of a class to the store, of those that no call has had for `min_age` ticks. The
    /// counters must be current.
    pub(super) fn evict(&mut self, backing: &mut Backing<'_>, class: usize, count: usize, min_age: u32) -> Result<()> {
        let before = self.table.known.used[class];
        let result = self.sweep(backing, class, before.saturating_sub(count), min_age);
        if self.table.known.used[class] < before {
            self.table.reindex()?;
        }
        result
    }

    /// The hand goes round the class's slots until only `kept` have rows, or a whole turn has freed none.
    fn sweep(&mut self, backing: &mut Backing<'_>, class: usize, kept: usize, min_age: u32) -> Result<()> {
        let first = self.table.slots.plan.table_layouts()[class].first_row;
        let len = self.table.high_water[class];
        let tick = self.tick;
        let mut passed = 0;
        let mut in_vain = 0;
        while self.table.known.used[class] > kept && in_vain < len {
            let wanted = self.table.known.used[class] - kept;
            let start = self.hands[class] % len;
            let end = len.min(start + (CANDIDATES * wanted).max(1 << 10));
            let entries = self.table.entries(first + start..first + end)?;
            self.hands[class] = start + entries.len();

            let age = |entry: &SlotEntry| (tick as u32).wrapping_sub(entry.stamp);
            let mut candidates = lists::with_capacity(entries.len())?;
            for (position, entry) in entries.iter().enumerate() {
                if entry.flags & LIVE != 0 && age(entry) >= min_age {
                    let warmth = u64::from((age(entry) / AGE_UNIT + 1).leading_zeros());
                    let chance = mix(tick, entry.id as u64) >> 40;
                    candidates.push(warmth << 56 | chance << 32 | position as u64);
                }
            }
            passed += entries.len();
            // After a whole turn there is nothing colder to wait for.
            let share = if kept == 0 || passed >= len { 1 } else { CANDIDATES };
            let count = candidates.len().div_ceil(share).min(wanted);
            if count == 0 {
                in_vain += entries.len();
                continue;
            }
            in_vain = 0;
            candidates.select_nth_unstable(count - 1);
            let positions = candidates[..count].iter().map(|&candidate| candidate as u32 as usize);
            let victims =
                lists::collect(positions.map(|position| staged(first + start + position, entries[position])))?;

            let youngest = victims.iter().map(|row| age(&row.entry)).min().unwrap_or(0);
            self.complete_since = self.complete_since.max((tick + 1).saturating_sub(youngest.into()));
            let dirty: Vec<_> = victims.iter().filter(|row| row.entry.flags & DIRTY != 0).copied().collect();
            self.store_rows(backing, &dirty, false)?;
            self.free(&victims)?;
        }
        Ok(())
    }

    /// Frees the slots of rows that the store has as they are.
    fn free(&mut self, rows: &[StagedRow]) -> Result<()> {
        let room = self.table.staging()?.parts().0.len();
        for chunk in rows.chunks(room) {
            let (staged, _) = self.table.staging()?.parts();
            for (staged, row) in staged.iter_mut().zip(chunk) {
                *staged = StagedRow { entry: SlotEntry { flags: 0, ..row.entry }, ..*row };
            }
            // SAFETY: the slots are distinct and live, and the caller makes the index anew.
            unsafe { self.table.transfer(TransferKind::Settle, chunk.len())? };
        }
        Ok(())
    }

    /// Copies the store's rows with these distinct ids of each table here, as far as there are free slots, and returns how
    /// many it has added. Unless it `replaces`, none of them may be here. The counters must be current.
    pub(super) fn fetch(&mut self, backing: &mut Backing<'_>, ids: &[Vec<i64>], replaces: bool) -> Result<usize> {
        if ids.iter().all(Vec::is_empty) {
            return Ok(0);
        }
        let host = host_context(&self.table.context);
        let mut added = 0;
        for round in self.rounds(ids.iter().map(Vec::len).enumerate())? {
            let (staged, bytes) = self.table.staging()?.parts();
            let mut count = 0;
            for piece in round {
                let ids = &ids[piece.list][piece.rows];
                let usages =
                    backing.store.load(&host, piece.list, ids, &mut bytes[piece.bytes.clone()], piece.stride)?;
                for ((&id, usage), offset) in ids.iter().zip(usages).zip(piece.bytes.step_by(piece.stride)) {
                    let Some(Usage { time, count: uses }) = usage else { continue };
                    let table = piece.list as u32;
                    let entry =
                        SlotEntry { id, table, stamp: self.tick as u32, time, count: uses, flags: LIVE | STORED };
                    staged[count] = StagedRow { entry, offset, slot: NO_SLOT, padding: 0 };
                    count += 1;
                }
            }
            if replaces {
                // SAFETY: the rows are distinct, and the round fits the staging.
                unsafe { self.table.transfer(TransferKind::Replace, count)? };
            }

            let mut room: Vec<_> = (0..self.budget.classes.len()).map(|class| self.table.room(class)).collect();
            let (staged, _) = self.table.staging()?.parts();
            let mut kept = 0;
            for position in 0..count {
                let row = staged[position];
                let room = &mut room[self.budget.table_classes[row.entry.table as usize]];
                if row.slot == NO_SLOT && *room > 0 {
                    *room -= 1;
                    staged[kept] = row;
                    kept += 1;
                }
            }
            // SAFETY: as above, none of these rows is in the table, and each has a free slot.
            unsafe { self.table.transfer(TransferKind::Insert, kept)? };
            added += kept;
        }
        Ok(added)
    }

    /// Adds to the counts of the rows with these distinct ids, and returns the positions of the ids that have no row here.
    pub fn add_to_counts(&mut self, table: usize, ids: &[i64], amounts: &[f32]) -> Result<Vec<usize>> {
        self.wait()?;
        self.has_changes = true;
        let room = self.table.staging()?.parts().0.len();
        let mut elsewhere = lists::with_capacity(ids.len())?;
        for (first, (ids, amounts)) in (0..).step_by(room).zip(ids.chunks(room).zip(amounts.chunks(room))) {
            let (rows, _) = self.table.staging()?.parts();
            for (row, (&id, &count)) in rows.iter_mut().zip(ids.iter().zip(amounts)) {
                *row = staged(0, SlotEntry { id, table: table as u32, stamp: 0, time: 0, count, flags: 0 });
            }
            let count = ids.len().min(amounts.len());
            // SAFETY: the rows are distinct, and have no bytes.
            unsafe { self.table.transfer(TransferKind::AddCount, count)? };
            let (rows, _) = self.table.staging()?.parts();
            elsewhere.extend((0..count).filter(|&row| rows[row].slot == NO_SLOT).map(|row| first + row));
        }
        Ok(elsewhere)
    }
}
