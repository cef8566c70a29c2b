//! The module that owns its tables.

#[cfg(all(feature = "cache", feature = "gpu"))]
use super::host::Cache;
use super::{Batch, Optimizer, Plan, Saved, Slot};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, Error, Result, Tensor, View, ViewMut};
use fbgemm_tbe_common::internal::table_types::row_len;
use fbgemm_tbe_training::{
    Access, Counts, Extent, Hold, ReadRows, Reading, Resident, ResidentMut, Slots, Step, Training,
};

const NAME: &str = "EmbeddingBags";

/// Where a module's tables are to be.
#[derive(Clone, Copy, Debug)]
pub(super) enum Location {
    Device,
    #[cfg(all(feature = "cache", feature = "gpu"))]
    Host(fbgemm_cache::GpuCache),
}

/// Trainable embedding tables with their optimizer, on one device. The [crate's tour](crate) has an example.
///
/// Only an update counts as a step, so a forward call may be dropped or repeated.
#[derive(Debug)]
#[doc(alias("TBE", "SplitTableBatchedEmbeddingBagsCodegen"))]
pub struct EmbeddingBags {
    /// It comes first, because dropping it waits for the GPU.
    #[cfg(all(feature = "cache", feature = "gpu"))]
    pub(super) cache: Option<Cache>,
    pub(super) context: Context,
    pub(super) plan: Plan,
    pub(super) optimizer: Optimizer,
    pub(super) tables: Tensor,
    pub(super) slots: Vec<SlotTensor>,
    pub(super) training: Training,
}

/// One slot of the optimizer's state, for all tables.
#[derive(Debug)]
pub(super) struct SlotTensor {
    slot: Slot,
    pub(super) values: Tensor,
}

/// A module's rows, through its cache if it has one.
struct Source<'a>(&'a EmbeddingBags);

impl ReadRows for Source<'_> {
    fn read<T>(
        self,
        context: &Context,
        batch: &Batch<'_>,
        access: Access<'_>,
        read: impl FnOnce(Reading<'_>) -> Result<T>,
    ) -> Result<(T, Option<Hold>)> {
        let Self(bags) = self;
        let prev_iter = bags.state(Slot::PrevIter);
        #[cfg(all(feature = "cache", feature = "gpu"))]
        if let Some(cache) = &bags.cache {
            return cache.reading(&bags.tables, &bags.plan, prev_iter, |rows| rows.read(context, batch, access, read));
        }
        Resident { plan: &bags.plan, rows: (&bags.tables).into(), prev_iter }.read(context, batch, access, read)
    }
}

fn borrow_slots(owned: &mut [SlotTensor]) -> Slots<'_> {
    let mut slots = Slots::default();
    for SlotTensor { slot, values } in owned {
        slots.set(*slot, values);
    }
    slots
}

impl EmbeddingBags {
    pub(super) fn zeros(context: &Context, plan: Plan, optimizer: Optimizer, location: Location) -> Result<Self> {
        Training::check_optimizer(&optimizer)?;
        #[cfg(all(feature = "cache", feature = "gpu"))]
        let mut cache = None;
        // What allocates the tables, and the state that is as large.
        let large = match location {
            Location::Device => context.clone(),
            #[cfg(all(feature = "cache", feature = "gpu"))]
            Location::Host(options) => {
                cache = Some(Cache::new(context, &plan, options)?);
                Cache::host_context(context)?
            }
        };
        let mut slots = Vec::new();
        for (slot, extent) in optimizer.slots() {
            let allocator = if extent == Extent::Element { &large } else { context };
            let values =
                allocator.zeros(optimizer.slot_dtype(slot), &[optimizer.slot_len(slot, &plan).unwrap_or(0)])?;
            slots.push(SlotTensor { slot, values });
        }
        Ok(Self {
            #[cfg(all(feature = "cache", feature = "gpu"))]
            cache,
            context: context.clone(),
            tables: large.zeros(plan.table_dtype(), &[plan.elements()])?,
            slots,
            training: Training::new(context, 0.0, Counts::default())?,
            plan,
            optimizer,
        })
    }

    fn step(&self) -> Step<'_> {
        Step { context: &self.context, optimizer: &self.optimizer }
    }

    /// Makes the tables current, if there is a cache.
    pub(super) fn flush(&self) -> Result<()> {
        #[cfg(all(feature = "cache", feature = "gpu"))]
        if let Some(cache) = &self.cache {
            cache.with(&self.tables, |cache, storage| cache.flush(&self.context, storage))?;
        }
        Ok(())
    }

    /// Looks up a batch without training: see [`ops::lookup`](super::ops::lookup).
    pub fn lookup(&self, batch: &Batch<'_>) -> Result<Tensor> {
        self.step().lookup(Source(self), batch, None, None)
    }

    /// Looks up a batch for training, and returns the output with what [`EmbeddingBags::backward`] needs.
    ///
    /// If the optimizer has a moving average or an ensemble that is due at the coming step, that is done first, once.
    pub fn forward(&mut self, batch: &Batch<'_>) -> Result<(Tensor, Saved<'static>)> {
        self.average()?;
        self.forward_again(batch)
    }

    fn average(&mut self) -> Result<()> {
        let step = Step { context: &self.context, optimizer: &self.optimizer };
        let carried = self.training.carried()?;
        let slots = borrow_slots(&mut self.slots);
        #[cfg(all(feature = "cache", feature = "gpu"))]
        if let Some(cache) = &self.cache {
            return cache.writing(&mut self.tables, &self.plan, slots, |rows| step.average(rows, carried));
        }
        step.average(ResidentMut { plan: &self.plan, rows: (&mut self.tables).into(), slots }, carried)
    }

    /// As [`EmbeddingBags::forward`] through a shared borrow, which leaves an average that is due to the update.
    /// It suits the later batches of an accumulated update.
    pub fn forward_again(&self, batch: &Batch<'_>) -> Result<(Tensor, Saved<'static>)> {
        self.step().forward(Source(self), batch, Some(self.training.upcoming()), None)
    }

    /// Updates the rows of a forward call from the gradient of its output: see [`ops::backward`](super::ops::backward).
    pub fn backward<'a>(&mut self, saved: &Saved<'_>, grad_output: impl Into<View<'a>>) -> Result<()> {
        self.backward_accumulated(&[(saved, grad_output.into())])
    }

    /// One update from several forward calls and their gradients.
    pub fn backward_accumulated(&mut self, batches: &[(&Saved<'_>, View<'_>)]) -> Result<()> {
        let step = Step { context: &self.context, optimizer: &self.optimizer };
        let carried = self.training.carried()?;
        let slots = borrow_slots(&mut self.slots);
        #[cfg(all(feature = "cache", feature = "gpu"))]
        if let Some(cache) = &self.cache {
            return cache.writing(&mut self.tables, &self.plan, slots, |rows| step.update(rows, carried, batches));
        }
        step.update(ResidentMut { plan: &self.plan, rows: (&mut self.tables).into(), slots }, carried, batches)
    }

    /// The gradient of the batch's per-sample weights. Call it before [`EmbeddingBags::backward`] changes the rows.
    pub fn sample_weights_gradient<'a>(&self, batch: &Batch<'_>, grad_output: impl Into<View<'a>>) -> Result<Tensor> {
        self.features_weights_gradient(batch, None, grad_output.into(), None)
    }

    /// Sets the learning rate of later updates.
    pub fn set_learning_rate(&mut self, learning_rate: f32) -> Result<()> {
        validate::named(NAME, || Training::check_learning_rate(learning_rate))?;
        self.context.copy_into(&[learning_rate], &mut self.training.learning_rate)
    }

    /// How often a row was left as it was because its gradient was not finite, since the module was made or loaded.
    /// This waits for a GPU.
    pub fn skipped_rows(&self) -> Result<u64> {
        Ok(self.training.counts(&self.context)?.skipped as u64)
    }

    /// One table, as `[rows, dim]`. [Rows of U8](super::PlanBuilder::table_dtype) have 8 columns more.
    pub fn table(&self, table: usize) -> Result<View<'_>> {
        let (start, [rows, width]) = self.start_and_shape(table)?;
        self.flush()?;
        self.tables.view().narrow(0, start, rows * width)?.reshape(&[rows, width])
    }

    /// One table for writing, as with [`Context::copy_into`].
    pub fn table_mut(&mut self, table: usize) -> Result<ViewMut<'_>> {
        let (start, [rows, width]) = self.start_and_shape(table)?;
        #[cfg(all(feature = "cache", feature = "gpu"))]
        if let Some(cache) = &self.cache {
            cache.with(&self.tables, |cache, storage| cache.clear(&self.context, storage))?;
        }
        self.tables.view_mut().slice(start, rows * width)?.reshape(&[rows, width])
    }

    fn start_and_shape(&self, table: usize) -> Result<(usize, [usize; 2])> {
        let missing =
            || Error::invalid("table", format_args!("below {}", self.plan.tables().len()), table).during(NAME);
        let start = self.plan.element_range(table).ok_or_else(missing)?.start;
        let shape = self.plan.tables()[table];
        Ok((start, [shape.rows, row_len(self.plan.table_dtype(), shape.dim)]))
    }

    /// One slot of the optimizer's state, for all tables, if the optimizer has it.
    pub fn state(&self, slot: Slot) -> Option<View<'_>> {
        self.slots.iter().find(|state| state.slot == slot).map(|state| state.values.view())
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
    /// With the forward call's hold, and an integer for each feature, which is zero if its weights need no gradient.
    pub fn features_weights_gradient(
        &self,
        batch: &Batch<'_>,
        hold: Option<&Hold>,
        grad_output: View<'_>,
        features: Option<View<'_>>,
    ) -> Result<Tensor> {
        let upcoming = Some(self.training.upcoming());
        self.step().sample_weights_gradient(Source(self), batch, hold, upcoming, grad_output, features)
    }
}
