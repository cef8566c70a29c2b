//! The CPU takes the loops of general attention.

use super::{Job, NAME, PoolGradients};
use crate::attention::{Names, SoftmaxResults};
use crate::{Attended, Attention};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::lists;
use fbgemm_core::{Result, View};
use fbgemm_segments::Operator;

const NAMES: Names = Names { operator: NAME, key_offsets: "offsets", ..Names::FBGEMM };

impl Job<'_> {
    fn with_attention<T>(&self, body: impl FnOnce(Attention<'_>) -> Result<T>) -> Result<T> {
        let pool = self.pool;
        let query_offsets = lists::collect(0..self.offsets.len() as i32)?;
        let attention = Attention::new(pool.queries, pool.keys, pool.values.unwrap_or(pool.keys), self.offsets.view());
        body(attention.query_offsets(&query_offsets).softmax().alpha(self.alpha).named(NAMES))
    }
}

pub(super) fn forward(op: &Operator<'_>, job: &Job<'_>) -> Result<Attended> {
    job.with_attention(|attention| attention.run(op))
}

pub(super) fn backward(
    op: &Operator<'_>,
    job: &Job<'_>,
    results: SoftmaxResults<'_>,
    output_gradient: View<'_>,
) -> Result<PoolGradients> {
    let gradients = job.with_attention(|attention| attention.backward_of(op, Some(results), output_gradient))?;
    if job.pool.values.is_some() {
        return Ok(PoolGradients { queries: gradients.queries, keys: gradients.keys, values: Some(gradients.values) });
    }
    let dtype = gradients.keys.dtype();
    let keys = Shared(gradients.keys.data::<u8>());
    let values = Shared(gradients.values.data::<u8>());
    op.parallel_ranges(gradients.keys.view().len(), 1 << 16, &|range| {
        let byte = range.start * dtype.size();
        let terms = [keys.at(byte).cast_const(), values.at(byte).cast_const()];
        // SAFETY: both are new tensors of one shape and type, and the ranges are disjoint.
        unsafe { fbgemm_simd::combine(op, dtype, false, terms, keys.at(byte), range.len()) };
    });
    Ok(PoolGradients { queries: gradients.queries, keys: gradients.keys, values: None })
}
