//! The calls of a step, and the counters that they keep on their device.

use super::source::{BatchRows, Held, StoredRows};
use super::{NAME, StoredBags};
use crate::hash::{Order, Purpose, Tier, is_capturing};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, Device, Result, Tensor, View};
use fbgemm_tbe_common::internal::batch::Checked;
use fbgemm_tbe_common::{Batch, Plan, Saved};
use fbgemm_tbe_training::{Backward, Counts, Hold, Step, Training};

impl StoredBags {
    /// Runs a call on the module's context, after all earlier ones on any stream. The tier and the counters come along if
    /// those were on another device.
    fn on_device<T>(&mut self, call: impl FnOnce(Step<'_>, &mut StoredRows, &mut Training) -> Result<T>) -> Result<T> {
        if self.cache_device() != Some(self.context.device()) {
            self.counts = self.counts()?;
        }
        let in_graph = self.pretends_capture || is_capturing(&self.context)?;
        let context = &self.context;
        let (tier, _) = self.rows.tier_on(context)?;
        let training = match self.training.take() {
            Some(training) if training.step.device() == context.device() => training,
            _ => Training::new(context, self.learning_rate, self.counts)?,
        };
        let training = self.training.insert(training);
        tier.enter(context, in_graph)?;
        let result = call(Step { context, optimizer: &self.optimizer }, &mut self.rows, training);
        let left = self.rows.if_cached(|tier, _| tier.leave());
        result.and_then(|result| left.map(|_| result))
    }

    /// This waits for a GPU.
    pub(super) fn counts(&self) -> Result<Counts> {
        match (&self.rows.tier, &self.training) {
            (Some(tier), Some(training)) if training.step.device() == tier.context().device() => {
                tier.check_can_wait()?;
                training.counts(tier.context())
            }
            _ => Ok(self.counts),
        }
    }

    /// Graphs have the counters' addresses, so they change in place.
    pub(super) fn change_counts(&mut self, change: impl FnOnce(&mut Counts)) -> Result<()> {
        self.counts = self.counts()?;
        change(&mut self.counts);
        self.expected_step = self.counts.step;
        match (&self.rows.tier, &mut self.training) {
            (Some(tier), Some(training)) if training.step.device() == tier.context().device() => {
                tier.context().copy_into(&[self.counts.step], &mut training.step)?;
                tier.context().copy_into(&self.counts.rounding, &mut training.rounding)
            }
            _ => {
                self.training = None;
                Ok(())
            }
        }
    }

    /// Sets the learning rate of later updates. It is no part of a checkpoint.
    pub fn set_learning_rate(&mut self, learning_rate: f32) -> Result<()> {
        validate::named(NAME, || {
            Training::check_learning_rate(learning_rate)?;
            match (&mut self.rows.tier, &mut self.training) {
                (Some(tier), Some(training)) if training.step.device() == tier.context().device() => {
                    tier.set_float(&mut training.learning_rate, learning_rate)?;
                }
                _ => self.training = None,
            }
            self.learning_rate = learning_rate;
            Ok(())
        })
    }

    /// Looks up a batch without training. No row appears.
    pub fn lookup(&mut self, batch: &Batch<'_>) -> Result<Tensor> {
        validate::named(NAME, || {
            self.on_device(|step, rows, _| {
                let keyed = rows.keys.deduplicate(step.context, batch, Order::Any)?;
                step.lookup(&mut BatchRows::new(rows, &keyed, Purpose::Lookup), batch, None, None)
            })
        })
    }

    /// Brings a later batch's rows into the cache, or else from the disk into RAM, as far as they fit. It is only a hint,
    /// and does nothing while the cache has all rows.
    pub fn prefetch(&mut self, batch: &Batch<'_>) -> Result<()> {
        validate::named(NAME, || {
            // A hint is no reason to move the cache.
            if self.cache_device().is_some_and(|device| device != self.context.device()) {
                return self.rows.prefetch_into_ram(&self.context, batch);
            }
            self.on_device(|Step { context, .. }, rows, _| {
                Checked::new(context, &rows.layout.plan, batch)?;
                if rows.if_cached(Tier::wants_prefetch)? == Some(true) {
                    let keyed = rows.keys.deduplicate(context, batch, Order::Any)?;
                    rows.if_cached(|tier, backing| tier.prefetch(backing, &keyed))?;
                }
                Ok(())
            })
        })
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl StoredBags {
    pub fn set_context(&mut self, context: &Context) {
        self.context = context.clone();
    }

    /// The device of the last step.
    pub fn cache_device(&self) -> Option<Device> {
        self.rows.tier.as_ref().map(|tier| tier.context().device())
    }

    /// Whether a graph has captured a step. Every call must then come between [`StoredBags::follow_replays`] and
    /// [`StoredBags::prepare_replays`].
    pub fn is_captured(&self) -> bool {
        self.rows.tier.as_ref().is_some_and(Tier::is_captured)
    }

    /// Puts later work on the cache in the order of this context, which is on its device and has had the replays.
    pub fn follow_replays(&mut self, context: &Context) -> Result<()> {
        match &mut self.rows.tier {
            Some(tier) if tier.context().device() == context.device() => tier.enter(context, false),
            _ => Ok(()),
        }
    }

    /// Brings the rows back that a change of the store has dropped from the cache, since no replay can ask for them.
    pub fn prepare_replays(&mut self) -> Result<()> {
        validate::named(NAME, || self.rows.if_cached(Tier::refill).map(drop))
    }

    /// For tests on the emulator, which has no graphs: steps run as a graph's replays would.
    pub fn pretend_capture(&mut self, pretends: bool) {
        self.pretends_capture = pretends && self.context.device() != Device::Cpu;
    }

    /// This waits for a GPU.
    pub fn step(&self) -> Result<i64> {
        Ok(self.counts()?.step)
    }

    /// The step, if every update that the host has made has counted. It does not wait.
    pub fn expected_step(&self) -> i64 {
        self.expected_step
    }

    pub fn set_step(&mut self, step: i64) -> Result<()> {
        self.change_counts(|counts| counts.step = step.clamp(0, 1 << 62))
    }

    /// The plan that the lookups of a forward call with this hold refer to.
    pub fn plan_of(hold: Option<&Hold>) -> Result<&Plan> {
        Held::of(hold).map(|held| &*held.keyed.plan)
    }

    /// As [`StoredBags::forward`], for a framework that keeps the result apart from its hold.
    pub fn forward_saved(&mut self, batch: &Batch<'_>) -> Result<(Tensor, Saved<'static>)> {
        validate::named(NAME, || {
            self.on_device(|step, rows, training| {
                let keyed = rows.keys.deduplicate(step.context, batch, Order::ByRank)?;
                let mut source = BatchRows::new(rows, &keyed, Purpose::Forward);
                let look_up = || step.lookup(&mut source, batch, Some(training.upcoming()), None);
                let (output, saved) = keyed.save(step.context, batch.weights(), look_up)?;
                let placed = source.placed;
                Ok((output, saved.with_hold(Some(rows.hold(step.context, keyed, placed)))))
            })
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
            let held = self.rows.own(hold)?;
            held.keyed.check_device(&self.context)?;
            self.on_device(|step, rows, training| {
                let batch = held.keyed.batch(None)?;
                let source = &mut BatchRows::of_held(rows, held);
                let result =
                    step.sample_weights_gradient(source, &batch, hold, Some(training.upcoming()), gradient, features);
                rows.release(step.context, [hold].into_iter()).and(result)
            })
        })
    }

    /// One update from what [`StoredBags::forward_saved`] gave.
    pub fn update(&mut self, batches: &[Backward<'_>]) -> Result<()> {
        let time = self.rows.store.time;
        self.rows.store.time += u64::from(self.clock_counts_updates);
        let result = validate::named(NAME, || {
            self.on_device(|step, rows, training| {
                let result = step.update(&mut *rows, training.carried()?, batches);
                rows.release(step.context, batches.iter().map(|(saved, _)| saved.hold())).and(result)
            })
        });
        match result {
            Ok(()) => self.expected_step += 1,
            Err(_) => self.rows.store.time = time,
        }
        result
    }
}
