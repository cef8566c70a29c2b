//! The module that owns its tables.

use super::host::{self, Cache, Cached};
use super::ops::{self, Options, Rows, RowsMut, State};
use super::{Batch, Optimizer, Plan, Saved, Slot};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, Result, Tensor, View, ViewMut};
use std::any::Any;
use std::sync::Arc;

/// Trainable embedding tables with their optimizer, on one device. The [crate's tour](crate) has an example.
#[derive(Debug)]
pub struct EmbeddingBags {
    /// It comes first, because dropping it waits for the GPU.
    pub(super) cache: Option<Cache>,
    pub(super) context: Context,
    pub(super) plan: Plan,
    pub(super) optimizer: Optimizer,
    pub(super) tables: Tensor,
    pub(super) slots: Vec<(Slot, Tensor)>,
    pub(super) learning_rate: Tensor,
    pub(super) step: Tensor,
    pub(super) rounding: Tensor,
}

/// Borrows the fields that an update needs, and leaves the others free.
macro_rules! state {
    ($bags:ident, $rows:expr) => {{
        let state = State::new($rows, &$bags.learning_rate).with_rounding(&mut $bags.rounding);
        $bags.slots.iter_mut().fold(state, |state, (slot, values)| state.with_slot(*slot, values))
    }};
}

impl EmbeddingBags {
    pub(super) fn zeros(
        context: &Context,
        plan: Plan,
        optimizer: Optimizer,
        cache: Option<host::Options>,
    ) -> Result<Self> {
        optimizer.check()?;
        if cache.is_some() && optimizer.moving_average.is_some() {
            return Err(Error::invalid("optimizer", "without a moving average for tables in host memory", "with one"));
        }
        let (cache, in_host) = cache.map(|options| Cache::new(context, &plan, options)).transpose()?.unzip();
        let large = in_host.as_ref().unwrap_or(context);
        let slot = |&slot: &Slot| {
            let len = optimizer.slot_len(slot, &plan)?;
            Some(if len > plan.rows() { large } else { context }.zeros(DType::F32, &[len]).map(|values| (slot, values)))
        };
        let bags = Self {
            cache,
            context: context.clone(),
            tables: large.zeros(plan.table_dtype(), &[plan.elements()])?,
            slots: Slot::ALL.iter().filter_map(slot).collect::<Result<_>>()?,
            learning_rate: context.zeros(DType::F32, &[1])?,
            step: context.zeros(DType::I64, &[1])?,
            rounding: context.zeros(DType::I64, &[2])?,
            plan,
            optimizer,
        };
        bags.cached().iter().try_for_each(Cached::clear).map(|()| bags)
    }

    pub(super) fn cached(&self) -> Option<Cached<'_>> {
        self.cache.as_ref().map(|cache| Cached {
            cache,
            context: &self.context,
            plan: &self.plan,
            tables: &self.tables,
        })
    }

    /// Makes the tables current, if there is a cache.
    pub(super) fn flush(&self) -> Result<()> {
        self.cached().iter().try_for_each(Cached::flush)
    }

    /// `read` uses the rows with the module's plan and this batch. A cache's hold on them comes with the result.
    fn read<T>(
        &self,
        batch: &Batch<'_>,
        read: impl FnOnce(Rows<'_>) -> Result<T>,
    ) -> Result<(T, Option<Arc<dyn Any + Send + Sync>>)> {
        match self.cached() {
            // SAFETY: every caller in this file does as said above.
            Some(cached) => unsafe { cached.read(batch, read) }.map(|(result, held)| (result, Some(held))),
            None => read((&self.tables).into()).map(|result| (result, None)),
        }
    }

    /// Looks up a batch without training: see [`ops::lookup`]. The step does not advance.
    pub fn lookup(&self, batch: &Batch<'_>) -> Result<Tensor> {
        Ok(self.read(batch, |rows| ops::lookup(&self.context, &self.plan, rows, batch, Options::new()))?.0)
    }

    /// Looks up a batch for training, and returns the output with what [`EmbeddingBags::backward`] needs.
    pub fn forward(&mut self, batch: &Batch<'_>) -> Result<(Tensor, Saved<'static>)> {
        if self.optimizer.uses_step() {
            ops::advance(
                &self.context,
                &self.plan,
                &self.optimizer,
                state!(self, &mut self.tables),
                &mut self.step,
                true,
            )?;
        }
        self.forward_again(batch)
    }

    /// As [`EmbeddingBags::forward`] without advancing the step, for the later batches of an accumulated update.
    pub fn forward_again(&self, batch: &Batch<'_>) -> Result<(Tensor, Saved<'static>)> {
        let (decayed, options) = (self.decayed_weights(batch)?, Options::new().with_step(&self.step));
        let options = if let Some(weights) = &decayed { options.with_read_weights(weights) } else { options };
        let ((output, mut saved), held) =
            self.read(batch, |rows| ops::forward(&self.context, &self.plan, rows, batch, options))?;
        saved.attach(held);
        Ok((output, saved))
    }

    /// Updates the rows of a forward call from the gradient of its output: see [`ops::backward`].
    pub fn backward<'a>(&mut self, saved: &Saved<'_>, grad_output: impl Into<View<'a>>) -> Result<()> {
        let (context, plan, optimizer) = (&self.context, &self.plan, &self.optimizer);
        let update =
            |rows: RowsMut<'_>| ops::backward(context, plan, optimizer, state!(self, rows), saved, grad_output);
        match &self.cache {
            // SAFETY: the rows are used with this plan and `saved`, and the module is borrowed exclusively.
            Some(cache) => unsafe { Cached { cache, context, plan, tables: &self.tables }.update(saved, update) },
            None => update((&mut self.tables).into()),
        }
    }

    /// One update from several forward calls and their gradients.
    pub fn backward_accumulated(&mut self, batches: &[(&Saved<'_>, View<'_>)]) -> Result<()> {
        let (saved, gradient) =
            validate::operator("tbe_backward", || Saved::merge(&self.context, &self.plan, batches))?;
        self.backward(&saved, &gradient)
    }

    /// The gradient of the batch's per-sample weights. Call it before [`EmbeddingBags::backward`] changes the rows.
    pub fn sample_weights_gradient<'a>(&self, batch: &Batch<'_>, grad_output: impl Into<View<'a>>) -> Result<Tensor> {
        self.features_weights_gradient(batch, grad_output.into(), None)
    }

    fn decayed_weights(&self, batch: &Batch<'_>) -> Result<Option<Tensor>> {
        let (rate, step) = (self.learning_rate.view(), self.step.view());
        let prev_iter = self.optimizer.global_decay.and_then(|_| self.state(Slot::PrevIter));
        prev_iter
            .map(|last| ops::decayed_weights(&self.context, &self.plan, &self.optimizer, batch, last, rate, step))
            .transpose()
    }

    /// Sets the learning rate of later updates.
    pub fn set_learning_rate(&mut self, learning_rate: f32) -> Result<()> {
        if !learning_rate.is_finite() {
            return Err(Error::invalid("learning_rate", "finite", learning_rate).during("EmbeddingBags"));
        }
        self.context.copy_into(&[learning_rate], &mut self.learning_rate)
    }

    /// One table, as `[rows, dim]`.
    pub fn table(&self, table: usize) -> Result<View<'_>> {
        let (start, shape) = self.place(table)?;
        self.flush()?;
        self.tables.view().narrow(0, start, shape[0] * shape[1])?.reshape(&shape)
    }

    /// One table for writing, as with [`Context::copy_into`].
    pub fn table_mut(&mut self, table: usize) -> Result<ViewMut<'_>> {
        let (start, shape) = self.place(table)?;
        self.cached().iter().try_for_each(|cached| cached.flush().and_then(|()| cached.clear()))?;
        self.tables.view_mut().slice(start, shape[0] * shape[1])?.reshape(&shape)
    }

    fn place(&self, table: usize) -> Result<(usize, [usize; 2])> {
        let missing = || {
            Error::invalid("table", format_args!("below {}", self.plan.tables().len()), table).during("EmbeddingBags")
        };
        let start = self.plan.element_range(table).ok_or_else(missing)?.start;
        Ok((start, [self.plan.tables()[table].rows, self.plan.tables()[table].dim]))
    }

    /// One slot of the optimizer's state, for all tables, if the optimizer has it.
    pub fn state(&self, slot: Slot) -> Option<View<'_>> {
        self.slots.iter().find(|(own, _)| *own == slot).map(|(_, values)| values.view())
    }

    /// The tables' shapes, types and modes.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The optimizer's settings.
    pub fn optimizer(&self) -> &Optimizer {
        &self.optimizer
    }

    /// The context that the module runs in.
    pub fn context(&self) -> &Context {
        &self.context
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl EmbeddingBags {
    /// With an integer for each feature, which is zero if its weights need no gradient.
    pub fn features_weights_gradient(
        &self,
        batch: &Batch<'_>,
        grad_output: View<'_>,
        features: Option<View<'_>>,
    ) -> Result<Tensor> {
        let options = ops::WeightsOptions::new().with_max_gradient(self.optimizer.max_gradient);
        let options = features.into_iter().fold(options, ops::WeightsOptions::with_features);
        // Reading the rows at home takes no prefetched batch's turn.
        self.flush()?;
        let gradient =
            ops::sample_weights_gradient(&self.context, &self.plan, &self.tables, batch, grad_output, options)?;
        Ok(self.decayed_weights(&batch.with_weights(&gradient))?.unwrap_or(gradient))
    }
}
