//! The source of rows that kernels reach where they are.

use crate::{Access, Average, Backward, Hold, ReadRows, Reading, Slots, WriteRows, Writing};
use fbgemm_core::{Context, Result, Tensor, View};
use fbgemm_tbe_common::{Batch, Plan, Rows, RowsMut, Saved};

/// Whole tables on the context's device, for a lookup.
pub struct Resident<'a> {
    pub plan: &'a Plan,
    pub rows: Rows<'a>,
    pub prev_iter: Option<View<'a>>,
}

/// The same for an update.
pub struct ResidentMut<'a> {
    pub plan: &'a Plan,
    pub rows: RowsMut<'a>,
    pub slots: Slots<'a>,
}

impl ReadRows for Resident<'_> {
    fn read<T>(
        self,
        _: &Context,
        batch: &Batch<'_>,
        _: Access<'_>,
        read: impl FnOnce(Reading<'_>) -> Result<T>,
    ) -> Result<(T, Option<Hold>)> {
        Ok((read(Reading::new(self.plan, *batch, self.rows, self.prev_iter))?, None))
    }
}

impl WriteRows for ResidentMut<'_> {
    fn merge(&mut self, context: &Context, batches: &[Backward<'_>]) -> Result<(Saved<'static>, Tensor)> {
        Saved::merge(context, self.plan, batches)
    }

    fn average(&mut self, _: &Context, average: Average<'_>) -> Result<()> {
        average.run(ResidentMut { plan: self.plan, rows: self.rows.reborrow(), slots: self.slots.reborrow() })
    }

    fn write(self, _: &Context, saved: &Saved<'_>, update: impl FnOnce(Writing<'_>) -> Result<()>) -> Result<()> {
        update(Writing::new(self.plan, saved, self.rows, self.slots))
    }
}
