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
        if borders.get(middle) < value {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    low
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>, result: &Calibrated) -> Result<()> {
    let binning = job.binning;
    let logits = Reals::new(job.logits.view())?;
    let examples = Reals::new(job.examples.view())?;
    let positives = Reals::new(job.positives.view())?;
    let borders = job.borders.as_ref().map(|borders| Reals::new(borders.view())).transpose()?;
    let feature = match &job.feature {
        Some(feature) => Some((feature.values.host()?, feature.offsets.host()?)),
        None => None,
    };
    op.parallel_ranges(job.logits.view().len(), 1 << 13, &|range| {
        for at in range {
            let uncalibrated = 1.0 / (1.0 + (-(logits.get(at) + binning.logit_shift)).exp());
            let mut bin = match borders {
                Some(borders) => borders_below(borders, binning.bins - 1, uncalibrated),
                None => (((uncalibrated / binning.bin_width).ceil() - 1.0) as usize).min(binning.bins - 1),
            };
            if let Some((values, offsets)) = feature
                && offsets.get(at) < offsets.get(at + 1)
            {
                let value = values.get(offsets.get(at) as usize) as u64;
                bin += if value < binning.segments as u64 { (value as usize + 1) * binning.bins } else { 0 };
            }
            let seen = examples.get(bin);
            let blended = || positives.get(bin) / seen * binning.trust + uncalibrated * (1.0 - binning.trust);
            // SAFETY: both results are new and as long as the logits, and ranges do not overlap.
            unsafe {
                store(&result.predictions, at, if seen > binning.threshold { blended() } else { uncalibrated });
                result.bins.data::<i64>().add(at).write(bin as i64);
            }
        }
    });
    Ok(())
}
