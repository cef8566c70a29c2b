//! Tables behind a cache, as a source of rows for the training step.

use super::rewrite::Rewrite;
use super::{RowCache, Storage};
use fbgemm_core::{Context, Result, Tensor, View};
use fbgemm_tbe_common::internal::Placement;
use fbgemm_tbe_common::{Batch, Plan, Rows, RowsMut, Saved};
use fbgemm_tbe_training::{Access, Average, Backward, Hold, ReadRows, Reading, ResidentMut, Slots, WriteRows, Writing};

/// The weights come through the cache. Their optimizer state is reached where it is.
pub struct Cached<'a> {
    cache: &'a mut RowCache,
    storage: Storage<'a>,
    plan: &'a Plan,
    prev_iter: Option<View<'a>>,
    slots: Slots<'a>,
    placement: Option<&'a Placement>,
}

impl<'a> Cached<'a> {
    /// For a lookup.
    pub fn reading(cache: &'a mut RowCache, storage: Storage<'a>, plan: &'a Plan, prev_iter: Option<View<'a>>) -> Self {
        Self { cache, storage, plan, prev_iter, slots: Slots::default(), placement: None }
    }

    /// For an update.
    pub fn writing(cache: &'a mut RowCache, storage: Storage<'a>, plan: &'a Plan, slots: Slots<'a>) -> Self {
        Self { cache, storage, plan, prev_iter: None, slots, placement: None }
    }

    /// Says which tables are in host memory, the second buffer, if not all are. Only an average needs that.
    pub fn with_placement(self, placement: Option<&'a Placement>) -> Self {
        Self { placement, ..self }
    }
}

/// An average of the tables under a cache.
struct CachedAverage<'a, 'b> {
    average: Average<'b>,
    plan: &'a Plan,
    slots: Slots<'a>,
    placement: Option<&'a Placement>,
}

impl Rewrite for CachedAverage<'_, '_> {
    fn condition(&mut self) -> Result<Tensor> {
        self.average.is_due(self.plan)
    }

    fn run(self, storage: Storage<'_>) -> Result<()> {
        let rows = match self.placement {
            Some(placement) => RowsMut::split([storage.device, storage.host], placement),
            None => storage.host.into(),
        };
        self.average.run(ResidentMut { plan: self.plan, rows, slots: self.slots })
    }
}

impl ReadRows for Cached<'_> {
    fn read<T>(
        self,
        context: &Context,
        batch: &Batch<'_>,
        access: Access<'_>,
        read: impl FnOnce(Reading<'_>) -> Result<T>,
    ) -> Result<(T, Option<Hold>)> {
        self.cache.check_plan(self.plan, true)?;
        self.cache.read(context, self.storage, self.plan, batch, access, |addresses, aligned| {
            // SAFETY: the addresses follow the bounds rules, and are of this batch's rows, which have the plan's sizes.
            let rows = unsafe { Rows::addressed(addresses, aligned) };
            read(Reading::new(self.plan, *batch, rows, self.prev_iter))
        })
    }
}

impl WriteRows for Cached<'_> {
    fn merge(&mut self, context: &Context, batches: &[Backward<'_>]) -> Result<(Saved<'static>, Tensor)> {
        Saved::merge(context, self.plan, batches)
    }

    fn average(&mut self, context: &Context, average: Average<'_>) -> Result<()> {
        self.cache.check_plan(self.plan, true)?;
        let work = CachedAverage { average, plan: self.plan, slots: self.slots.reborrow(), placement: self.placement };
        self.cache.rewrite(context, self.storage.reborrow(), work)
    }

    fn write(self, context: &Context, saved: &Saved<'_>, update: impl FnOnce(Writing<'_>) -> Result<()>) -> Result<()> {
        self.cache.update(context, self.storage, self.plan, saved, |addresses, aligned| {
            // SAFETY: as for reading, in sorted order. Rows with different keys have different addresses.
            let rows = unsafe { RowsMut::addressed(addresses, aligned) };
            update(Writing::new(self.plan, saved, rows, self.slots))
        })
    }
}
