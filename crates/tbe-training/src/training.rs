//! The owner of what training carries forward, for the modules of Rust.

use crate::{Carried, Progress, Upcoming};
use fbgemm_core::{Context, Error, Result, Tensor};
use fbgemm_tbe_training_backward::Optimizer;

/// The numbers of [`Training`], on the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// The updates so far.
    pub step: i64,
    /// The seed and the counter of the rounding noise.
    pub rounding: [i64; 2],
    /// How often a row was left as it was, because its gradient was not finite.
    pub skipped: i64,
}

/// The learning rate and the counters of training, on a device.
#[derive(Debug)]
pub struct Training {
    /// One F32.
    pub learning_rate: Tensor,
    /// These three are I64, as in [`Counts`].
    pub step: Tensor,
    pub rounding: Tensor,
    pub skipped: Tensor,
}

impl Training {
    pub fn new(context: &Context, learning_rate: f32, counts: Counts) -> Result<Self> {
        Self::check_learning_rate(learning_rate)?;
        Ok(Self {
            learning_rate: context.copy(&[learning_rate])?,
            step: context.copy(&[counts.step])?,
            rounding: context.copy(&counts.rounding)?,
            skipped: context.copy(&[counts.skipped])?,
        })
    }

    pub fn check_learning_rate(learning_rate: f32) -> Result<()> {
        if learning_rate.is_finite() { Ok(()) } else { Err(Error::invalid("learning_rate", "finite", learning_rate)) }
    }

    /// Checks a new module's optimizer, and logs a warning if it has a setting without effect.
    pub fn check_optimizer(optimizer: &Optimizer) -> Result<()> {
        optimizer.check()?;
        if let Some(warning) = optimizer.unused_weight_decay() {
            log::warn!("{warning}");
        }
        Ok(())
    }

    /// This waits for a GPU.
    pub fn counts(&self, context: &Context) -> Result<Counts> {
        let mut counts = Counts::default();
        context.copy_into(&self.step, std::slice::from_mut(&mut counts.step))?;
        context.copy_into(&self.rounding, &mut counts.rounding)?;
        context.copy_into(&self.skipped, std::slice::from_mut(&mut counts.skipped))?;
        Ok(counts)
    }

    /// For a forward call.
    pub fn upcoming(&self) -> Upcoming<'_> {
        Upcoming { learning_rate: self.learning_rate.view(), hyper: None, step: self.step.view() }
    }

    /// For an update.
    pub fn carried(&mut self) -> Result<Carried<'_>> {
        let (seed, counter) = self.rounding.view_mut().split_at(1)?;
        let progress = Progress {
            step: self.step.view_mut(),
            seed: Some(seed.into_view()),
            counter,
            skipped: self.skipped.view_mut(),
            hyper: None,
        };
        Ok(Carried { learning_rate: self.learning_rate.view(), progress })
    }
}
