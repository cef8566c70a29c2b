//! Training on tables in a store.

mod builder;
mod changes;
mod contents;
mod evict;
pub(crate) mod layout;
mod source;
mod stepping;
mod tables;

pub use builder::StoredBagsBuilder;
pub use changes::{Changes, TableChanges};

use crate::hash::Tier;
use crate::store::{Statistics, Store};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, Result, Tensor, View};
use fbgemm_tbe_common::{Batch, Plan, Saved};
use fbgemm_tbe_training::{Counts, Hold, Training};
use fbgemm_tbe_training_backward::Optimizer;
use layout::Layout;
use source::StoredRows;
use std::sync::atomic::{AtomicU64, Ordering};

const NAME: &str = "StoredBags";

/// A number that no other call gets.
pub(crate) fn next_version() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed)
}

/// Trainable embedding tables whose rows and optimizer state are in a directory or in RAM, on any device.
///
/// Only rows that have been updated take space. The usual kernels run on a cache of rows on the device, so the results
/// are those of tables that are wholly there, bit for bit. While [that cache](StoredBagsBuilder::cache_rows) has all
/// rows and room for a batch of new ones, a step does not wait for a GPU.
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
    /// The learning rate and the counts on the cache's device, if it has one.
    training: Option<Training>,
    learning_rate: f32,
    /// They are current only without `training`.
    counts: Counts,
    expected_step: i64,
    pretends_capture: bool,
    attachment: Vec<u8>,
    /// The version of the rows that the attachment was made for, and the updates that graphs had made by then.
    attached_to: (u64, u64),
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
        self.rows.if_cached(Tier::write_back)?;
        Ok((&self.rows.layout, &mut self.rows.store))
    }

    /// As [`StoredBags::current_store`], for work that changes rows or their usage. It empties the cache.
    fn store_to_change(&mut self) -> Result<(&Layout, &mut Store)> {
        self.current_store()?;
        self.rows.if_cached(|tier, _| tier.forget())?;
        self.rows.touch();
        Ok((&self.rows.layout, &mut self.rows.store))
    }

    /// Has `write` change the rows of a table with these distinct ids in the store. The cache keeps its other rows.
    fn write_rows(
        &mut self,
        table: usize,
        ids: &[i64],
        write: impl FnOnce(&Layout, &mut Store) -> Result<()>,
    ) -> Result<()> {
        let (layout, store) = self.current_store()?;
        let evicted = store.statistics.evicted;
        let result = write(layout, store);
        let has_changed_no_others = result.is_ok() && store.statistics.evicted == evicted;
        self.rows.touch();
        self.rows.if_cached(|tier, backing| match has_changed_no_others {
            true => tier.reload(backing, table, ids),
            false => tier.forget(),
        })?;
        result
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
    /// It waits for a GPU.
    pub fn skipped_rows(&self) -> u64 {
        // A device that has failed keeps its count, and the next call reports the failure.
        self.counts().unwrap_or(self.counts).skipped as u64
    }

    /// Makes the tables, the optimizer's state and `attachment` durable, atomically. It returns once they are on the
    /// disk.
    ///
    /// The attachment is yours, for what must match the tables: the position in the data, or a dense model.
    pub fn checkpoint(&mut self, attachment: &[u8]) -> Result<()> {
        validate::named(NAME, || {
            let progress = self.progress()?;
            let sightings = self.rows.sightings()?;
            let (_, store) = self.current_store()?;
            store.checkpoint(&[
                ("progress", progress.as_bytes()),
                ("sightings", &sightings),
                ("attachment", attachment),
            ])
        })?;
        self.attach(attachment)
    }

    /// That of the last checkpoint. It is empty if there is none.
    pub fn attachment(&self) -> &[u8] {
        &self.attachment
    }

    /// Sets the clock that rows' ages follow, in a unit of your own. Until the first such call it counts the updates.
    pub fn set_time(&mut self, time: u64) {
        self.rows.store.time = time;
        self.clock_counts_updates = false;
    }

    /// The hits in the cache or in RAM, and the misses, since the module was made. It waits for a GPU.
    pub fn statistics(&self) -> Statistics {
        let mut statistics = self.rows.store.statistics;
        if let Some(tier) = &self.rows.tier {
            tier.add_statistics(&mut statistics);
        }
        statistics
    }

    /// The tables' shapes, types and modes.
    pub fn plan(&self) -> &Plan {
        &self.rows.layout.plan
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
