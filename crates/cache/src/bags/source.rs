//! Tables in a store, as a source of rows for the training step.
//!
//! The step's kernels run on the slots of the hash table in front of the store, as they would on whole tables.

use super::layout::Layout;
use super::next_version;
use crate::distinct::{Distinct, host_context};
use crate::hash::{
    Admission, Backing, Earlier, KeySpace, Keyed, Legacy, Placed, Purpose, Settings, Slots as TierSlots, Tier,
};
use crate::store::Store;
use fbgemm_core::internal::backend::StreamHandle;
use fbgemm_core::{Context, Error, Result, Tensor};
use fbgemm_tbe_common::{Batch, Saved};
use fbgemm_tbe_training::{Access, Backward, Hold, ReadRows, Reading, Slots, WriteRows, Writing};
use fbgemm_tbe_training_backward::Slot;
use std::sync::Arc;

/// The rows of a module, and their optimizer state.
pub(super) struct StoredRows {
    /// It is on the device of the last step, if there has been one. It comes first, because dropping it waits for a GPU.
    pub tier: Option<Tier>,
    pub layout: Layout,
    pub store: Store,
    pub keys: KeySpace,
    /// Changes whenever a row does, unless a graph changes it.
    pub version: u64,
    settings: Settings,
    /// What the last tier has left, until there is a new one.
    legacy: Option<Legacy>,
    /// Tells this module's forward calls from those of others.
    identity: u64,
}

/// The rows of a forward call, or of several that were merged. It is that call's [`Hold`].
pub(super) struct Held {
    module: u64,
    pub keyed: Keyed,
    /// The tier's tick at the last search for them.
    searched: Option<u64>,
    /// Their slots then, unless they were merged.
    placed: Option<Placed>,
    /// The stream in whose order their memory is freed.
    stream: StreamHandle,
}

fn other_module_error() -> Error {
    Error::bad_argument("pending", "`pending` comes from a forward call of another module")
}

impl Held {
    pub fn of(hold: Option<&Hold>) -> Result<&Self> {
        hold.and_then(|hold| hold.downcast_ref()).ok_or_else(other_module_error)
    }

    fn earlier(&self) -> Earlier<'_> {
        Earlier { tick: self.searched, placed: self.placed.as_ref() }
    }
}

impl StoredRows {
    pub fn new(layout: Layout, store: Store, settings: Settings) -> Result<Self> {
        let keys = KeySpace::new(&layout.plan, layout.growing)?;
        let version = next_version();
        Ok(Self { tier: None, layout, store, keys, version, settings, legacy: None, identity: next_version() })
    }

    /// Notes that rows are about to change.
    pub fn touch(&mut self) {
        self.version = next_version();
    }

    /// Runs `body` on the tier, if there is one.
    pub fn if_cached<T>(&mut self, body: impl FnOnce(&mut Tier, &mut Backing<'_>) -> Result<T>) -> Result<Option<T>> {
        let backing = &mut Backing { layout: &self.layout, store: &mut self.store };
        self.tier.as_mut().map(|tier| body(tier, backing)).transpose()
    }

    /// The tier on the context's device. One on another device first gives its rows to the store.
    pub fn tier_on(&mut self, context: &Context) -> Result<(&mut Tier, Backing<'_>)> {
        let mut backing = Backing { layout: &self.layout, store: &mut self.store };
        if let Some(tier) = self.tier.as_mut().filter(|tier| tier.context().device() != context.device()) {
            self.legacy = Some(tier.retire(&mut backing)?);
            self.tier = None;
        }
        let tier = match self.tier.take() {
            Some(tier) => tier,
            None => Tier::new(context, &self.layout, &self.settings, self.legacy.as_ref())?,
        };
        self.legacy = None;
        Ok((self.tier.insert(tier), backing))
    }

    /// The counts of the ids that wait for admission, as a checkpoint has them.
    pub fn sightings(&self) -> Result<Vec<u8>> {
        let of_tier = self.tier.as_ref().map(Tier::admission_counts).transpose()?.flatten();
        let counts = of_tier.as_ref().or_else(|| self.legacy.as_ref()?.counts.as_ref());
        counts.map_or(Ok(Vec::new()), Admission::encode)
    }

    pub fn set_sightings(&mut self, saved: &[u8]) -> Result<()> {
        let Some(counts) = self.settings.admission.decode(saved)? else { return Ok(()) };
        match &mut self.tier {
            Some(tier) => tier.set_admission_counts(&counts)?,
            None => self.legacy.get_or_insert_default().counts = Some(counts),
        }
        Ok(())
    }

    pub fn prefetch_into_ram(&mut self, context: &Context, batch: &Batch<'_>) -> Result<()> {
        self.store.check_process()?;
        let distinct = Distinct::new(context, &self.layout.plan, batch, self.layout.growing)?;
        for (table, ids) in distinct.ids.iter().enumerate() {
            self.store.read(&host_context(context), table, ids, &|_, _, _| {}, |_, _| {})?;
        }
        Ok(())
    }

    /// The hold of a forward call that has just read its rows.
    pub fn hold(&self, context: &Context, keyed: Keyed, placed: Option<Placed>) -> Hold {
        let searched = self.tier.as_ref().map(Tier::tick);
        Arc::new(Held { module: self.identity, keyed, searched, placed, stream: context.stream() })
    }

    pub fn own<'a>(&self, hold: Option<&'a Hold>) -> Result<&'a Held> {
        Some(Held::of(hold)?).filter(|held| held.module == self.identity).ok_or_else(other_module_error)
    }

    /// After work on these holds. Their memory may be freed at once, so other streams than its own must be done with it.
    pub fn release<'a>(&self, context: &Context, mut holds: impl Iterator<Item = Option<&'a Hold>>) -> Result<()> {
        let is_foreign = |hold| Held::of(hold).is_ok_and(|held| held.stream != context.stream());
        match &self.tier {
            // A graph keeps its memory.
            Some(tier) if holds.any(is_foreign) && tier.check_can_wait().is_ok() => tier.counters().map(drop),
            _ => Ok(()),
        }
    }
}

/// The rows of one batch, whose keys have been found.
pub(super) struct BatchRows<'a> {
    rows: &'a mut StoredRows,
    keyed: &'a Keyed,
    purpose: Purpose,
    earlier: Earlier<'a>,
    /// Their slots, once they have been read.
    pub placed: Option<Placed>,
}

impl<'a> BatchRows<'a> {
    pub fn new(rows: &'a mut StoredRows, keyed: &'a Keyed, purpose: Purpose) -> Self {
        Self { rows, keyed, purpose, earlier: Earlier::default(), placed: None }
    }

    pub fn of_held(rows: &'a mut StoredRows, held: &'a Held) -> Self {
        Self { earlier: held.earlier(), ..Self::new(rows, &held.keyed, Purpose::Revisit) }
    }
}

impl ReadRows for &mut BatchRows<'_> {
    /// Only the batch's weights count.
    fn read<T>(
        self,
        context: &Context,
        batch: &Batch<'_>,
        _: Access<'_>,
        read: impl FnOnce(Reading<'_>) -> Result<T>,
    ) -> Result<(T, Option<Hold>)> {
        let (tier, mut backing) = self.rows.tier_on(context)?;
        // SAFETY: a hold has only what was made for its own keys, which are ranked.
        let placed = self.placed.insert(unsafe { tier.place(&mut backing, self.keyed, self.purpose, self.earlier)? });
        // SAFETY: the tier has checked the keys' device, and written a target for each.
        let indices = unsafe { self.keyed.indices(context, placed.targets())? };
        let TierSlots { plan, parts, .. } = &*tier.slots();
        let prev_iter = backing.layout.parts.iter().position(|part| part.slot == Some(Slot::PrevIter));
        let batch = self.keyed.batch_with(&indices, batch.weights())?;
        let reading = Reading::new(plan, batch, (&parts[0]).into(), prev_iter.map(|part| parts[part].view()));
        Ok((read(reading)?, None))
    }
}

impl WriteRows for &mut StoredRows {
    fn merge(&mut self, context: &Context, batches: &[Backward<'_>]) -> Result<(Saved<'static>, Tensor)> {
        let calls = batches.iter().map(|(saved, _)| self.own(saved.hold())).collect::<Result<Vec<_>>>()?;
        let searched = calls.iter().map(|call| call.searched).min().flatten();
        let calls: Vec<_> = calls.iter().map(|call| &call.keyed).collect();
        let (keyed, saved, gradient) = self.keys.merge(context, &calls, batches)?;
        let held = Held { module: self.identity, keyed, searched, placed: None, stream: context.stream() };
        Ok((saved.with_hold(Some(Arc::new(held))), gradient))
    }

    fn write(self, context: &Context, saved: &Saved<'_>, update: impl FnOnce(Writing<'_>) -> Result<()>) -> Result<()> {
        let held = self.own(saved.hold())?;
        let keyed = &held.keyed;
        saved.check_origin(context, &keyed.plan)?;
        let (tier, mut backing) = self.tier_on(context)?;
        // SAFETY: a hold has only what was made for its own keys, which are ranked.
        let placed = unsafe { tier.place(&mut backing, keyed, Purpose::Update, held.earlier())? };
        let TierSlots { plan, parts, row_ids, max_counter, .. } = tier.slots();
        // SAFETY: the tier has checked the keys' device, and written a target for each.
        let in_slots = unsafe { keyed.renumber(context, saved, plan, placed.targets(), placed.refused())? };

        let (weights, states) = parts.split_at_mut(1);
        let mut slots = Slots::default();
        slots.set(Slot::MaxCounter, max_counter);
        for (slot, values) in backing.layout.parts.iter().filter_map(|part| part.slot).zip(states) {
            slots.set(slot, values);
        }
        let writing = Writing::new(plan, &in_slots, (&mut weights[0]).into(), slots);
        update(writing.with_row_ids(row_ids.as_ref().map(Tensor::view)))?;
        // SAFETY: the rows were placed above, and the hold still has their keys.
        let result = unsafe { tier.commit(&mut backing, placed, keyed.capacity) };
        self.touch();
        result
    }
}
