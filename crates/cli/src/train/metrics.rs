//! How well logits predict labels.

use std::collections::BTreeMap;

/// Logits are ranked in steps of one over this, up to `LARGEST`, which bounds the memory for any count of rows.
const STEPS: f32 = 16_384.0;
const LARGEST: f32 = 32.0;

/// The negative log-likelihood of a label.
pub fn log_loss(logit: f32, label: bool) -> f64 {
    let against = f64::from(if label { -logit } else { logit });
    against.max(0.0) + (-against.abs()).exp().ln_1p()
}

#[derive(Default)]
pub struct Metrics {
    /// The negative and the positive rows at each step.
    counts: BTreeMap<i32, [u64; 2]>,
    rows: u64,
    loss: f64,
}

impl Metrics {
    pub fn add(&mut self, logit: f32, label: bool) {
        let step = (logit.clamp(-LARGEST, LARGEST) * STEPS).round() as i32;
        self.counts.entry(step).or_default()[usize::from(label)] += 1;
        self.rows += 1;
        self.loss += log_loss(logit, label);
    }

    /// The chance that a positive row scores above a negative one, where a tie counts half.
    pub fn auc(&self) -> f64 {
        let mut wins = 0.0;
        let mut below = 0.0;
        for [negatives, positives] in self.counts.values().map(|counts| counts.map(|count| count as f64)) {
            wins += positives * (below + negatives / 2.0);
            below += negatives;
        }
        wins / (below * (self.rows as f64 - below))
    }

    pub fn log_loss(&self) -> f64 {
        self.loss / self.rows as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(scored: &[(f32, bool)]) -> Metrics {
        let mut metrics = Metrics::default();
        scored.iter().for_each(|&(logit, label)| metrics.add(logit, label));
        metrics
    }

    #[test]
    fn auc_counts_ties_as_half() {
        assert_eq!(of(&[(3.0, true), (1.0, false), (2.0, true), (2.0, false)]).auc(), 3.5 / 4.0);
    }

    #[test]
    fn log_loss_survives_extreme_logits() {
        let loss = of(&[(0.0, true), (-1000.0, true), (-1000.0, false)]).log_loss();
        assert!((loss - (2f64.ln() + 1000.0) / 3.0).abs() < 1e-9);
    }
}
