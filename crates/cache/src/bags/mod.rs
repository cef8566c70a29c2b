//! Training on tables in a store.

mod builder;
mod layout;
mod rows;

pub use builder::StoredBagsBuilder;

use crate::distinct::Distinct;
use crate::store::{Statistics, Store};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, Result, Tensor, View};
use fbgemm_tbe_common::{Batch, BoundsCheck, Plan, Saved};
use fbgemm_tbe_training_backward::{self as backward, Optimizer, Slot, State, WeightsOptions};
use fbgemm_tbe_training_forward::{self as forward, Options};
use layout::Layout;
use rows::Block;
use serde::{Deserialize, Serialize};
use std::sync::atomic::{AtomicU64, Ordering};

const NAME: &str = "StoredBags";

/// Trainable embedding tables whose rows and optimizer state are in a folder or in RAM, on any device.
///
/// Only rows that have been updated take space. Each call copies its batch's distinct rows to the device and runs the
/// usual kernels on them, so the results are those of tables that lie there whole, bit for bit. Calls wait for a GPU.
///
/// Nothing lasts but through [`StoredBags::checkpoint`]: after a crash, a full disk or a plain drop, the folder opens
/// as it was at the last one.
///
/// ```
/// use fbgemm_cache::StoredBags;
/// use fbgemm_core::{Context, View};
/// use fbgemm_tbe_common::{Batch, Plan};
///
/// # let folder = tempfile::tempdir().unwrap();
/// let open = || {
///     let plan = Plan::builder().table(0, 2).build()?;
///     let builder = StoredBags::builder(plan).growing().init_uniform(0.0, 0.0).learning_rate(0.5);
///     builder.memory(1 << 20).open(&Context::cpu(), &folder)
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
pub struct StoredBags {
    context: Context,
    layout: Layout,
    store: Store,
    optimizer: Optimizer,
    learning_rate: f32,
    progress: Progress,
    attachment: Vec<u8>,
    /// Changes whenever a row does.
    version: u64,
    identity: u64,
    own_clock: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Progress {
    step: i64,
    updates: i64,
}

fn next_version() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed)
}

fn check_rate(rate: f32) -> Result<()> {
    if rate.is_finite() { Ok(()) } else { Err(Error::invalid("learning_rate", "finite", rate).during(NAME)) }
}

/// A batch on small tables of its distinct rows.
#[derive(Debug)]
struct Compact {
    plan: Plan,
    distinct: Distinct,
    sizes: Option<Vec<usize>>,
    block: Block,
}

impl Compact {
    fn batch<'a>(&'a self, weights: Option<View<'a>>) -> Batch<'a> {
        Batch::from_parts(self.distinct.indices.view(), self.distinct.offsets.view(), weights, self.sizes.as_deref())
    }
}

/// What [`StoredBags::backward`] needs of its forward call. It refers to no batch.
#[derive(Debug)]
pub struct Pending {
    compact: Compact,
    saved: Saved<'static>,
    module: u64,
}

impl StoredBags {
    fn compact(&mut self, batch: &Batch<'_>, parts: usize) -> Result<Compact> {
        let distinct = Distinct::new(&self.context, &self.layout.plan, batch, self.layout.growing)?;
        let block = self.gather(&distinct.ids, parts)?;
        let plan =
            self.layout.plan.with_rows(distinct.ids.iter().map(Vec::len)).bounds_check(BoundsCheck::Ignore).build()?;
        Ok(Compact { plan, distinct, sizes: batch.parts().3.map(<[usize]>::to_vec), block })
    }

    /// The weights times the decay that their rows have missed, if the optimizer keeps track of that.
    fn decayed(&self, compact: &Compact, weights: Option<View<'_>>) -> Result<Option<Tensor>> {
        let part = self.layout.parts.iter().position(|part| part.slot == Some(Slot::PrevIter));
        let Some(last) = self.optimizer.global_decay.and(part).map(|part| compact.block.parts[part].view()) else {
            return Ok(None);
        };
        let (rate, step) = (self.context.copy(&[self.learning_rate])?, self.context.copy(&[self.progress.step])?);
        let (plan, batch) = (&compact.plan, compact.batch(weights));
        backward::decayed_weights(&self.context, plan, &self.optimizer, &batch, last, rate.view(), step.view())
            .map(Some)
    }

    /// Looks up a batch without training. No row appears, and the step does not advance.
    pub fn lookup(&mut self, batch: &Batch<'_>) -> Result<Tensor> {
        validate::operator(NAME, || {
            let compact = self.compact(batch, 1)?;
            let batch = compact.batch(batch.parts().2);
            forward::lookup(&self.context, &compact.plan, &compact.block.parts[0], &batch, Options::new())
        })
    }

    /// Brings a later batch's rows from the disk into RAM, as far as they fit.
    pub fn prefetch(&mut self, batch: &Batch<'_>) -> Result<()> {
        validate::operator(NAME, || {
            let distinct = Distinct::new(&self.context, &self.layout.plan, batch, self.layout.growing)?;
            self.gather(&distinct.ids, 0).map(drop)
        })
    }

    /// Looks up a batch for training, and returns the output with what [`StoredBags::backward`] needs.
    pub fn forward(&mut self, batch: &Batch<'_>) -> Result<(Tensor, Pending)> {
        validate::operator(NAME, || {
            let (compact, weights) = (self.compact(batch, self.layout.parts.len())?, batch.parts().2);
            self.advance();
            let (decayed, step) = (self.decayed(&compact, weights)?, self.context.copy(&[self.progress.step])?);
            let options = decayed.iter().fold(Options::new().with_step(&step), Options::with_read_weights);
            let (output, saved) = forward::forward(
                &self.context,
                &compact.plan,
                &compact.block.parts[0],
                &compact.batch(weights),
                options,
            )?;
            Ok((output, Pending { compact, saved, module: self.identity }))
        })
    }

    /// Makes a forward call's copies of its rows current.
    fn refresh(&mut self, pending: &mut Pending) -> Result<()> {
        if pending.module != self.identity {
            return Err(Error::invalid("pending", "from a forward call of this module", "from one of another"));
        }
        if pending.compact.block.version != self.version {
            pending.compact.block = self.gather(&pending.compact.distinct.ids, self.layout.parts.len())?;
        }
        Ok(())
    }

    /// The gradient of a forward call's per-sample weights. Call it before [`StoredBags::backward`] changes the rows.
    pub fn sample_weights_gradient<'a>(
        &mut self,
        pending: &mut Pending,
        grad_output: impl Into<View<'a>>,
    ) -> Result<Tensor> {
        self.features_weights_gradient(pending, grad_output.into(), None)
    }

    /// Updates the rows of a forward call from the gradient of its output. Rows that are new exist from then on.
    ///
    /// # Errors
    /// [`OutOfMemory`](fbgemm_core::ErrorKind::OutOfMemory) if new rows would pass the limit and none may be evicted.
    /// Nothing has changed then. After [`Io`](fbgemm_core::ErrorKind::Io) every call fails, until the folder is opened again.
    pub fn backward<'a>(&mut self, mut pending: Pending, grad_output: impl Into<View<'a>>) -> Result<()> {
        let grad_output = grad_output.into();
        validate::operator(NAME, || {
            self.refresh(&mut pending)?;
            let (Compact { plan, distinct, mut block, .. }, context) = (pending.compact, &self.context);
            self.store.check_room(block.absent)?;
            let rounds = self.optimizer.stochastic_rounding && plan.table_dtype() != DType::F32;
            let names = distinct.ids.iter().enumerate().flat_map(|(table, ids)| ids.iter().map(move |&id| (table, id)));
            let names =
                rounds.then(|| context.copy(&names.map(|(t, id)| self.layout.name(t, id) as i64).collect::<Vec<_>>()));
            let (names, rate) = (names.transpose()?, context.copy(&[self.learning_rate])?);
            let mut rounding = context.copy(&[self.layout.start.rounding as i64, self.progress.updates])?;
            let mut largest = context.zeros(DType::F32, &[1])?;

            let (weights, slots) = block.parts.split_at_mut(1);
            let state = State::new(&mut weights[0], &rate)
                .with_rounding(&mut rounding)
                .with_slot(Slot::MaxCounter, &mut largest);
            let state = names.iter().fold(state, |state, names| state.with_names(names.view()));
            let slots = self.layout.parts.iter().filter_map(|part| part.slot).zip(slots);
            let state = slots.fold(state, |state, (slot, values)| state.with_slot(slot, values));
            backward::backward(context, &plan, &self.optimizer, state, &pending.saved, grad_output)?;
            self.progress.updates += 1;
            self.store.time += u64::from(self.own_clock);
            self.scatter(&distinct.ids, &block)
        })
    }

    /// Makes the tables, the optimizer's state and `attachment` last, all or nothing. It returns once they are on the disk.
    ///
    /// The attachment is yours, for what must match the tables: the position in the data, or a dense model.
    pub fn checkpoint(&mut self, attachment: &[u8]) -> Result<()> {
        let progress = serde_json::json!(self.progress).to_string();
        validate::operator(NAME, || {
            self.store.checkpoint(&[("progress", progress.as_bytes()), ("attachment", attachment)])
        })?;
        self.attachment = attachment.to_vec();
        Ok(())
    }

    /// That of the last checkpoint. It is empty if there is none.
    pub fn attachment(&self) -> &[u8] {
        &self.attachment
    }

    /// Sets the learning rate of later updates. It is no part of a checkpoint.
    pub fn set_learning_rate(&mut self, learning_rate: f32) -> Result<()> {
        check_rate(learning_rate).map(|()| self.learning_rate = learning_rate)
    }

    /// Sets the clock that rows' ages follow, in a unit of your own. Until the first such call it counts the updates.
    pub fn set_time(&mut self, time: u64) {
        (self.store.time, self.own_clock) = (time, false);
    }

    /// The hits and misses in RAM since the module was made.
    pub fn statistics(&self) -> Statistics {
        self.store.statistics
    }

    /// The tables' shapes, types and modes.
    pub fn plan(&self) -> &Plan {
        &self.layout.plan
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl StoredBags {
    pub fn set_context(&mut self, context: &Context) {
        self.context = context.clone();
    }

    pub fn advance(&mut self) {
        self.progress.step += i64::from(self.optimizer.uses_step());
    }

    pub fn set_step(&mut self, step: i64) {
        self.progress.step = step.clamp(0, 1 << 62);
    }

    /// With an integer for each feature, which is zero if its weights need no gradient.
    pub fn features_weights_gradient(
        &mut self,
        pending: &mut Pending,
        gradient: View<'_>,
        features: Option<View<'_>>,
    ) -> Result<Tensor> {
        validate::operator(NAME, || {
            self.refresh(pending)?;
            let (compact, options) =
                (&pending.compact, WeightsOptions::new().with_max_gradient(self.optimizer.max_gradient));
            let (rows, options) =
                (&compact.block.parts[0], features.into_iter().fold(options, WeightsOptions::with_features));
            let plain = backward::sample_weights_gradient(
                &self.context,
                &compact.plan,
                rows,
                &compact.batch(None),
                gradient,
                options,
            )?;
            Ok(self.decayed(compact, Some(plain.view()))?.unwrap_or(plain))
        })
    }
}

impl std::fmt::Debug for StoredBags {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let place = if self.store.is_durable() { "a folder" } else { "memory" };
        write!(f, "StoredBags({} tables in {place}, on {})", self.plan().tables().len(), self.context.device())
    }
}
