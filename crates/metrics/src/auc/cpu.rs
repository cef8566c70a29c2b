//! Tasks reduce chunks of a fixed length, which are then joined in order, so the result does not depend on the threads.

use super::{Curve, Job};
use crate::reals::{Reals, store};
use fbgemm_core::{Result, Tensor};
use fbgemm_segments::{Operator, check};
use std::sync::OnceLock;

const CHUNK: usize = 1 << 14;

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>, areas: &Tensor) -> Result<()> {
    let order = job.order.host()?;
    let labels = Reals::new(job.labels)?;
    let weights = Reals::new(job.weights)?;
    let samples = job.samples;
    let chunks_per_task = job.samples.div_ceil(CHUNK);
    let chunks = vec![OnceLock::new(); job.tasks * chunks_per_task];
    op.try_ranges(chunks.len(), 1, &|chunk| {
        let row = chunk.start / chunks_per_task * samples;
        let first = chunk.start % chunks_per_task * CHUNK;
        let mut curve = Curve::default();
        for rank in first..samples.min(first + CHUNK) {
            let at = row + check::index("indices", row + rank, order.get(row + rank), samples)?;
            let label = labels.get(at);
            let weight = weights.get(at);
            let false_positives = weight * (1.0 - label);
            let true_positives = weight * label;
            // The curve starts at the first sample's point.
            curve = curve.followed_by(Curve {
                false_positives,
                true_positives,
                area: if rank == 0 { 0.0 } else { 0.5 * false_positives * true_positives },
            });
        }
        chunks[chunk.start].get_or_init(|| curve);
        Ok(())
    })?;
    for task in 0..job.tasks {
        let own = chunks[task * chunks_per_task..][..chunks_per_task].iter().filter_map(OnceLock::get);
        let curve = own.fold(Curve::default(), |curve, next| curve.followed_by(*next));
        let all_pairs = curve.false_positives * curve.true_positives;
        // SAFETY: the result is new, and has an element for each task.
        unsafe { store(areas, task, if all_pairs == 0.0 { 0.5 } else { curve.area / all_pairs }) };
    }
    Ok(())
}
