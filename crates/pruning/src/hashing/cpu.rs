//! Hashing on the CPU. Searches run in parallel, and one thread makes the changes. `hashing.cu` has the same steps.

use super::{Call, Table};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::random::murmur_finish;
use fbgemm_core::{DType, Result, Tensor};
use fbgemm_segments::{HostInts, Ints, Operator, check};

const EMPTY: i64 = -1;
/// The stamp of a slot from when it is taken to the end of the call, so that it is not taken again.
const HELD: i32 = i32::MAX;

fn murmur(words: [u64; 2], seed: u64) -> u64 {
    const FACTORS: [u64; 2] = [0x87C3_7B91_1142_53D5, 0x4CF5_AD43_2745_937F];
    let mut halves = [seed; 2];
    for (i, (turn, second_turn, step)) in [(31, 27, 0x52DC_E729), (33, 31, 0x3849_5AB5)].into_iter().enumerate() {
        let word = words[i].wrapping_mul(FACTORS[i]).rotate_left(turn).wrapping_mul(FACTORS[1 - i]);
        halves[i] =
            (halves[i] ^ word).rotate_left(second_turn).wrapping_add(halves[1 - i]).wrapping_mul(5).wrapping_add(step);
    }
    let cross = |[a, b]: [u64; 2]| [a.wrapping_add(b), a.wrapping_add(b).wrapping_add(b)];
    let [a, b] = cross(cross(halves.map(|half| half ^ 16)).map(murmur_finish));
    a ^ b
}

pub(super) fn hash_all(_: &Operator<'_>, ids: &Ints<'_>, [y, seed]: [u64; 2], hashes: &mut Tensor) -> Result<()> {
    let ids = ids.host()?;
    let hashes = hashes.view_mut().into_slice::<i64>()?;
    hashes.iter_mut().enumerate().for_each(|(at, hash)| *hash = murmur([ids.get(at) as u64, y], seed) as i64);
    Ok(())
}

/// One id of the batch, and its part of the table.
struct Seeker {
    hash: u64,
    name: i64,
    start: usize,
    /// The slots that ids can own.
    open: usize,
}

struct Host<'a> {
    table: Table,
    ids: HostInts<'a>,
    lists: [Option<HostInts<'a>>; 4],
}

// SAFETY: the pointers are only read while threads share this.
unsafe impl Sync for Host<'_> {}

impl Host<'_> {
    fn part(&self, at: usize) -> [i64; 2] {
        [
            self.lists[0].map_or(0, |starts| starts.get(at)),
            self.lists[1].map_or(self.table.len as i64, |sizes| sizes.get(at)),
        ]
    }

    fn seeker(&self, at: usize) -> Seeker {
        let id = self.ids.get(at);
        let [start, size] = self.part(at);
        let name = match self.table.naming {
            0 => id,
            1 => (murmur([id as u64, 0x17], 0) % i32::MAX as u64) as i64,
            _ => id % i64::from(i32::MAX),
        };
        Seeker {
            hash: murmur([id as u64, 0], 0),
            name,
            start: start as usize,
            open: size as usize - self.table.reserved,
        }
    }

    /// The slots within a seeker's reach, and the id in each. All are inside the table, since `run` checks the parts.
    fn reach(&self, seeker: &Seeker) -> impl Iterator<Item = (usize, i64)> {
        let Table { identities, wide, reach, wraps, .. } = self.table;
        let &Seeker { start, open, .. } = seeker;
        let first = (seeker.hash % open as u64) as usize;
        let slots =
            (first..open).chain(0..if wraps == 1 { first } else { 0 }).take(reach).map(move |slot| start + slot);
        // SAFETY: as said above.
        slots.map(move |slot| unsafe {
            (
                slot,
                if wide == 1 {
                    identities.cast::<i64>().add(slot).read()
                } else {
                    identities.cast::<i32>().add(slot).read().into()
                },
            )
        })
    }

    fn find(&self, seeker: &Seeker) -> Option<usize> {
        // Ids take the first empty slot, so none lies beyond one.
        let ends = |&(_, name): &(usize, i64)| name == seeker.name || (name == EMPTY && self.table.taking == 1);
        self.reach(seeker).find(ends).filter(|&(_, name)| name == seeker.name).map(|(slot, _)| slot)
    }

    fn given_stamp(&self, at: usize) -> i32 {
        self.lists[2].map_or(0, |given| given.get(at.min(given.len() - 1)) as i32)
    }

    fn is_admitted(&self, at: usize) -> bool {
        self.lists[3].is_none_or(|draws| draws.get(at) < self.table.bound)
    }

    /// The slot that an id without one bids for, and whether another id has it.
    fn wanted(&self, at: usize) -> Option<(usize, bool)> {
        let seeker = self.seeker(at);
        let table = self.table;
        let mut oldest = None;
        if seeker.name == EMPTY || !self.is_admitted(at) || self.find(&seeker).is_some() {
            return None;
        }
        let mut limit = table.threshold.min(self.given_stamp(at));
        for (slot, name) in self.reach(&seeker) {
            // SAFETY: there are no stamps, or one for each slot.
            let stamp = if table.stamps.is_null() { HELD } else { unsafe { table.stamps.add(slot).read() } };
            if name == EMPTY || (stamp < limit && table.oldest == 0) {
                return Some((slot, name != EMPTY));
            }
            if stamp < limit {
                (oldest, limit) = (Some((slot, true)), stamp);
            }
        }
        oldest
    }

    /// # Safety
    /// The call must be one that takes slots, the slot inside the table, and no other thread at work. As for the next.
    unsafe fn stamp(&self, slot: usize, at: usize) {
        // SAFETY: the caller's promise.
        if let Some(stamp) = (!self.table.stamps.is_null()).then(|| unsafe { &mut *self.table.stamps.add(slot) }) {
            *stamp = if *stamp == HELD { self.given_stamp(at) } else { self.given_stamp(at).max(*stamp) };
        }
    }

    unsafe fn take(&self, slot: usize, name: i64) {
        let Table { identities, stamps, counts, wide, .. } = self.table;
        // SAFETY: the caller's promise.
        unsafe {
            if wide == 1 {
                identities.cast::<i64>().add(slot).write(name)
            } else {
                identities.cast::<i32>().add(slot).write(name as i32)
            }
            if !stamps.is_null() {
                stamps.add(slot).write(HELD);
            }
            if !counts.is_null() {
                counts.add(slot).write(0);
            }
        }
    }

    /// What an id without a slot gets.
    fn shared(&self, seeker: &Seeker, at: usize) -> i64 {
        match self.table.reserved as u64 {
            _ if self.table.fallback == 0 && self.is_admitted(at) => -1,
            0 => (seeker.start as u64 + seeker.hash % seeker.open as u64) as i64,
            reserved => ((seeker.start + seeker.open) as u64 + seeker.hash % reserved) as i64,
        }
    }
}

/// `work` of each number below `count`, on all threads.
fn map<T: Copy + Default>(op: &Operator<'_>, count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let mut results = vec![T::default(); count];
    let shared = Shared(results.as_mut_ptr());
    // SAFETY: the ranges are disjoint and inside the list.
    op.parallel_ranges(count, 4096, &|range| range.for_each(|at| unsafe { shared.at(at).write(work(at)) }));
    results
}

pub(super) fn run(op: &Operator<'_>, call: &Call<'_>) -> Result<(Tensor, Tensor)> {
    let [starts, sizes, stamps, draws] = call.lists.each_ref().map(|list| list.as_ref().map(Ints::host).transpose());
    let host = Host { table: call.table, ids: call.ids.host()?, lists: [starts?, sizes?, stamps?, draws?] };
    let table = call.table;
    let count = call.ids.len();
    let mut evicted = Vec::new();
    for at in 0..count {
        let size = check::within("local_sizes", at, host.part(at)[1], table.reserved + 1, table.len)?;
        check::within("offsets", at, host.part(at)[0], 0, table.len - size)?;
    }
    let search = || map(op, count, |at| host.find(&host.seeker(at)));
    let mut found = search();
    if table.taking == 1 {
        let owned = |found: &[Option<usize>], at: usize| found[at].filter(|_| host.seeker(at).name != EMPTY);
        let mut waiting = (0..count).filter(|&at| found[at].is_none()).collect::<Vec<_>>();
        let mut met = std::collections::HashSet::new();
        // SAFETY: every slot here comes from `reach`, and the searches have ended before anything is written.
        unsafe {
            (0..count).for_each(|at| owned(&found, at).into_iter().for_each(|slot| host.stamp(slot, at)));
            let any_new = !waiting.is_empty();
            while !waiting.is_empty() {
                let mut bids = map(op, waiting.len(), |i| host.wanted(waiting[i])).into_iter();
                met.clear();
                waiting.retain(|&at| match bids.next().flatten() {
                    Some((slot, taken)) if met.insert(slot as u32 & table.bid_mask) => {
                        host.take(slot, host.seeker(at).name);
                        evicted.extend(taken.then_some(slot as i64));
                        false
                    }
                    bid => bid.is_some(),
                });
            }
            found = if any_new { search() } else { found };
            for (at, slot) in (0..count).filter_map(|at| Some((at, owned(&found, at)?))) {
                host.stamp(slot, at);
                if !table.counts.is_null() {
                    *table.counts.add(slot) = (*table.counts.add(slot)).wrapping_add(1);
                }
            }
        }
    }
    evicted.sort_unstable();
    let mut slots = op.zeros(DType::I64, &[count])?;
    for (at, slot) in slots.view_mut().into_slice::<i64>()?.iter_mut().enumerate() {
        *slot = found[at].map_or_else(|| host.shared(&host.seeker(at), at), |slot| slot as i64);
    }
    Ok((slots, op.copy(&evicted)?))
}
