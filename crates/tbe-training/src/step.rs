//! The step.
//!
//! Only an update counts as a step, and its own kernels count it. A forward call changes nothing, so it may be
//! repeated, dropped or fail. The one exception is a moving average or an ensemble's, which a forward call must see: it
//! is marked as done, so that it happens once for each step, whoever comes first.

use crate::{Access, Average, Backward, Hold, Progress, ReadRows, Reading, Upcoming, WriteRows};
use fbgemm_core::internal::Operator;
use fbgemm_core::{Context, Error, Result, Tensor, View, ViewMut};
use fbgemm_tbe_common::{Batch, Saved};
use fbgemm_tbe_training_backward::internal::{compile_update_beside, decayed_weights_before, search_counts_if_due};
use fbgemm_tbe_training_backward::{Optimizer, State, WeightsOptions, backward, sample_weights_gradient};
use fbgemm_tbe_training_forward::{Options, forward, lookup};

/// What an update needs beside the rows and their state. All of it is on the context's device.
pub struct Carried<'a> {
    /// One F32.
    pub learning_rate: View<'a>,
    pub progress: Progress<'a>,
}

/// An optimizer's step on a device.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub context: &'a Context,
    pub optimizer: &'a Optimizer,
}

impl Step<'_> {
    /// Looks up a batch that no update follows. With `upcoming`, rows are read with the decay that they have missed.
    pub fn lookup(
        self,
        rows: impl ReadRows,
        batch: &Batch<'_>,
        upcoming: Option<Upcoming<'_>>,
        warning: Option<ViewMut<'_>>,
    ) -> Result<Tensor> {
        let (output, _) = rows.read(self.context, batch, Access::Lookup, |reading| {
            let decayed = self.decayed(&reading, &reading.batch, upcoming)?;
            lookup(self.context, reading.plan, reading.rows, &reading.batch, options(&decayed, warning))
        })?;
        Ok(output)
    }

    /// As [`Step::lookup`], and also returns what [`Step::update`] needs.
    pub fn forward(
        self,
        rows: impl ReadRows,
        batch: &Batch<'_>,
        upcoming: Option<Upcoming<'_>>,
        warning: Option<ViewMut<'_>>,
    ) -> Result<(Tensor, Saved<'static>)> {
        let ((output, saved), hold) = rows.read(self.context, batch, Access::Forward, |reading| {
            let decayed = self.decayed(&reading, &reading.batch, upcoming)?;
            compile_update_beside(self.context, reading.plan, self.optimizer, reading.rows, || {
                forward(self.context, reading.plan, reading.rows, &reading.batch, options(&decayed, warning))
            })
        })?;
        Ok((output, saved.with_hold(hold)))
    }

    /// The gradient of the batch's per-sample weights, from the rows as they are. `features` has an integer for each
    /// feature, which is zero if its weights need none.
    pub fn sample_weights_gradient(
        self,
        rows: impl ReadRows,
        batch: &Batch<'_>,
        hold: Option<&Hold>,
        upcoming: Option<Upcoming<'_>>,
        grad_output: View<'_>,
        features: Option<View<'_>>,
    ) -> Result<Tensor> {
        let mut options = WeightsOptions::new().with_max_gradient(self.optimizer.max_gradient);
        if let Some(features) = features {
            options = options.with_features(features);
        }
        let (gradient, _) = rows.read(self.context, batch, Access::Again(hold), |reading| {
            let Reading { plan, batch, rows, .. } = reading;
            let gradient = sample_weights_gradient(self.context, plan, rows, &batch, grad_output, options)?;
            let decayed = self.decayed(&reading, &batch.with_weights(&gradient), upcoming)?;
            Ok(decayed.unwrap_or(gradient))
        })?;
        Ok(gradient)
    }

    /// Does the moving average or the ensemble's work of the coming step, if the optimizer has either and it is due.
    /// Call it before that step's forward call.
    pub fn average(self, mut rows: impl WriteRows, carried: Carried<'_>) -> Result<()> {
        if !self.optimizer.averages() {
            return Ok(());
        }
        Operator::run(self.context, "tbe_forward", |_| {
            rows.average(self.context, Average { step: self, carried, backward: None })
        })
    }

    /// Makes one step from these forward calls and their gradients. If it fails, later training is as without it.
    pub fn update(self, mut rows: impl WriteRows, mut carried: Carried<'_>, batches: &[Backward<'_>]) -> Result<()> {
        let Self { context, optimizer } = self;
        Operator::run(context, "tbe_backward", |_| {
            let merged_saved;
            let merged_gradient;
            let (saved, grad_output) = match batches {
                [] => return Err(Error::bad_argument("batches", "`batches` is empty")),
                [only] => *only,
                _ => {
                    (merged_saved, merged_gradient) = rows.merge(context, batches)?;
                    (&merged_saved, merged_gradient.view())
                }
            };
            if optimizer.averages() {
                let carried = Carried { learning_rate: carried.learning_rate, progress: carried.progress.reborrow() };
                rows.average(context, Average { step: self, carried, backward: Some((saved, grad_output)) })?;
            }
            rows.write(context, saved, |writing| {
                let plan = writing.plan;
                let saved = writing.saved;
                saved.check(context, plan, &grad_output)?;
                let state = State::new(writing.rows, carried.learning_rate).with_slots(writing.slots);
                let mut state = state.with_row_ids(writing.row_ids).with_progress(carried.progress);
                search_counts_if_due(context, plan, optimizer, &mut state, saved.layout().lookups)?;
                backward(context, plan, optimizer, state, saved, grad_output)
            })
        })
    }

    /// The batch's weights times the decay that their rows have missed, if the optimizer keeps track of that.
    fn decayed(
        self,
        reading: &Reading<'_>,
        batch: &Batch<'_>,
        upcoming: Option<Upcoming<'_>>,
    ) -> Result<Option<Tensor>> {
        let Some(upcoming) = self.optimizer.global_decay.and(upcoming) else { return Ok(None) };
        let prev_iter = reading
            .prev_iter
            .ok_or_else(|| Error::bad_argument("prev_iter", "`prev_iter` is missing, and global decay needs it"))?;
        decayed_weights_before(self.context, reading.plan, self.optimizer, batch, prev_iter, upcoming).map(Some)
    }
}

fn options<'a>(decayed: &'a Option<Tensor>, warning: Option<ViewMut<'a>>) -> Options<'a> {
    let mut options = Options::new();
    if let Some(weights) = decayed {
        options = options.with_read_weights(weights);
    }
    if let Some(count) = warning {
        options = options.with_warning(count);
    }
    options
}
