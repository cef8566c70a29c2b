//! Giving a batch's rows their slots, for a prefetch, a lookup or an update, and deciding whether the host must wait.

use super::sizing::Class;
use super::table::{Misses, Request, Search};
use super::{Backing, Keyed, Tier, graph_error};
use crate::store::Store;
use fbgemm_core::{Device, Result};

/// What a batch's rows are wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Lookup,
    /// A lookup that an update will follow.
    Forward,
    /// A second look at a forward call's rows, which the statistics leave out.
    Revisit,
    Update,
}

/// What an earlier call has left for the next on the same keys.
#[derive(Clone, Copy, Default)]
pub struct Earlier<'a> {
    /// That of its search.
    pub tick: Option<u64>,
    /// If it was one forward call.
    pub placed: Option<&'a Placed>,
}

/// The slots of a batch's rows, until the tier's next call. If that is their update, it takes them over.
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
        self.search.job.refused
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
        Request { tick: self.tick as u32, is_update, stamps: true, in_graph: self.in_graph, sketch }
    }

    /// A search's misses, and their number in each class. Those that RAM lacks come last and in the order of the disk's
    /// index, so that few rounds of a transfer wait for the disk.
    fn misses(&mut self, store: &Store, search: &Search) -> Result<(Misses, Vec<usize>)> {
        let mut misses = self.table.missed(search)?;
        let keys = misses.keys();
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
        Ok((misses, counts))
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
        let (mut misses, wanted) = self.misses(backing.store, &search)?;
        let result = self.make_room(backing, &wanted, keyed.capacity);
        let result = result.and_then(|()| self.fetch_misses(backing, misses.keys()));
        self.publish(backing);
        result.map(drop)
    }

    /// Gives each key a slot with its row's current values.
    ///
    /// # Safety
    /// `earlier` must be for these keys, and if it has slots the keys must have been ranked before those were placed.
    pub unsafe fn place(
        &mut self,
        backing: &mut Backing<'_>,
        keyed: &Keyed,
        purpose: Purpose,
        earlier: Earlier<'_>,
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
        if let Some(lookup) = earlier.placed.filter(|_| purpose == Purpose::Update)
            && self.can_keep_slots(backing, &lookup.search, keyed.capacity)?
        {
            let tick = self.request(purpose).tick;
            return Ok(Placed {
                search: self.table.take_over(&lookup.search, tick),
                displaces: false,
                excess: Vec::new(),
            });
        }
        let is_complete = !self.is_captured && earlier.tick.is_some_and(|tick| tick >= self.complete_since);
        let asks_store = self.lacking(backing.store) > 0 && !is_complete;
        let mut request = self.request(purpose);
        let waits = !self.in_graph && (asks_store || !self.surely_fits(backing, keyed.capacity, request.is_update));
        // Nothing is evicted without a wait, and a commit stamps the rows anyway.
        if !waits && purpose != Purpose::Lookup {
            request.stamps = false;
            self.last_unstamped = self.tick;
        }

        let search = self.table.find(keyed, request, asks_store)?;
        let mut placed = Placed { search, displaces: false, excess: Vec::new() };
        let result = if waits { self.serve_misses(backing, keyed, request, asks_store, &mut placed) } else { Ok(()) };
        self.publish(backing);
        result?;
        placed.search.job.is_counted = matches!(purpose, Purpose::Lookup | Purpose::Forward).into();
        placed.search.job.has_asked_store = asks_store.into();
        // SAFETY: `serve_misses` evicts no row that the search has stamped, and searches again if the table has grown.
        unsafe { self.table.place(&placed.search)? };
        Ok(Placed { search: placed.search.without_misses(), ..placed })
    }

    /// Whether an update can use the slots of its lookup, and so needs no search.
    fn can_keep_slots(&mut self, backing: &Backing<'_>, lookup: &Search, lookups: usize) -> Result<bool> {
        if self.is_captured || self.admission_counts.is_some() || !self.table.is_unchanged_since(lookup) {
            return Ok(false);
        }
        if self.surely_fits(backing, lookups, true) {
            return Ok(true);
        }
        self.wait()?;
        let placed = &self.table.known.placed;
        Ok(!self.is_tight(backing, placed, placed.iter().sum()))
    }

    /// Whether an update may pass a limit, if it creates at most these rows in each class and so many in all.
    fn is_tight(&self, backing: &Backing<'_>, new: &[usize], most_new: usize) -> bool {
        let more: Vec<_> = new.iter().map(|&new| new.min(most_new)).collect();
        most_new as u64 > self.spare_rows(backing) || self.excess(&more).iter().any(|&excess| excess > 0)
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
        let (mut misses, missed) = self.misses(backing.store, &placed.search)?;
        let wanted = if asks_store { missed } else { self.table.known.placed.clone() };
        let slots = self.table.slots.plan.rows();
        self.make_room(backing, &wanted, keyed.capacity)?;
        self.insist_on_room(backing, &wanted)?;
        let fetched = self.fetch_misses(backing, misses.keys())?;
        drop(misses);

        let is_tight = request.is_update && self.is_tight(backing, &wanted, wanted.iter().sum::<usize>() - fetched);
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
        for key in self.table.missed(&placed.search)?.keys() {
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
