//! What a source of rows does for the step.

use crate::{Average, Hold, Slots};
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_tbe_common::{Batch, Plan, Rows, RowsMut, Saved};

/// What a batch's rows are read for.
#[derive(Clone, Copy)]
pub enum Access<'a> {
    /// A lookup that no update follows.
    Lookup,
    /// A forward call. The source may keep the rows at hand until its update.
    Forward,
    /// The gradient of per-sample weights, with what the source has kept from the forward call, if that is known.
    Again(Option<&'a Hold>),
}

/// A forward call's saved lookups, and the gradient of its output.
pub type Backward<'a> = (&'a Saved<'a>, View<'a>);

/// A batch and its rows. Only the step can take them apart, so rows that are reached by address meet no other batch.
pub struct Reading<'a> {
    pub(crate) plan: &'a Plan,
    pub(crate) batch: Batch<'a>,
    pub(crate) rows: Rows<'a>,
    pub(crate) prev_iter: Option<View<'a>>,
}

impl<'a> Reading<'a> {
    /// The plan and the batch may be the source's own, for copies of the rows. Only global decay needs `prev_iter`.
    pub fn new(plan: &'a Plan, batch: Batch<'a>, rows: Rows<'a>, prev_iter: Option<View<'a>>) -> Self {
        Self { plan, batch, rows, prev_iter }
    }
}

/// The rows of an update, and their optimizer state. As for [`Reading`], only the step can take them apart.
pub struct Writing<'a> {
    pub(crate) plan: &'a Plan,
    pub(crate) saved: &'a Saved<'a>,
    pub(crate) rows: RowsMut<'a>,
    pub(crate) slots: Slots<'a>,
    pub(crate) row_ids: Option<View<'a>>,
}

impl<'a> Writing<'a> {
    pub fn new(plan: &'a Plan, saved: &'a Saved<'a>, rows: RowsMut<'a>, slots: Slots<'a>) -> Self {
        Self { plan, saved, rows, slots, row_ids: None }
    }

    /// For copies of some rows: an I64 for each, which its rounding noise depends on instead of its number.
    pub fn with_row_ids(self, row_ids: Option<View<'a>>) -> Self {
        Self { row_ids, ..self }
    }
}

/// A source of rows, borrowed for one lookup.
pub trait ReadRows {
    /// Calls `read` with the current values of the batch's rows. For [`Access::Forward`] it may return a hold on them.
    fn read<T>(
        self,
        context: &Context,
        batch: &Batch<'_>,
        access: Access<'_>,
        read: impl FnOnce(Reading<'_>) -> Result<T>,
    ) -> Result<(T, Option<Hold>)>;
}

/// A source of rows, borrowed for one update.
pub trait WriteRows {
    /// Joins the lookups and gradients of several forward calls, as if they had been one.
    fn merge(&mut self, context: &Context, batches: &[Backward<'_>]) -> Result<(Saved<'static>, Tensor)>;

    /// Runs `average` on all rows, and makes what it leaves there current everywhere. Not every source can.
    fn average(&mut self, _context: &Context, _average: Average<'_>) -> Result<()> {
        Err(Error::bad_argument("optimizer", "`optimizer` averages all rows at once, which these tables cannot do"))
    }

    /// Calls `update` with the current values of the saved rows, and makes what it leaves there current everywhere.
    fn write(self, context: &Context, saved: &Saved<'_>, update: impl FnOnce(Writing<'_>) -> Result<()>) -> Result<()>;
}
