//! Hashing on the CPU. Searches run in parallel, and one thread makes the changes.

use super::{Call, EMPTY, HashTable, IDENTITY_MODULUS, Identity, SECOND_HASH_SALT, Taken};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::random::murmur_finish;
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_segments::{HostInts, Ints, Operator, check};
use std::cmp::Reverse;
use std::collections::HashSet;

/// The timestamp of a slot from its insertion to the end of all insertions, so that it is not evicted again.
const LOCKED: i32 = i32::MAX;

/// MurmurHash3 x64-128 of two words, with its halves joined by exclusive or.
fn murmur(x: u64, y: u64, seed: u64) -> u64 {
    const C1: u64 = 0x87C3_7B91_1142_53D5;
    const C2: u64 = 0x4CF5_AD43_2745_937F;
    const LENGTH: u64 = 16;
    let k1 = x.wrapping_mul(C1).rotate_left(31).wrapping_mul(C2);
    let k2 = y.wrapping_mul(C2).rotate_left(33).wrapping_mul(C1);
    let h1 = (seed ^ k1).rotate_left(27).wrapping_add(seed).wrapping_mul(5).wrapping_add(0x52DC_E729);
    let h2 = (seed ^ k2).rotate_left(31).wrapping_add(h1).wrapping_mul(5).wrapping_add(0x3849_5AB5);
    let sum = (h1 ^ LENGTH).wrapping_add(h2 ^ LENGTH);
    let low = murmur_finish(sum);
    let high = murmur_finish(sum.wrapping_add(h2 ^ LENGTH));
    low.wrapping_add(high) ^ low.wrapping_add(high).wrapping_add(high)
}

pub(super) fn hash_all(_: &Operator<'_>, ids: &Ints<'_>, y: u64, seed: u64, hashes: &mut Tensor) -> Result<()> {
    let ids = ids.host()?;
    for (position, hash) in hashes.view_mut().into_slice::<i64>()?.iter_mut().enumerate() {
        *hash = murmur(ids.get(position) as u64, y, seed) as i64;
    }
    Ok(())
}

/// One id of the batch, and its part of the table.
struct Query {
    hash: u64,
    /// What the table stores for the id.
    identity: i64,
    start: usize,
    /// The part's slots that are not reserved.
    capacity: usize,
}

/// The slot that a new id wants.
#[derive(Clone, Copy)]
struct Choice {
    slot: usize,
    /// Whether another id has it.
    evicts: bool,
}

/// A [`Call`] on the host. A `position` is that of an id in the batch.
struct Host<'a> {
    table: HashTable,
    ids: HostInts<'a>,
    part_starts: Option<HostInts<'a>>,
    part_sizes: Option<HostInts<'a>>,
    input_timestamps: Option<HostInts<'a>>,
    admission_draws: Option<HostInts<'a>>,
}

// SAFETY: the pointers are only read while threads share this.
unsafe impl Sync for Host<'_> {}

impl Host<'_> {
    fn part_start(&self, position: usize) -> i64 {
        self.part_starts.map_or(0, |starts| starts.get(position))
    }

    fn part_size(&self, position: usize) -> i64 {
        self.part_sizes.map_or(self.table.len as i64, |sizes| sizes.get(position))
    }

    fn query(&self, position: usize) -> Query {
        let id = self.ids.get(position);
        let identity = match self.table.identity {
            Identity::Id => id,
            Identity::SecondHash => (murmur(id as u64, SECOND_HASH_SALT, 0) % IDENTITY_MODULUS as u64) as i64,
            Identity::Remainder => id % IDENTITY_MODULUS,
        };
        Query {
            hash: murmur(id as u64, 0, 0),
            identity,
            start: self.part_start(position) as usize,
            capacity: self.part_size(position) as usize - self.table.reserved,
        }
    }

    /// # Safety
    /// The slot must be inside the table.
    unsafe fn identity_in(&self, slot: usize) -> i64 {
        let identities = self.table.identities;
        // SAFETY: the caller's promise.
        unsafe {
            if self.table.wide == 1 {
                identities.cast::<i64>().add(slot).read()
            } else {
                identities.cast::<i32>().add(slot).read().into()
            }
        }
    }

    /// The slots that a query probes, and the identity in each.
    fn probe(&self, query: &Query) -> impl Iterator<Item = (usize, i64)> {
        let &Query { start, capacity, .. } = query;
        let first = (query.hash % capacity as u64) as usize;
        let wrapped = if self.table.wraps == 1 { first } else { 0 };
        let slots = (first..capacity).chain(0..wrapped).take(self.table.max_probe).map(move |offset| start + offset);
        // SAFETY: the slot is inside the table, since `run` checks the parts.
        slots.map(|slot| (slot, unsafe { self.identity_in(slot) }))
    }

    fn find(&self, query: &Query) -> Option<usize> {
        for (slot, identity) in self.probe(query) {
            if identity == query.identity {
                return Some(slot);
            }
            // Ids take the first empty slot, so none lies beyond one.
            if identity == EMPTY && self.table.inserts == 1 {
                break;
            }
        }
        None
    }

    fn input_timestamp(&self, position: usize) -> i32 {
        self.input_timestamps.map_or(0, |given| given.get(position.min(given.len() - 1)) as i32)
    }

    fn is_admitted(&self, position: usize) -> bool {
        self.admission_draws.is_none_or(|draws| draws.get(position) < self.table.admission_bound)
    }

    /// An id may take the slots whose timestamps are below this.
    fn limit(&self, position: usize) -> i32 {
        self.table.threshold.min(self.input_timestamp(position))
    }

    /// The best slot that a new id can take.
    fn choose(&self, query: &Query, mut limit: i32) -> Option<Choice> {
        let table = self.table;
        let mut oldest = None;
        for (slot, identity) in self.probe(query) {
            let timestamp = if table.timestamps.is_null() {
                LOCKED
            } else {
                // SAFETY: there is a timestamp for each slot.
                unsafe { table.timestamps.add(slot).read() }
            };
            if identity == EMPTY || (timestamp < limit && table.evicts_oldest == 0) {
                return Some(Choice { slot, evicts: identity != EMPTY });
            }
            if timestamp < limit {
                oldest = Some(Choice { slot, evicts: true });
                limit = timestamp;
            }
        }
        oldest
    }

    /// Counts an id's use of its slot, and raises the slot's timestamp to the id's. The id -1 finds an empty slot, which
    /// it does not own.
    ///
    /// # Safety
    /// The call must be one that inserts, the slot inside the table, and no other thread at work.
    unsafe fn use_slot(&self, slot: usize, position: usize) {
        let HashTable { timestamps, counts, .. } = self.table;
        // SAFETY: the caller's promise.
        unsafe {
            if (timestamps.is_null() && counts.is_null()) || self.identity_in(slot) == EMPTY {
                return;
            }
            if !timestamps.is_null() {
                *timestamps.add(slot) = self.input_timestamp(position).max(*timestamps.add(slot));
            }
            if !counts.is_null() {
                *counts.add(slot) = (*counts.add(slot)).wrapping_add(1);
            }
        }
    }

    /// # Safety
    /// As for [`Host::use_slot`].
    unsafe fn insert(&self, slot: usize, identity: i64) {
        let HashTable { identities, timestamps, counts, wide, .. } = self.table;
        // SAFETY: the caller's promise.
        unsafe {
            if wide == 1 {
                identities.cast::<i64>().add(slot).write(identity)
            } else {
                identities.cast::<i32>().add(slot).write(identity as i32)
            }
            if !timestamps.is_null() {
                timestamps.add(slot).write(LOCKED);
            }
            if !counts.is_null() {
                counts.add(slot).write(0);
            }
        }
    }

    /// Inserts the ids at these positions, and returns the slots that other ids have lost, ascending.
    ///
    /// # Safety
    /// The call must be one that inserts, and no other thread at work.
    unsafe fn insert_all(&self, mut positions: Vec<usize>) -> Vec<i64> {
        positions.sort_by_key(|&position| Reverse(self.limit(position)));
        let mut asked = HashSet::new();
        positions.retain(|&position| {
            let id = (self.ids.get(position), self.part_start(position), self.part_size(position));
            self.is_admitted(position) && asked.insert(id)
        });
        let mut evicted = Vec::new();
        let mut taken = Vec::new();
        for position in positions {
            let query = self.query(position);
            if query.identity == EMPTY {
                continue;
            }
            let Some(Choice { slot, evicts }) = self.choose(&query, self.limit(position)) else { continue };
            // SAFETY: the caller's promise. The slot comes from `probe`.
            unsafe { self.insert(slot, query.identity) };
            taken.push((slot, position));
            evicted.extend(evicts.then_some(slot as i64));
        }
        for (slot, position) in taken.into_iter().filter(|_| !self.table.timestamps.is_null()) {
            // SAFETY: as above.
            unsafe { self.table.timestamps.add(slot).write(self.input_timestamp(position)) };
        }
        evicted.sort_unstable();
        evicted
    }

    /// Uses the slots that were `found`, inserts the other ids, and finds those. Returns the evicted slots.
    ///
    /// # Safety
    /// As for [`Host::insert_all`], and the slots must come from [`Host::find`].
    unsafe fn take(&self, op: &Operator<'_>, found: &mut [Option<usize>]) -> Vec<i64> {
        let use_slots = |found: &[Option<usize>]| {
            for (position, slot) in found.iter().enumerate().filter_map(|(position, &slot)| Some((position, slot?))) {
                // SAFETY: the caller's promise, and no search is under way.
                unsafe { self.use_slot(slot, position) };
            }
        };
        use_slots(found);
        let new: Vec<_> = (0..found.len()).filter(|&position| found[position].is_none()).collect();
        if new.is_empty() {
            return Vec::new();
        }
        // SAFETY: the caller's promise.
        let evicted = unsafe { self.insert_all(new) };
        // For each id that has no slot from before, the one that it finds now.
        let searches = parallel_map(op, found.len(), |position| {
            let query = self.query(position);
            // SAFETY: the caller's promise.
            let is_kept = found[position].is_some_and(|slot| unsafe { self.identity_in(slot) } == query.identity);
            (!is_kept).then(|| self.find(&query))
        });
        use_slots(&searches.iter().map(|search| search.flatten()).collect::<Vec<_>>());
        for (slot, search) in found.iter_mut().zip(searches) {
            *slot = search.unwrap_or(*slot);
        }
        evicted
    }

    /// What an id without a slot gets.
    fn fallback_slot(&self, position: usize) -> i64 {
        if self.table.fallback == 0 && self.is_admitted(position) {
            return -1;
        }
        let Query { hash, start, capacity, .. } = self.query(position);
        match self.table.reserved as u64 {
            0 => (start as u64 + hash % capacity as u64) as i64,
            reserved => ((start + capacity) as u64 + hash % reserved) as i64,
        }
    }
}

/// `work` of each number below `count`, on all threads.
fn parallel_map<T: Copy + Default>(op: &Operator<'_>, count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let mut results = vec![T::default(); count];
    let shared = Shared(results.as_mut_ptr());
    // SAFETY: the ranges are disjoint and inside the list.
    op.parallel_ranges(count, 4096, &|range| range.for_each(|i| unsafe { shared.at(i).write(work(i)) }));
    results
}

pub(super) fn run(op: &Operator<'_>, call: &Call<'_>) -> Result<Taken> {
    let table = call.table;
    let host = Host {
        table,
        ids: call.ids.host()?,
        part_starts: call.part_starts.as_ref().map(Ints::host).transpose()?,
        part_sizes: call.part_sizes.as_ref().map(Ints::host).transpose()?,
        input_timestamps: call.input_timestamps.as_ref().map(Ints::host).transpose()?,
        admission_draws: call.admission_draws.as_ref().map(Ints::host).transpose()?,
    };
    let count = call.ids.len();
    for position in 0..count {
        let size = check::within("local_sizes", position, host.part_size(position), table.reserved + 1, table.len)?;
        check::within("offsets", position, host.part_start(position), 0, table.len - size)?;
    }
    let mut found = parallel_map(op, count, |position| host.find(&host.query(position)));
    // SAFETY: the call inserts, and the searches have ended.
    let evicted = if table.inserts == 1 { unsafe { host.take(op, &mut found) } } else { Vec::new() };
    let mut slots = op.zeros(DType::I64, &[count])?;
    for (position, slot) in slots.view_mut().into_slice::<i64>()?.iter_mut().enumerate() {
        *slot = found[position].map_or_else(|| host.fallback_slot(position), |slot| slot as i64);
    }
    Ok(Taken { slots, evicted: op.copy(&evicted)? })
}
