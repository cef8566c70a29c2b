//! A task takes some whole features.

use super::Job;
use fbgemm_core::Result;
use fbgemm_core::internal::backend::Shared;
use fbgemm_segments::{Ints, Operator, check};

/// The bags that a task should describe.
const TASK_BAGS: usize = 1 << 16;

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let &Job { features, ranks, sample_bits, width, .. } = job;
    let name = job.first_bags.name();
    let first_bags = job.first_bags.host()?;
    let first_samples = job.first_samples.host()?;
    let first_outputs = job.first_outputs.host()?;
    let first_columns = job.first_columns.as_ref().map(Ints::host).transpose()?;
    let outputs = Shared(job.outputs.data::<i64>());
    let words = Shared(job.words.data::<u32>());
    op.try_ranges(features, features.div_ceil(job.bags / TASK_BAGS + 1), &|task_features| {
        for feature in task_features {
            let width = first_columns.map_or(width, |first| first.get(feature + 1).wrapping_sub(first.get(feature)));
            let first_sample = |rank: usize| first_samples.get(feature * (ranks + 1) + rank);
            let bags = first_bags.get(feature) as usize..first_bags.get(feature + 1) as usize;
            let mut rank = 0;
            for (sample, bag) in (0i64..).zip(bags) {
                check::index(name, feature, sample, 1 << sample_bits)?;
                while rank + 1 < ranks && first_sample(rank + 1) <= sample {
                    rank += 1;
                }
                let within = sample.wrapping_sub(first_sample(rank)).wrapping_mul(width);
                // SAFETY: the first bags have been checked to divide the results among the features.
                unsafe {
                    outputs.at(bag).write(first_outputs.get(rank * features + feature).wrapping_add(within));
                    words.at(bag).write((feature as u32) << sample_bits | sample as u32);
                }
            }
        }
        Ok(())
    })
}
