//! Whether labels depend on the size of a column's numbers, on which number it is, or on both.
//!
//! The model is a local level: a number's logit is a random walk over the column's quantiles, plus an effect of its
//! own. A Kalman filter gives the likelihood of the labels for some sizes of each part.

/// The variances of logits that are tried.
const VARIANCES: [f64; 7] = [0.0, 0.005, 0.02, 0.08, 0.3, 1.2, 5.0];
/// The gains in log-likelihood that count as evidence. Missing a weak trend costs more than missing weak effects.
const TREND_GAIN: f64 = 1.0;
const OWN_GAIN: f64 = 2.0;
/// Numbers with effects of their own are probably ids, of which a few large ones can look like a trend.
const TREND_OF_IDS_GAIN: f64 = 5.0;

/// The rows that have one number.
pub struct Level {
    pub rows: f64,
    pub positives: f64,
}

pub struct Evidence {
    pub has_trend: bool,
    pub has_own_effects: bool,
}

/// `levels` are in the order of their numbers, and `rate` is the share of positive labels.
pub fn evidence(levels: &[Level], rate: f64) -> Evidence {
    let table = VARIANCES.map(|walk| VARIANCES.map(|own| log_likelihood(levels, rate, walk, own)));
    let best = |values: &[f64]| values.iter().copied().fold(f64::MIN, f64::max);
    let with_both = best(table.as_flattened());
    let has_own_effects = with_both - best(&table.map(|row| row[0])) > OWN_GAIN;
    let needed = if has_own_effects { TREND_OF_IDS_GAIN } else { TREND_GAIN };
    Evidence { has_trend: with_both - best(&table[0]) > needed, has_own_effects }
}

fn log_likelihood(levels: &[Level], rate: f64, walk: f64, own: f64) -> f64 {
    let all_rows: f64 = levels.iter().map(|level| level.rows).sum();
    let slope = rate * (1.0 - rate);
    let mut mean = 0.0;
    let mut variance = 1.0;
    let mut rows_before = 0.0;
    let mut sum = 0.0;
    for level in levels.iter().filter(|level| level.rows > 0.0) {
        variance += walk * (rows_before + level.rows) / 2.0 / all_rows;
        rows_before = level.rows;
        let surprise = (level.positives / level.rows - rate) / slope - mean;
        let spread = variance + own + 1.0 / (level.rows * slope);
        sum -= (spread.ln() + surprise * surprise / spread) / 2.0;
        let gain = variance / spread;
        mean += gain * surprise;
        variance *= 1.0 - gain;
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_have_a_trend_and_ids_have_their_own_effects() {
        let found = |share: fn(u32) -> f64| {
            let levels: Vec<_> = (0..100).map(|i| Level { rows: 100.0, positives: 100.0 * share(i) }).collect();
            let Evidence { has_trend, has_own_effects } = evidence(&levels, 0.5);
            (has_trend, has_own_effects)
        };
        assert_eq!(found(|_| 0.5), (false, false));
        assert_eq!(found(|i| 0.25 + f64::from(i) / 200.0), (true, false));
        assert_eq!(found(|i| 0.3 + 0.4 * f64::from(i % 2)), (false, true));
        assert_eq!(found(|i| 0.1 + f64::from(i) / 200.0 + 0.3 * f64::from(i % 2)), (true, true));
    }
}
