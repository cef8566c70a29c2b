//! The launches of one call on a GPU.

pub(super) use super::reductions::sum_heads;

use super::work::Work;
use super::{Job, hopper, portable, reductions};
use fbgemm_core::Result;
use fbgemm_gpu::Stream;
use fbgemm_segments::Operator;

/// The forward pass, or the backward pass if the problem has an output gradient.
pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    Stream::run(op, |stream| {
        let mut problem = job.problem;
        let _summaries = reductions::summarize_intervals(stream, &mut problem)?;
        let _deltas = reductions::find_deltas(stream, &mut problem)?;
        if !job.is_portable && hopper::try_run(op, stream, job, &problem)? {
            return Ok(());
        }
        let tile_rows = portable::tile_rows(&problem, job.batch.len());
        let work = Work::launch(op, stream, job, tile_rows)?;
        if !problem.is_backward() {
            return portable::launch(stream, &problem, &work, portable::Pass::Output);
        }
        portable::launch(stream, &problem, &work, portable::Pass::QueryGradient)?;
        portable::launch(stream, &problem, &work, portable::Pass::KeyGradient)?;
        portable::launch(stream, &problem, &work, portable::Pass::ValueGradient)
    })
}
