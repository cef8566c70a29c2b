//! Tables behind a cache, as a source of rows for the training step.

use super::{RowCache, Storage};
use fbgemm_core::{Context, Result, Tensor, View};
use fbgemm_tbe_common::{Batch, Plan, Rows, RowsMut, Saved};
use fbgemm_tbe_training::{Access, Backward, Hold, ReadRows, Reading, Slots, WriteRows, Writing};

/// The weights come through the cache. Their optimizer state is reached where it is.
pub struct Cached<'a> {
    cache: &'a mut RowCache,
    storage: Storage<'a>,
    plan: &'a Plan,
    prev_iter: Option<View<'a>>,
    slots: Slots<'a>,
}

impl<'a> Cached<'a> {
    /// For a lookup.
    pub fn reading(cache: &'a mut RowCache, storage: Storage<'a>, plan: &'a Plan, prev_iter: Option<View<'a>>) -> Self {
        Self { cache, storage, plan, prev_iter, slots: Slots::default() }
    }

    /// For an update.
    pub fn writing(cache: &'a mut RowCache, storage: Storage<'a>, plan: &'a Plan, slots: Slots<'a>) -> Self {
        Self { cache, storage, plan, prev_iter: None, slots }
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

    fn write(self, context: &Context, saved: &Saved<'_>, update: impl FnOnce(Writing<'_>) -> Result<()>) -> Result<()> {
        self.cache.update(context, self.storage, self.plan, saved, |addresses, aligned| {
            // SAFETY: as for reading, in sorted order. Rows with different keys have different addresses.
            let rows = unsafe { RowsMut::addressed(addresses, aligned) };
            update(Writing::new(self.plan, saved, rows, self.slots))
        })
    }
}
