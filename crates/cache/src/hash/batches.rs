//! Giving a batch's rows their slots, for a prefetch, a lookup or an update, and deciding whether the host must wait.

use super::keys::Key;
use super::sizing::Class;
use super::table::params::Tally;
use super::table::{Request, Search};
use super::{Backing, Keyed, Tier, graph_error};
use crate::store::Store;
use fbgemm_core::{Device, Result};

/// What a batch's rows are wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Lookup,
    /// A second look at a forward call's rows, which the statistics leave out.
    Revisit,
    Update,
}

/// The slots of a batch's rows, until the tier's next call.
pub struct Placed {
    search: Search,
    /// Whether the store will evict rows to make room for the new ones.
    displaces: bool,
    /// The rows of each class that must go to the store after the update.
    excess: Vec<usize>,
}

impl Placed {
    /// For a lookup each key's slot in its class, by tag. For an update its slot among all, by rank. -1 is none.
    pub fn targets(&self) -> *const i32 {
        self.search.job.targets
    }

    /// A word on the device that is nonzero if the update must change nothing.
    pub fn refused(&self) -> *const u32 {
        self.search.job.table.tally.wrapping_byte_add(std::mem::offset_of!(Tally, refused)).cast()
    }
}

impl Tier {
    /// Whether a batch has room even if all its lookups, and all those in flight, are new ids.
    fn surely_fits(&self, backing: &Backing<'_>, lookups: usize, is_update: bool) -> bool {
        if self.is_captured || self.table.context.device() == Device::Cpu {
            return false;
        }
        let created = self.allowed.saturating_sub(self.table.unused());
        let new = created.saturating_sub(self.table.known.totals.created) as usize + lookups;
        let capacities = self.table.capacities();
        let has_room = |(number, class): (usize, &Class)| {
            let is_within_budget = capacities[number] <= self.budget.allowed(number, &capacities);
            is_within_budget && (new <= self.table.room(number) || capacities[number] >= class.max_rows)
        };
        self.budget.classes.iter().enumerate().all(has_room) && (!is_update || new as u64 <= self.spare_rows(backing))
    }

    fn request(&mut self, purpose: Purpose) -> Request {
        self.tick += 1;
        let is_update = purpose == Purpose::Update;
        let counts = self.admission_counts.as_ref().filter(|_| is_update);
        let sketch = counts.map(|counts| self.admission.sketch(counts));
        Request { tick: self.tick as u32, is_update, in_graph: self.in_graph, sketch }
    }

    /// A search's misses, and their number in each class. Those that RAM lacks come last and in the order of the disk's
    /// index, so that few rounds of a transfer wait for the disk.
    fn misses(&self, store: &Store, search: &Search) -> Result<(Vec<Key>, Vec<usize>)> {
        let mut keys = self.table.missed(search)?;
        if store.is_durable() {
            let mut in_ram = 0;
            for at in 0..keys.len() {
                if store.has_in_ram(keys[at].table as usize, keys[at].id) {
                    keys.swap(in_ram, at);
                    in_ram += 1;
                }
            }
            keys[in_ram..].sort_unstable_by_key(|key| (key.table, key.id));
        }
        let mut counts = vec![0; self.budget.classes.len()];
        match &mut counts[..] {
            [only] => *only = keys.len(),
            counts => keys.iter().for_each(|key| counts[self.budget.table_classes[key.table as usize]] += 1),
        }
        Ok((keys, counts))
    }

    /// Whether a prefetch can have anything to do.
    pub fn wants_prefetch(&mut self, backing: &mut Backing<'_>) -> Result<bool> {
        if self.in_graph {
            return Ok(false);
        }
        self.refill(backing)?;
        Ok(self.lacking(backing.store) > 0)
    }

    /// Brings these rows from the store, as far as they fit beside those of the last calls. The others reach its RAM.
    pub fn prefetch(&mut self, backing: &mut Backing<'_>, keyed: &Keyed) -> Result<()> {
        let request = self.request(Purpose::Lookup);
        self.last_prefetch = Some(self.tick);
        let search = self.table.find(keyed, request, true)?;
        self.wait()?;
        let (keys, wanted) = self.misses(backing.store, &search)?;
        let result = self.make_room(backing, &wanted, keyed.capacity);
        let result = result.and_then(|()| self.fetch(backing, &keys, false));
        self.publish(backing);
        result.map(drop)
    }

    /// Gives each key a slot with its row's current values. `earlier` is the tick of the last search for the same keys.
    pub fn place(
        &mut self,
        backing: &mut Backing<'_>,
        keyed: &Keyed,
        purpose: Purpose,
        earlier: Option<u64>,
    ) -> Result<Placed> {
        backing.store.check()?;
        if !self.in_graph {
            self.refill(backing)?;
        } else if self.is_fresh {
            return Err(graph_error("before a step has followed the last change of their rows"));
        } else if self.lacking(backing.store) > 0 {
            return Err(graph_error("while some of their rows are not in the cache on the GPU"));
        }
        self.is_captured |= self.in_graph;
        let is_complete = !self.is_captured && earlier.is_some_and(|tick| tick >= self.complete_since);
        let asks_store = self.lacking(backing.store) > 0 && !is_complete;
        let request = self.request(purpose);
        let waits = !self.in_graph && (asks_store || !self.surely_fits(backing, keyed.capacity, request.is_update));

        let search = self.table.find(keyed, request, asks_store)?;
        let mut placed = Placed { search, displaces: false, excess: Vec::new() };
        let result = if waits { self.serve_misses(backing, keyed, request, asks_store, &mut placed) } else { Ok(()) };
        self.publish(backing);
        result?;
        placed.search.job.is_counted = (purpose == Purpose::Lookup).into();
        placed.search.job.has_asked_store = asks_store.into();
        // SAFETY: `serve_misses` evicts no row that the search has stamped, and searches again if the table has grown.
        unsafe { self.table.place(&placed.search)? };
        Ok(placed)
    }

    /// Waits for a search, fetches the misses that the store has, and makes sure of room for the others.
    fn serve_misses(
        &mut self,
        backing: &mut Backing<'_>,
        keyed: &Keyed,
        request: Request,
        asks_store: bool,
        placed: &mut Placed,
    ) -> Result<()> {
        self.wait()?;
        let (keys, missed) = self.misses(backing.store, &placed.search)?;
        let wanted = if asks_store { missed } else { self.table.known.placed.clone() };
        let slots = self.table.slots.plan.rows();
        self.make_room(backing, &wanted, keyed.capacity)?;
        self.insist_on_room(backing, &wanted)?;
        let fetched = self.fetch(backing, &keys, false)?;

        let most_new = (wanted.iter().sum::<usize>() - fetched) as u64;
        let is_tight = request.is_update && {
            let more: Vec<_> = wanted.iter().map(|&wanted| wanted.min(most_new as usize)).collect();
            most_new > self.spare_rows(backing) || self.excess(&more).iter().any(|&excess| excess > 0)
        };
        if is_tight || fetched > 0 || self.table.slots.plan.rows() != slots {
            placed.search = self.table.find(keyed, request, is_tight)?;
        }
        placed.search.job.fetched = fetched as u32;
        if is_tight { self.reserve_in_store(backing, placed) } else { Ok(()) }
    }

    /// For an update near a limit: makes sure that the store can take the new rows, before anything changes.
    fn reserve_in_store(&mut self, backing: &mut Backing<'_>, placed: &mut Placed) -> Result<()> {
        self.wait()?;
        let mut new = vec![0; self.budget.table_classes.len()];
        for key in self.table.missed(&placed.search)? {
            new[key.table as usize] += key.tag as usize;
        }
        placed.excess = self.excess(&self.table.known.placed);
        let unstored = &self.table.known.unstored;
        placed.displaces = backing.store.spare_rows(|table| (unstored[table] + new[table]) as u64).is_none();
        if placed.displaces {
            // The store chooses by usage, which must be current.
            self.write_back(backing)?;
        }
        if placed.displaces || placed.excess.iter().any(|&excess| excess > 0) {
            backing.store.reserve(|table| self.table.known.unstored[table] + new[table])?;
        }
        Ok(())
    }

    /// Notes an update of the rows.
    ///
    /// # Safety
    /// They must have been placed for an update by the tier's last call, and their keys must still be there.
    pub unsafe fn commit(&mut self, backing: &mut Backing<'_>, mut placed: Placed, lookups: usize) -> Result<()> {
        self.allowed += lookups as u64;
        self.has_changes = true;
        let job = &mut placed.search.job;
        job.allowed = self.allowed;
        job.time = backing.store.time;
        job.count_per_update = backing.store.count_per_update;
        // SAFETY: the caller's promise.
        unsafe { self.table.commit(&placed.search)? };

        if placed.displaces {
            self.flush(backing, true)?;
            return self.forget();
        }
        for (class, &excess) in placed.excess.iter().enumerate().filter(|&(_, &excess)| excess > 0) {
            self.wait()?;
            let result = self.evict(backing, class, excess, 0);
            self.publish(backing);
            result?;
        }
        Ok(())
    }
}
