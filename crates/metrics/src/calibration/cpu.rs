//! Tasks take ranges of logits.

use super::{Calibrated, Job};
use crate::reals::{Reals, store};
use fbgemm_core::Result;
use fbgemm_segments::Operator;

/// How many of `count` rising borders are below `value`.
fn borders_below(borders: Reals<'_>, count: usize, value: f64) -> usize {
    let mut low = 0;
    let mut high = count;
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if borders.get(middle) < value { (middle + 1, high) } else { (low, middle) };
    }
    low
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>, result: &Calibrated) -> Result<()> {
    let rule = job.rule;
    let logits = Reals::new(job.logits.view())?;
    let examples = Reals::new(job.counts[0].view())?;
    let positives = Reals::new(job.counts[1].view())?;
    let borders = job.borders.as_ref().map(|borders| Reals::new(borders.view())).transpose()?;
    let feature = match &job.feature {
        Some((values, offsets)) => Some((values.host()?, offsets.host()?)),
        None => None,
    };
    op.parallel_ranges(job.logits.view().len(), 1 << 13, &|range| {
        for at in range {
            let plain = 1.0 / (1.0 + (-(logits.get(at) + rule.shift)).exp());
            let mut bin = match borders {
                Some(borders) => borders_below(borders, rule.bins - 1, plain),
                None => (((plain / rule.width).ceil() - 1.0) as usize).min(rule.bins - 1),
            };
            if let Some((values, offsets)) = feature.filter(|(_, offsets)| offsets.get(at) < offsets.get(at + 1)) {
                let value = values.get(offsets.get(at) as usize) as u64;
                bin += if value < rule.segments as u64 { (value as usize + 1) * rule.bins } else { 0 };
            }
            let seen = examples.get(bin);
            let blended = || positives.get(bin) / seen * rule.trust + plain * (1.0 - rule.trust);
            // SAFETY: both results are new and as long as the logits, and ranges do not overlap.
            unsafe {
                store(&result.predictions, at, if seen > rule.threshold { blended() } else { plain });
                result.bins.data::<i64>().add(at).write(bin as i64);
            }
        }
    });
    Ok(())
}
