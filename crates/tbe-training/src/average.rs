//! The moving average and the ensemble, which work on all rows at once.

use crate::{Backward, Carried, ResidentMut, Step};
use fbgemm_core::{Result, Tensor};
use fbgemm_tbe_common::Plan;
use fbgemm_tbe_training_backward::State;
use fbgemm_tbe_training_backward::internal::{average_if_due, is_average_due};

/// The average of the coming step. Only the device knows whether it is due, so a source runs it at every step.
pub struct Average<'a> {
    pub(crate) step: Step<'a>,
    pub(crate) carried: Carried<'a>,
    /// That of the update which follows at once, if any. A bad one must change nothing.
    pub(crate) backward: Option<Backward<'a>>,
}

impl Average<'_> {
    /// One I32 on the device, which is other than zero if [`Average::run`] would now change the rows.
    pub fn is_due(&mut self, plan: &Plan) -> Result<Tensor> {
        is_average_due(self.step.context, plan, self.step.optimizer, &mut self.carried.progress)
    }

    /// The rows must be current if it is due.
    pub fn run(self, all: ResidentMut<'_>) -> Result<()> {
        let Step { context, optimizer } = self.step;
        if let Some((saved, grad_output)) = self.backward {
            saved.check(context, all.plan, &grad_output)?;
        }
        let state = State::new(all.rows, self.carried.learning_rate).with_slots(all.slots);
        average_if_due(context, all.plan, optimizer, &mut state.with_progress(self.carried.progress))
    }
}
