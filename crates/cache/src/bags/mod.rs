//! Training on tables in a store.

mod builder;
mod changes;
mod contents;
mod evict;
mod layout;
mod source;
mod tables;

pub use builder::StoredBagsBuilder;
pub use changes::{Changes, TableChanges};

use crate::store::{Statistics, Store};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, Result, Tensor, View};
use fbgemm_tbe_common::{Batch, Plan, Saved};
use fbgemm_tbe_training::{Backward, Counts, Hold, Step, Training};
use fbgemm_tbe_training_backward::Optimizer;
use layout::Layout;
use source::{Compact, StoredRows};

const NAME: &str = "StoredBags";

/// Trainable embedding tables whose rows and optimizer state are in a directory or in RAM, on any device.
///
/// Only rows that have been updated take space. Each call copies its batch's distinct rows to the device and runs the
/// usual kernels on them, so the results are those of tables that are wholly on the device, bit for bit. Calls wait for
/// a GPU.
///
/// Changes become durable only through [`StoredBags::checkpoint`]: after a crash, a full disk or a plain drop, the
/// directory opens as it was at the last one.
///
/// ```
/// use fbgemm_cache::StoredBags;
/// use fbgemm_core::{Context, View};
/// use fbgemm_tbe_common::{Batch, Plan};
///
/// # let directory = tempfile::tempdir().unwrap();
/// let open = || {
///     let plan = Plan::builder().table(0, 2).build()?;
///     let builder = StoredBags::builder(plan).growing().init_uniform(0.0, 0.0).learning_rate(0.5);
///     builder.memory(1 << 20).open(&Context::cpu(), &directory)
/// };
/// let mut bags = open()?;
/// let (_, pending) = bags.forward(&Batch::new(&[i64::MAX], &[0i64, 1]))?;
/// bags.backward(pending, View::from(&[1.0f32, 2.0]).reshape(&[1, 2])?)?;
/// bags.checkpoint(b"batch 1")?;
/// drop(bags);
///
/// let mut bags = open()?;
/// assert_eq!(bags.attachment(), b"batch 1");
/// assert_eq!(bags.read(0, None, &[i64::MAX])?.view().as_slice::<f32>()?, [-0.5, -1.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias("SSD", "SSDTableBatchedEmbeddingBags"))]
pub struct StoredBags {
    context: Context,
    rows: StoredRows,
    optimizer: Optimizer,
    /// These two are on the host, since each call may come on another device.
    learning_rate: f32,
    counts: Counts,
    attachment: Vec<u8>,
    /// The version of the rows that the attachment was made for.
    attached_to: u64,
    /// True until the user sets the time.
    clock_counts_updates: bool,
}

/// What [`StoredBags::backward`] needs of its forward call. It refers to no batch.
#[derive(Debug)]
pub struct Pending {
    saved: Saved<'static>,
}

impl StoredBags {
    /// The store with every update so far, for all work outside a step that changes no row and no usage.
    fn current_store(&mut self) -> Result<(&Layout, &mut Store)> {
        Ok((&self.rows.layout, &mut self.rows.store))
    }

    /// As [`StoredBags::current_store`], for work that changes rows or their usage. Copies of rows are made anew.
    fn store_to_change(&mut self) -> Result<(&Layout, &mut Store)> {
        self.rows.touch();
        self.current_store()
    }

    /// The learning rate and the counts on the device, if a forward call needs them there.
    fn state_for_decay(&self) -> Result<Option<Training>> {
        self.optimizer.global_decay.map(|_| Training::new(&self.context, self.learning_rate, self.counts)).transpose()
    }

    /// Looks up a batch without training. No row appears.
    pub fn lookup(&mut self, batch: &Batch<'_>) -> Result<Tensor> {
        let step = Step { context: &self.context, optimizer: &self.optimizer };
        validate::named(NAME, || step.lookup(&mut self.rows, batch, None, None))
    }

    /// Brings a later batch's rows from the disk into RAM, as far as they fit.
    pub fn prefetch(&mut self, batch: &Batch<'_>) -> Result<()> {
        validate::named(NAME, || self.rows.prefetch(&self.context, batch))
    }

    /// Looks up a batch for training, and returns the output with what [`StoredBags::backward`] needs.
    pub fn forward(&mut self, batch: &Batch<'_>) -> Result<(Tensor, Pending)> {
        let (output, saved) = self.forward_saved(batch)?;
        Ok((output, Pending { saved }))
    }

    /// The gradient of a forward call's per-sample weights. Call it before [`StoredBags::backward`] changes the rows.
    pub fn sample_weights_gradient<'a>(
        &mut self,
        pending: &mut Pending,
        grad_output: impl Into<View<'a>>,
    ) -> Result<Tensor> {
        self.features_weights_gradient(pending.hold(), grad_output.into(), None)
    }

    /// Updates the rows of a forward call from the gradient of its output. Rows that are new exist from then on.
    ///
    /// # Errors
    /// [`OutOfMemory`](fbgemm_core::ErrorKind::OutOfMemory) if new rows would pass the limit and none may be evicted.
    /// Nothing has changed then. After [`Io`](fbgemm_core::ErrorKind::Io) every call fails, until the directory is
    /// opened again.
    pub fn backward<'a>(&mut self, pending: Pending, grad_output: impl Into<View<'a>>) -> Result<()> {
        self.update(&[(&pending.saved, grad_output.into())])
    }

    /// One update from several forward calls and their gradients.
    ///
    /// # Errors
    /// As for [`StoredBags::backward`].
    pub fn backward_accumulated(&mut self, batches: &[(&Pending, View<'_>)]) -> Result<()> {
        self.update(&batches.iter().map(|(pending, gradient)| (&pending.saved, *gradient)).collect::<Vec<_>>())
    }

    /// How often a row was left as it was because its gradient was not finite, since the module was made.
    pub fn skipped_rows(&self) -> u64 {
        self.counts.skipped as u64
    }

    /// Makes the tables, the optimizer's state and `attachment` durable, atomically. It returns once they are on the
    /// disk.
    ///
    /// The attachment is yours, for what must match the tables: the position in the data, or a dense model.
    pub fn checkpoint(&mut self, attachment: &[u8]) -> Result<()> {
        let progress = self.progress();
        validate::named(NAME, || {
            let (_, store) = self.current_store()?;
            store.checkpoint(&[("progress", progress.as_bytes()), ("attachment", attachment)])
        })?;
        self.attach(attachment);
        Ok(())
    }

    /// That of the last checkpoint. It is empty if there is none.
    pub fn attachment(&self) -> &[u8] {
        &self.attachment
    }

    /// Sets the learning rate of later updates. It is no part of a checkpoint.
    pub fn set_learning_rate(&mut self, learning_rate: f32) -> Result<()> {
        validate::named(NAME, || Training::check_learning_rate(learning_rate))?;
        self.learning_rate = learning_rate;
        Ok(())
    }

    /// Sets the clock that rows' ages follow, in a unit of your own. Until the first such call it counts the updates.
    pub fn set_time(&mut self, time: u64) {
        self.rows.store.time = time;
        self.clock_counts_updates = false;
    }

    /// The hits and misses in RAM since the module was made.
    pub fn statistics(&self) -> Statistics {
        self.rows.store.statistics
    }

    /// The tables' shapes, types and modes.
    pub fn plan(&self) -> &Plan {
        &self.rows.layout.plan
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl StoredBags {
    pub fn set_context(&mut self, context: &Context) {
        self.context = context.clone();
    }

    pub fn step(&self) -> i64 {
        self.counts.step
    }

    pub fn set_step(&mut self, step: i64) {
        self.counts.step = step.clamp(0, 1 << 62);
    }

    /// The plan that the lookups of a forward call with this hold refer to.
    pub fn plan_of(hold: Option<&Hold>) -> Result<&Plan> {
        Compact::of(hold).map(|compact| &compact.plan)
    }

    /// As [`StoredBags::forward`], for a framework that keeps the result apart from its hold.
    pub fn forward_saved(&mut self, batch: &Batch<'_>) -> Result<(Tensor, Saved<'static>)> {
        validate::named(NAME, || {
            let training = self.state_for_decay()?;
            let step = Step { context: &self.context, optimizer: &self.optimizer };
            step.forward(&mut self.rows, batch, training.as_ref().map(Training::upcoming), None)
        })
    }

    /// With an integer for each feature, which is zero if its weights need no gradient.
    pub fn features_weights_gradient(
        &mut self,
        hold: Option<&Hold>,
        gradient: View<'_>,
        features: Option<View<'_>>,
    ) -> Result<Tensor> {
        validate::named(NAME, || {
            let training = self.state_for_decay()?;
            let upcoming = training.as_ref().map(Training::upcoming);
            let batch = Compact::of(hold)?.batch(None)?;
            let step = Step { context: &self.context, optimizer: &self.optimizer };
            step.sample_weights_gradient(&mut self.rows, &batch, hold, upcoming, gradient, features)
        })
    }

    /// One update from what [`StoredBags::forward_saved`] gave. The counts follow only once the store has the rows.
    pub fn update(&mut self, batches: &[Backward<'_>]) -> Result<()> {
        let mut training = validate::named(NAME, || Training::new(&self.context, self.learning_rate, self.counts))?;
        let step = Step { context: &self.context, optimizer: &self.optimizer };
        let time = self.rows.store.time;
        self.rows.store.time += u64::from(self.clock_counts_updates);
        let result = training.carried().and_then(|carried| step.update(&mut self.rows, carried, batches));
        match result.and_then(|()| training.counts(&self.context)) {
            Ok(counts) => self.counts = counts,
            Err(error) => {
                self.rows.store.time = time;
                return Err(error);
            }
        }
        Ok(())
    }
}

#[doc(hidden)]
impl Pending {
    pub fn hold(&self) -> Option<&Hold> {
        self.saved.hold()
    }
}

impl std::fmt::Debug for StoredBags {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let location = if self.rows.store.is_durable() { "a directory" } else { "memory" };
        write!(f, "StoredBags({} tables in {location}, on {})", self.plan().tables().len(), self.context.device())
    }
}
