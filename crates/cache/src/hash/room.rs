//! Finding slots for a batch: by growing within the budget, by moving cold rows to the store, or by passing the budget.

use super::{Backing, Tier};
use fbgemm_core::{Device, Error, ErrorKind, Result};

/// An eviction frees at least one slot in this many, since the index is made anew after each.
const EVICTED_SHARE: usize = 16;
/// The rows of the calls in this many ticks are spared while prefetches come: one, a forward call and an update.
const PIPELINE_TICKS: u32 = 3;
/// A GPU's table grows until this many batches of new ids fit, so that the host can run ahead.
const BATCHES_AHEAD: usize = 3;

impl Tier {
    /// Grows each class toward this many slots, as far as the budget and the device allow.
    pub(super) fn grow_within_budget(&mut self, backing: &Backing<'_>, wanted: &[usize]) -> Result<()> {
        let old = self.table.capacities();
        let mut new = old.clone();
        for (class, &wanted) in wanted.iter().enumerate().filter(|&(class, &wanted)| wanted > old[class]) {
            new[class] = wanted.max(2 * old[class]).min(self.budget.allowed(class, &new)).max(old[class]);
        }
        // A graph has the addresses.
        if new == old || self.is_captured {
            return Ok(());
        }
        match self.table.grow(backing.layout, &self.budget, &new) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                for (class, (old, new)) in self.budget.classes.iter_mut().zip(old.into_iter().zip(new)) {
                    class.ceiling = if new > old { old } else { class.ceiling };
                }
                Ok(())
            }
            result => result,
        }
    }

    /// Tries to have this many free slots in each class, for a batch of so many lookups. The counters must be current.
    pub(super) fn make_room(&mut self, backing: &mut Backing<'_>, wanted: &[usize], lookups: usize) -> Result<()> {
        let ahead = if self.table.context.device() == Device::Cpu { 0 } else { BATCHES_AHEAD * lookups };
        let with_room: Vec<_> =
            self.table.known.used.iter().zip(wanted).map(|(used, new)| used + new + ahead).collect();
        self.grow_within_budget(backing, &with_room)?;

        let is_pipelined = self.last_prefetch.is_some_and(|tick| self.tick - tick <= PIPELINE_TICKS.into());
        for (class, capacity) in self.table.capacities().into_iter().enumerate() {
            let shortage = wanted[class].saturating_sub(self.table.room(class));
            if shortage > 0 {
                let min_age = if is_pipelined { PIPELINE_TICKS } else { 1 };
                self.evict(backing, class, shortage.max(capacity / EVICTED_SHARE), min_age)?;
            }
        }
        Ok(())
    }

    /// After [`Tier::make_room`], makes sure of those slots. A batch with more rows than the budget gets them all the same.
    pub(super) fn insist_on_room(&mut self, backing: &mut Backing<'_>, wanted: &[usize]) -> Result<()> {
        let old = self.table.capacities();
        let mut new = old.clone();
        for (class, &wanted) in wanted.iter().enumerate() {
            self.evict(backing, class, wanted.saturating_sub(self.table.room(class)), 1)?;
            let needed = self.table.known.used[class] + wanted;
            if needed > old[class] {
                new[class] = (needed + needed / 8).min(self.budget.classes[class].max_rows).max(needed);
            }
        }
        if new == old {
            return Ok(());
        }
        if self.is_captured {
            let slots = old.iter().sum::<usize>();
            let message =
                format_args!("the batch's rows do not fit the cache of {slots} rows that a graph has captured");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        self.table.grow(backing.layout, &self.budget, &new)
    }

    /// How many rows each class has beyond its budget, if it had these more.
    pub(super) fn excess(&self, more: &[usize]) -> Vec<usize> {
        let capacities = self.table.capacities();
        let rows = self.table.known.used.iter().zip(more).map(|(used, more)| used + more);
        rows.enumerate().map(|(class, rows)| rows.saturating_sub(self.budget.allowed(class, &capacities))).collect()
    }
}
