//! How well logits predict labels.

/// The chance that a positive row scores above a negative one, where a tie counts half.
pub fn auc(scored: &mut [(f32, bool)]) -> f64 {
    scored.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut wins = 0.0;
    let mut negatives = 0.0;
    for tied in scored.chunk_by(|a, b| a.0 == b.0) {
        let positives = tied.iter().filter(|(_, label)| *label).count() as f64;
        let others = tied.len() as f64 - positives;
        wins += positives * (negatives + others / 2.0);
        negatives += others;
    }
    wins / (negatives * (scored.len() as f64 - negatives))
}

/// The mean negative log-likelihood.
pub fn log_loss(scored: &[(f32, bool)]) -> f64 {
    let loss = |&(logit, label): &(f32, bool)| {
        let against = f64::from(if label { -logit } else { logit });
        against.max(0.0) + (-against.abs()).exp().ln_1p()
    };
    scored.iter().map(loss).sum::<f64>() / scored.len() as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auc_counts_ties_as_half() {
        assert_eq!(auc(&mut [(3.0, true), (1.0, false), (2.0, true), (2.0, false)]), 3.5 / 4.0);
    }

    #[test]
    fn log_loss_survives_extreme_logits() {
        assert!(
            (log_loss(&[(0.0, true), (-1000.0, true), (-1000.0, false)]) - (2f64.ln() + 1000.0) / 3.0).abs() < 1e-9
        );
    }
}
