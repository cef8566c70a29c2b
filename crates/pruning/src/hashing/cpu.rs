//! Hashing on the CPU. Searches run in parallel, and one thread makes the changes. `hashing.cu` has the same steps.

use super::{Call, EMPTY, HashTable, IDENTITY_MODULUS, Identity, LOCKED, SECOND_HASH_SALT, Taken};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::random::murmur_finish;
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_segments::{HostInts, Ints, Operator, check};
use std::collections::HashSet;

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
struct Bid {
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

    /// The slots that a query probes, and the identity in each.
    fn probe(&self, query: &Query) -> impl Iterator<Item = (usize, i64)> {
        let HashTable { identities, wide, max_probe, wraps, .. } = self.table;
        let &Query { start, capacity, .. } = query;
        let first = (query.hash % capacity as u64) as usize;
        let wrapped = if wraps == 1 { first } else { 0 };
        (first..capacity).chain(0..wrapped).take(max_probe).map(move |offset| {
            let slot = start + offset;
            // SAFETY: the slot is inside the table, since `run` checks the parts.
            let identity = unsafe {
                if wide == 1 {
                    identities.cast::<i64>().add(slot).read()
                } else {
                    identities.cast::<i32>().add(slot).read().into()
                }
            };
            (slot, identity)
        })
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

    /// None if the id has a slot already, or can get none.
    fn bid(&self, position: usize) -> Option<Bid> {
        let query = self.query(position);
        let table = self.table;
        if query.identity == EMPTY || !self.is_admitted(position) || self.find(&query).is_some() {
            return None;
        }
        let mut oldest = None;
        let mut limit = table.threshold.min(self.input_timestamp(position));
        for (slot, identity) in self.probe(&query) {
            let timestamp = if table.timestamps.is_null() {
                LOCKED
            } else {
                // SAFETY: there is a timestamp for each slot.
                unsafe { table.timestamps.add(slot).read() }
            };
            if identity == EMPTY || (timestamp < limit && table.evicts_oldest == 0) {
                return Some(Bid { slot, evicts: identity != EMPTY });
            }
            if timestamp < limit {
                oldest = Some(Bid { slot, evicts: true });
                limit = timestamp;
            }
        }
        oldest
    }

    /// Raises a slot's timestamp to that of an id.
    ///
    /// # Safety
    /// The call must be one that inserts, the slot inside the table, and no other thread at work.
    unsafe fn touch(&self, slot: usize, position: usize) {
        if self.table.timestamps.is_null() {
            return;
        }
        // SAFETY: the caller's promise.
        let timestamp = unsafe { &mut *self.table.timestamps.add(slot) };
        let given = self.input_timestamp(position);
        *timestamp = if *timestamp == LOCKED { given } else { given.max(*timestamp) };
    }

    /// # Safety
    /// As for [`Host::touch`].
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

    /// Inserts the ids at these positions in rounds, and returns the slots that other ids have lost.
    ///
    /// # Safety
    /// The call must be one that inserts, and no other thread at work.
    unsafe fn insert_all(&self, op: &Operator<'_>, mut waiting: Vec<usize>) -> Vec<i64> {
        let mut evicted = Vec::new();
        let mut won = HashSet::new();
        while !waiting.is_empty() {
            let mut bids = parallel_map(op, waiting.len(), |i| self.bid(waiting[i])).into_iter();
            won.clear();
            waiting.retain(|&position| {
                let Some(Bid { slot, evicts }) = bids.next().flatten() else { return false };
                if !won.insert(slot as u32 & self.table.bid_mask) {
                    return true;
                }
                // SAFETY: the caller's promise. The slot comes from `probe`, and this round's searches have ended.
                unsafe { self.insert(slot, self.query(position).identity) };
                if evicts {
                    evicted.push(slot as i64);
                }
                false
            });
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
    let search = || parallel_map(op, count, |position| host.find(&host.query(position)));
    let mut found = search();
    let mut evicted = Vec::new();
    if table.inserts == 1 {
        // The id -1 finds an empty slot, which it does not own.
        let owned = |slot: Option<usize>, position| slot.filter(|_| host.query(position).identity != EMPTY);
        for (position, &slot) in found.iter().enumerate() {
            if let Some(slot) = owned(slot, position) {
                // SAFETY: the slot comes from `probe`, and the searches have ended.
                unsafe { host.touch(slot, position) };
            }
        }
        let waiting: Vec<_> = (0..count).filter(|&position| found[position].is_none()).collect();
        if !waiting.is_empty() {
            // SAFETY: the call inserts, and the searches have ended.
            evicted = unsafe { host.insert_all(op, waiting) };
            evicted.sort_unstable();
            found = search();
        }
        for (position, &slot) in found.iter().enumerate() {
            let Some(slot) = owned(slot, position) else { continue };
            // SAFETY: as above, and there are no counts or one for each slot.
            unsafe {
                host.touch(slot, position);
                if !table.counts.is_null() {
                    let uses = &mut *table.counts.add(slot);
                    *uses = uses.wrapping_add(1);
                }
            }
        }
    }
    let mut slots = op.zeros(DType::I64, &[count])?;
    for (position, slot) in slots.view_mut().into_slice::<i64>()?.iter_mut().enumerate() {
        *slot = found[position].map_or_else(|| host.fallback_slot(position), |slot| slot as i64);
    }
    Ok(Taken { slots, evicted: op.copy(&evicted)? })
}
