//! The hash table's loops on the CPU's threads. Each is the twin of a kernel in `table.cu`, which describes it.
//!
//! Every function here needs parameters that [`Table`](super::Table) has made for this device, and nothing else may use
//! the table meanwhile. Keys are distinct, so no two tasks have the same slot.

use super::params::*;
use crate::bags::layout::{initial_weights, row_id};
use crate::hash::keys::Key;
use fbgemm_core::internal::lists;
use fbgemm_core::internal::random::mix;
use fbgemm_core::{Context, Error, ErrorKind, Result};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

/// The keys of a task.
const GRAIN: usize = 1024;
/// The staged rows of a task.
const ROW_GRAIN: usize = 128;

fn hash_of(table: u32, id: i64) -> u64 {
    mix(u64::from(table) << 32, id as u64)
}

fn cell_of(hash: u64, count: u32) -> usize {
    (((hash >> 32) * u64::from(count)) >> 32) as usize
}

fn for_each(context: &Context, len: usize, grain: usize, visit: impl Fn(usize) + Sync) {
    context.parallel_ranges(len, grain, &|range| range.for_each(&visit));
}

/// Adds to one of several counters, and returns what it was.
///
/// # Safety
/// The counter must exist, and other threads may only add to it.
unsafe fn add(counters: *mut u64, which: u32, amount: i64) -> u64 {
    // SAFETY: the caller's promise.
    unsafe { AtomicU64::from_ptr(counters.add(which as usize)) }.fetch_add(amount as u64, Relaxed)
}

impl TableInfo {
    fn row_id(&self, table: u32, id: i64) -> u64 {
        row_id(self.growing != 0, table as usize, self.first_row, id)
    }
}

/// The methods take tables, slots and parts that exist.
impl TableParams {
    unsafe fn info(&self, table: u32) -> &TableInfo {
        // SAFETY: the table exists.
        unsafe { &*self.tables.add(table as usize) }
    }

    fn entry(&self, slot: u32) -> *mut SlotEntry {
        self.entries.wrapping_add(slot as usize)
    }

    /// The cells of the index in which a key may be, in order.
    fn cells(&self, table: u32, id: i64) -> impl Iterator<Item = *mut u32> {
        let home = cell_of(hash_of(table, id), self.index_len);
        let index = self.index;
        (home..self.index_len as usize).chain(0..home).map(move |cell| index.wrapping_add(cell))
    }

    unsafe fn find(&self, table: u32, id: i64) -> Option<u32> {
        // SAFETY: nothing is inserted during a search, the index has only slots that exist, and no task writes a key.
        unsafe {
            let mut slots = self.cells(table, id).map_while(|cell| cell.read().checked_sub(1));
            slots.find(|&slot| (*self.entry(slot)).id == id && (*self.entry(slot)).table == table)
        }
    }

    unsafe fn insert(&self, table: u32, id: i64, slot: u32) {
        for cell in self.cells(table, id) {
            // SAFETY: the cell is in the index, which other tasks only insert into.
            if unsafe { AtomicU32::from_ptr(cell) }.compare_exchange(0, slot + 1, Relaxed, Relaxed).is_ok() {
                return;
            }
        }
    }

    unsafe fn free_slot(&self, info: &TableInfo, position: u32) -> u32 {
        // SAFETY: the class has room for this position.
        info.first_slot + (unsafe { self.free.add((info.first_slot + position) as usize).read() } ^ position)
    }

    /// The parts of a slot's row.
    fn rows(&self, info: &TableInfo, slot: u32) -> impl Iterator<Item = *mut [u8]> {
        let dim = info.dim as usize;
        let start = info.class_start + (slot - info.first_slot) as usize * dim;
        self.parts[..self.part_count as usize].iter().map(move |part| {
            let size = part.element_bytes as usize;
            let parameters = part.parameters as usize;
            let (element, len) = if part.per_element != 0 {
                (start + slot as usize * parameters, dim + parameters)
            } else {
                (slot as usize, 1)
            };
            std::ptr::slice_from_raw_parts_mut(part.data.wrapping_add(element * size), len * size)
        })
    }

    unsafe fn set_row_id(&self, info: &TableInfo, table: u32, id: i64, slot: u32) {
        if !self.row_ids.is_null() {
            // SAFETY: there is an id for each slot, and this task has the slot.
            unsafe { self.row_ids.add(slot as usize).write(info.row_id(table, id)) };
        }
    }

    unsafe fn initialize(&self, info: &TableInfo, key: Key, slot: u32) {
        let (seed, first_element) = match info.growing {
            0 => (info.seed, info.first_element + key.id as u64 * u64::from(info.dim)),
            _ => (mix(info.seed, info.row_id(key.table, key.id)), 0),
        };
        for (part, row) in self.rows(info, slot).enumerate() {
            // SAFETY: this task has the slot.
            let row = unsafe { &mut *row };
            match part {
                0 => initial_weights(self.dtype, seed, first_element, [info.half_range, info.middle], row),
                _ => row.fill(0),
            }
        }
    }

    /// A count for each class.
    unsafe fn of_classes(&self, counts: *const u64) -> &[u64] {
        // SAFETY: the callers pass the table's own lists, while no task runs.
        unsafe { std::slice::from_raw_parts(counts, self.class_count as usize) }
    }
}

impl BatchJob {
    /// # Safety
    /// There must be so many keys.
    unsafe fn key(&self, number: usize) -> Key {
        // SAFETY: the caller's promise.
        unsafe { self.distinct.keys.add(number).read() }
    }
}

/// The methods need a sketch with a threshold.
impl Sketch {
    const COUNT_MASK: u32 = (1 << COUNT_BITS) - 1;

    fn epoch_length(&self) -> u64 {
        (self.len / CELLS_PER_SIGHTING).max(1).into()
    }

    unsafe fn epoch(&self) -> u32 {
        // SAFETY: the sketch exists.
        (unsafe { self.sightings.read() } / self.epoch_length()).min((u32::MAX >> COUNT_BITS).into()) as u32
    }

    unsafe fn cells(&self, key: Key) -> impl Iterator<Item = &AtomicU32> {
        let hash = hash_of(key.table, key.id);
        let cell = move |number: u32| cell_of(mix(hash, number.into()), self.len);
        // SAFETY: the cells are inside the sketch, and are only used as atomics.
        (1..=SKETCH_HASHES).map(move |number| unsafe { AtomicU32::from_ptr(self.cells.add(cell(number))) })
    }

    unsafe fn count(&self, key: Key, now: u32) -> u32 {
        let valid = |held: u32| if (held >> COUNT_BITS) + 1 >= now { held & Self::COUNT_MASK } else { 0 };
        // SAFETY: the sketch exists.
        unsafe { self.cells(key) }.map(|cell| valid(cell.load(Relaxed))).min().unwrap_or(0)
    }

    unsafe fn raise(&self, key: Key, now: u32, count: u32) {
        // SAFETY: the sketch exists.
        for cell in unsafe { self.cells(key) } {
            let held = cell.fetch_max(now << COUNT_BITS | count, Relaxed);
            if (held >> COUNT_BITS) + 1 == now {
                cell.fetch_max(now << COUNT_BITS | held & Self::COUNT_MASK, Relaxed);
            }
        }
    }
}

pub(super) fn host_memory(_: &Context) -> Result<Context> {
    Ok(Context::cpu())
}

/// # Safety
/// The range must be writable memory on the context's device.
pub(super) unsafe fn zero(_: &Context, data: *mut u8, bytes: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { data.write_bytes(0, bytes) };
    Ok(())
}

/// # Safety
/// As for [`zero`].
pub(super) unsafe fn set_float(_: &Context, target: *mut f32, value: f32) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { target.write(value) };
    Ok(())
}

/// # Safety
/// The job's lists must have room for `keys`, which is the capacity of its distinct keys. The tally must be zeros.
pub(super) unsafe fn find(context: &Context, job: &BatchJob, keys: usize) -> Result<()> {
    let table = &job.table;
    // SAFETY: the caller's promise.
    unsafe {
        let epoch = if job.sketch.threshold > 0 { job.sketch.epoch() } else { 0 };
        (*table.tally).epoch = epoch;
        let missed = AtomicU32::new(0);
        for_each(context, keys, GRAIN, |i| {
            let key = job.key(i);
            if let Some(slot) = table.find(key.table, key.id) {
                if job.stamps != 0 {
                    (*table.entry(slot)).stamp = job.tick;
                }
                return job.found.add(i).write(slot);
            }
            let sightings = if job.sketch.threshold > 0 { job.sketch.count(key, epoch) + 1 } else { 0 };
            let is_placed = sightings >= job.sketch.threshold;
            let at = missed.fetch_add(1, Relaxed);
            if !job.missed.is_null() {
                job.missed.add(at as usize).write(Key { tag: is_placed.into(), ..key });
            }
            if !is_placed {
                return job.found.add(i).write(UNADMITTED | sightings);
            }
            job.found.add(i).write(NEW | add(table.placed, table.info(key.table).class_number, 1) as u32);
        });
        (*table.tally).missed = missed.into_inner();
    }
    Ok(())
}

/// # Safety
/// [`find`] must have run on the job, and no slot that it found, nor the tally, may have changed since.
pub(super) unsafe fn place(context: &Context, job: &BatchJob, keys: usize) -> Result<()> {
    let table = &job.table;
    // SAFETY: the caller's promise, and the misses' positions are checked against the room.
    unsafe {
        let [capacities, used, placed] =
            [table.capacities, table.used, table.placed].map(|counts| table.of_classes(counts));
        if (0..used.len()).any(|class| used[class] + placed[class] > capacities[class]) {
            return Err(Error::new(ErrorKind::OutOfMemory, "the cache has no room for the batch's rows"));
        }
        if job.is_counted != 0 {
            let missed = (*table.tally).missed;
            (*table.totals).hits += u64::from(keys as u32 - missed - job.fetched);
            (*table.totals).misses += if job.has_asked_store != 0 { 0 } else { missed.into() };
        }
        for_each(context, keys, GRAIN, |i| {
            let key = job.key(i);
            let info = table.info(key.table);
            let mut slot = job.found.add(i).read();
            if slot & UNADMITTED != 0 {
                slot = NO_SLOT;
            } else if slot & NEW != 0 {
                slot = table.free_slot(info, used[info.class_number as usize] as u32 + (slot & !NEW));
                table.initialize(info, key, slot);
                table.set_row_id(info, key.table, key.id, slot);
            }
            if job.is_update != 0 {
                return job.targets.add(i).write(slot as i32);
            }
            // A key's tag is its rank here, and a lookup admits every key.
            job.found.add(i).write(slot);
            job.targets.add(i).write((slot - info.first_slot) as i32);
        });
    }
    Ok(())
}

/// # Safety
/// [`place`] must have succeeded on the job, for an update, and only the rows' values may have changed since.
pub(super) unsafe fn commit(context: &Context, job: &BatchJob, keys: usize) -> Result<()> {
    let table = &job.table;
    // SAFETY: the caller's promise.
    unsafe {
        let tally = table.tally.read();
        for_each(context, keys, GRAIN, |i| {
            let key = job.key(i);
            let slot = job.targets.add(i).read() as u32;
            if slot == NO_SLOT {
                return job.sketch.raise(key, tally.epoch, job.found.add(i).read() & !UNADMITTED);
            }
            let entry = &mut *table.entry(slot);
            if entry.flags & LIVE == 0 {
                *entry = SlotEntry { id: key.id, table: key.table, stamp: job.tick, time: 0, count: 0.0, flags: LIVE };
                table.insert(key.table, key.id, slot);
                add(table.unstored, key.table, 1);
            }
            entry.time = job.time;
            entry.count += job.count_per_update;
            entry.stamp = job.tick;
            let uses = ((entry.flags >> USES_SHIFT) + 1).min(MAX_USES);
            entry.flags = uses << USES_SHIFT | entry.flags & STORED | LIVE | DIRTY;
        });
        let mut created = 0;
        for (class, &placed) in (0..).zip(table.of_classes(table.placed)) {
            add(table.used, class, placed as i64);
            created += placed;
        }
        (*table.totals).created += created;
        if job.sketch.threshold > 0 {
            *job.sketch.sightings += (u64::from(tally.missed) - created).min(job.sketch.epoch_length());
        }
    }
    Ok(())
}

/// # Safety
/// The index must be zeros.
pub(super) unsafe fn reindex(context: &Context, table: &TableParams) -> Result<()> {
    // SAFETY: each slot has an entry, and the index has more cells than there are slots.
    for_each(context, table.slots as usize, 8 * GRAIN, |slot| unsafe {
        let entry = table.entry(slot as u32).read();
        if entry.flags & LIVE != 0 {
            table.insert(entry.table, entry.id, slot as u32);
        }
    });
    Ok(())
}

impl VictimJob {
    fn slot(&self, i: usize) -> u32 {
        self.first + (self.start + i as u32) % self.len
    }

    /// # Safety
    /// The window must have this slot, and no task may write an entry.
    unsafe fn grade(&self, i: usize) -> usize {
        // SAFETY: the caller's promise.
        let entry = unsafe { self.entries.add(self.slot(i) as usize).read() };
        let age = self.tick.wrapping_sub(entry.stamp);
        if entry.flags & LIVE == 0 || age < self.min_age {
            return 0;
        }
        let chance = f32::from_bits(1f32.to_bits() | (mix(self.tick.into(), entry.id as u64) >> 41) as u32);
        let coldness = (age as f32 + AGE_OFFSET as f32) * chance / (entry.flags >> USES_SHIFT).max(1) as f32;
        ((coldness.to_bits() - 1f32.to_bits()) as usize >> 20).min(GRADES - 1)
    }
}

/// # Safety
/// The job's ring must be slots that exist, and no shorter than its window.
pub(super) unsafe fn choose_victims(context: &Context, job: &VictimJob) -> Result<()> {
    let grades = lists::collect((0..job.size).map(|_| AtomicU8::new(0)))?;
    // SAFETY: the caller's promise.
    for_each(context, grades.len(), 8 * GRAIN, |i| grades[i].store(unsafe { job.grade(i) } as u8, Relaxed));
    let grades = grades.iter().map(|grade| usize::from(grade.load(Relaxed)));
    // A counting sort from the coldest, of which only the start is kept.
    let mut next = [0; GRADES];
    grades.clone().for_each(|grade| next[grade] += 1);
    let mut count = 0;
    for of_grade in next[1..].iter_mut().rev() {
        count += std::mem::replace(of_grade, count);
    }
    for (i, grade) in grades.enumerate().filter(|&(_, grade)| grade > 0) {
        if next[grade] < job.wanted {
            // SAFETY: there is room for as many as are wanted.
            unsafe { job.victims.add(next[grade] as usize).write(job.slot(i)) };
            next[grade] += 1;
        }
    }
    // SAFETY: no task runs any more.
    unsafe { (*job.tally).victims = count.min(job.wanted) };
    Ok(())
}

/// # Safety
/// The job must have `count` distinct slots with rows, or staged rows, as its [`TransferKind`] says.
pub(super) unsafe fn transfer(context: &Context, job: &TransferJob) -> Result<()> {
    // SAFETY: the caller's promise, and a stride holds any row.
    for_each(context, job.count as usize, ROW_GRAIN, |i| unsafe {
        let Some(slot) = transfer_entry(job, i) else { return };
        let mut staged = job.bytes.add(i * job.stride);
        for own in job.table.rows(job.table.info((*job.table.entry(slot)).table), slot) {
            match job.kind {
                TransferKind::Export => staged.copy_from_nonoverlapping(own.cast(), own.len()),
                _ => staged.copy_to_nonoverlapping(own.cast(), own.len()),
            }
            staged = staged.add(own.len());
        }
    });
    Ok(())
}

/// # Safety
/// This task must have the slot, which has a row.
unsafe fn settle(job: &TransferJob, slot: u32) {
    let table = &job.table;
    // SAFETY: the caller's promise. Each freed slot gets a position of its own.
    unsafe {
        let entry = &mut *table.entry(slot);
        if entry.flags & STORED == 0 {
            add(table.unstored, entry.table, -1);
        }
        if entry.flags & REPLAYED != 0 {
            entry.time = job.time;
        }
        entry.flags = if job.kind == TransferKind::Free { 0 } else { entry.flags & !(DIRTY | REPLAYED) | STORED };
        if job.kind == TransferKind::Free {
            let info = table.info(entry.table);
            let position = add(table.used, info.class_number, -1) as u32 - 1;
            table.free.add((info.first_slot + position) as usize).write((slot - info.first_slot) ^ position);
        }
    }
}

/// # Safety
/// The entry's row must not be in the table, into which other tasks only insert.
unsafe fn insert_entry(table: &TableParams, entry: SlotEntry) -> Option<u32> {
    // SAFETY: the caller's promise, and the position is checked against the capacity.
    unsafe {
        let info = table.info(entry.table);
        let position = add(table.used, info.class_number, 1);
        if position >= table.capacities.add(info.class_number as usize).read() {
            add(table.used, info.class_number, -1);
            return None;
        }
        let slot = table.free_slot(info, position as u32);
        table.entry(slot).write(entry);
        table.insert(entry.table, entry.id, slot);
        table.set_row_id(info, entry.table, entry.id, slot);
        Some(slot)
    }
}

/// # Safety
/// As for [`transfer`], of whose rows this task has number `i`.
unsafe fn transfer_entry(job: &TransferJob, i: usize) -> Option<u32> {
    let table = &job.table;
    // SAFETY: the caller's promise. Beside searches, only the fields of an entry that they do not read are written.
    unsafe {
        match job.kind {
            TransferKind::Settle | TransferKind::Free => {
                settle(job, job.slots.add(i).read());
                None
            }
            TransferKind::Export => {
                let slot = job.slots.add(i).read();
                let entry = table.entry(slot).read();
                job.staged.add(i).write(entry);
                (entry.flags & DIRTY != 0).then_some(slot)
            }
            _ if (*job.staged.add(i)).flags == 0 => None,
            TransferKind::Insert => insert_entry(table, job.staged.add(i).read()),
            TransferKind::Replace | TransferKind::AddCount => {
                let entry = job.staged.add(i).read();
                let slot = table.find(entry.table, entry.id)?;
                (*job.staged.add(i)).flags = 0;
                let own = table.entry(slot);
                if job.kind == TransferKind::Replace {
                    (*own).time = entry.time;
                    (*own).count = entry.count;
                    (*own).flags = entry.flags;
                    return Some(slot);
                }
                (*own).count = ((*own).count + entry.count).clamp(f32::MIN, f32::MAX);
                (*own).flags |= DIRTY;
                None
            }
        }
    }
}
