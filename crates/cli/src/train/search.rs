//! Finds out on validation rows whether factors help, and when to stop. The held-out rows play no part.

use super::examples::{Examples, FOLDS, Part};
use super::machine::{Machine, Settings};
use super::metrics::log_loss;
use crate::model::{Model, probability};
use anyhow::{Result, ensure};
use fastrand::Rng;
use fbgemm::Context;
use indicatif::ProgressBar;

/// The rows of a batch that is only looked up.
pub const LOOKUP_BATCH: usize = 4096;
/// Up to this many rows, one validation split is too noisy, so five take turns.
const CROSS_VALIDATED_ROWS: usize = 10_000;
/// From this many rows, a twentieth is enough for validation.
const LARGE_ROWS: usize = 200_000;
/// A smaller fall of the validation loss is no progress, be it of its mean or of its sum.
const LEAST_GAIN: f64 = 1e-4;
const LEAST_SUMMED_GAIN: f64 = 0.5;
/// How often a default learning rate is quartered if the first epoch is already the best.
const RETRIES: usize = 2;
/// Keeps the step on the bias small where nearly all rows are predicted with certainty.
const BIAS_PENALTY: f64 = 1.0;

/// Some settings, with their best count of epochs and the validation loss after those.
#[derive(Clone, Copy)]
pub struct Trial {
    pub settings: Settings,
    pub epochs: usize,
    pub loss: f64,
}

pub struct Trainer<'a> {
    pub context: &'a Context,
    pub model: &'a Model,
    pub examples: Examples,
    pub rng: Rng,
    pub progress: &'a ProgressBar,
    pub max_epochs: usize,
}

impl<'a> Trainer<'a> {
    /// The best of logistic regression and a factorization machine.
    pub fn search(&mut self, settings: Settings, may_lower_rate: bool) -> Result<Trial> {
        // Factors of zero stay so, and need not be there.
        let linear = Settings { dim: 1, has_factors: false, ..settings };
        let mut best = self.trial(linear)?;
        let is_cheap = self.examples.training_rows < LARGE_ROWS;
        for _ in 0..RETRIES {
            if !(may_lower_rate && is_cheap && best.epochs == 1) {
                break;
            }
            let slower = self.trial(Settings { learning_rate: best.settings.learning_rate / 4.0, ..linear })?;
            if slower.loss >= best.loss {
                break;
            }
            best = slower;
        }
        best.settings.dim = settings.dim;
        if settings.dim > 1 && self.model.tables.len() > 1 {
            let factored = self.trial(Settings { has_factors: true, ..settings })?;
            if factored.loss < best.loss {
                best = factored;
            }
        }
        ensure!(best.loss.is_finite(), "training diverged: lower --learning-rate");
        Ok(best)
    }

    /// Trains until the validation loss has stopped falling.
    fn trial(&mut self, settings: Settings) -> Result<Trial> {
        let rows = self.examples.training_rows;
        let parts = if rows < LARGE_ROWS { 5 } else { FOLDS };
        let splits = if rows <= CROSS_VALIDATED_ROWS { parts } else { 1 };
        let machines = (0..splits).map(|_| Machine::new(self.context, self.model, settings));
        let mut machines = machines.collect::<Result<Vec<_>, _>>()?;
        // Factors take some epochs to leave the saddle at which they start, unless epochs are long.
        let patience = match settings.has_factors {
            _ if rows >= LARGE_ROWS => 1 + usize::from(settings.has_factors),
            true => 4,
            false => 2,
        };
        let mut best = Trial { settings, epochs: 1, loss: f64::INFINITY };
        for epochs in 1..=self.max_epochs {
            let kind = if settings.has_factors { "factors" } else { "linear weights" };
            self.progress.set_message(format!("trying {kind}, epoch {epochs}"));
            let mut sum = 0.0;
            let mut count = 0;
            for (split, machine) in (0..).zip(&mut machines) {
                self.epoch(machine, settings, |fold| fold % parts != split)?;
                let validates = |part| matches!(part, Part::Fold(fold) if fold % parts == split);
                self.examples.batches(validates, LOOKUP_BATCH, &mut self.rng, |batch| {
                    let logits = machine.logits(batch)?;
                    sum += batch.iter().zip(logits).map(|(row, logit)| log_loss(logit, row.label)).sum::<f64>();
                    count += batch.len();
                    Ok(())
                })?;
            }
            let loss = sum / count as f64;
            if loss < best.loss - LEAST_GAIN.max(LEAST_SUMMED_GAIN / count as f64) {
                best = Trial { settings, epochs, loss };
            } else if epochs >= best.epochs + patience {
                break;
            }
        }
        Ok(best)
    }

    /// Trains as the trial did, on the validation rows too.
    pub fn fit(&mut self, trial: Trial) -> Result<Machine<'a>> {
        let mut machine = Machine::new(self.context, self.model, trial.settings)?;
        for epoch in 1..=trial.epochs {
            self.progress.set_message(format!("training, epoch {epoch} of {}", trial.epochs));
            self.epoch(&mut machine, trial.settings, |_| true)?;
        }
        self.calibrate(&mut machine)?;
        self.context.check()?;
        Ok(machine)
    }

    /// Each step shifts all logits, so the last ones leave the mean probability off the click rate. A Newton step on
    /// the bias takes that back.
    fn calibrate(&mut self, machine: &mut Machine<'_>) -> Result<()> {
        let mut gradient = 0.0;
        let mut curvature = BIAS_PENALTY;
        let trains = |part| part != Part::HeldOut;
        self.examples.batches(trains, LOOKUP_BATCH, &mut self.rng, |batch| {
            for (row, logit) in batch.iter().zip(machine.logits(batch)?) {
                let predicted = f64::from(probability(logit));
                gradient += predicted - f64::from(row.label);
                curvature += predicted * (1.0 - predicted);
            }
            Ok(())
        })?;
        machine.bias -= (gradient / curvature).clamp(-1.0, 1.0) as f32;
        Ok(())
    }

    fn epoch(&mut self, machine: &mut Machine<'_>, settings: Settings, has_fold: impl Fn(u32) -> bool) -> Result<()> {
        let size = settings.optimizer.batch_size(self.examples.training_rows);
        self.progress.set_position(0);
        self.examples.batches(
            |part| matches!(part, Part::Fold(fold) if has_fold(fold)),
            size,
            &mut self.rng,
            |batch| {
                self.progress.inc(batch.len() as u64);
                Ok(machine.train(batch)?)
            },
        )
    }
}
