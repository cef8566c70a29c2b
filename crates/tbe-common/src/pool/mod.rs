//! What the lookups of training and inference share. `stream.cuh` is the GPU's loop.

#[cfg(feature = "gpu")]
mod spread;
mod sum;

#[cfg(feature = "gpu")]
pub use spread::Spread;
pub use sum::{RowFormat, Sums, Term};

use crate::Pooling;
use crate::batch::{HostBatch, Span};
use crate::rows::Resolver;
use fbgemm_core::{Context, Tensor};

/// A lookup on the CPU: each task checks the indices of a span, and then sums their rows.
pub struct HostLookup<'a> {
    pub batch: &'a HostBatch<'a>,
    pub rows: Resolver,
    pub weights: Option<&'a [f32]>,
    /// Perhaps uninitialised.
    pub output: &'a Tensor,
}

impl HostLookup<'_> {
    /// Writes all of the output. For a feature's number, `place` gives the start of its table and the size of a row,
    /// in bytes, and `compute` works out sums of such rows.
    ///
    /// # Safety
    /// The rows must have been checked for the batch, and hold what `place` says. The output must have the batch's
    /// shape, and nothing else may use it.
    pub unsafe fn run(
        &self,
        context: &Context,
        place: &(dyn Fn(usize) -> [usize; 2] + Sync),
        compute: &(dyn Fn(usize, Sums<'_>) + Sync),
    ) {
        let (batch, plan, output_dtype) = (self.batch, self.batch.checked.plan, self.output.dtype());
        let output = |element: usize| self.output.data::<u8>().wrapping_add(element * output_dtype.size());
        if plan.pooling() == Pooling::None {
            // SAFETY: the output has a row for each lookup, and the stray ones come first.
            unsafe { output(0).write_bytes(0, batch.stray_lookups() * plan.output_width() * output_dtype.size()) };
        }
        batch.for_each_span(context, &|span| {
            let (terms, dim, first) =
                (self.terms(span, place(span.feature_index)), span.feature.table.dim, span.lookups.start);
            let (borders, start, output_stride) = if plan.pooling() == Pooling::None {
                ((0..=terms.len() as u32).collect(), first * dim, dim)
            } else {
                let offsets = span.bags.start..span.bags.end + 1;
                (
                    batch.offsets().collect(offsets, |offset| offset as u32 - first as u32),
                    span.output,
                    span.output_stride,
                )
            };
            let (mean, output) = (plan.pooling() == Pooling::Mean, output(start));
            compute(
                span.feature_index,
                Sums { dim, terms: &terms, borders: &borders, mean, output, output_dtype, output_stride },
            );
        });
    }

    fn terms(&self, span: &Span<'_>, [start, row_bytes]: [usize; 2]) -> Vec<Term> {
        let (first, rows, table) =
            (span.lookups.start, span.feature.table.rows as u64, self.rows.tables.wrapping_add(start));
        // Indices that are all rows of the table need no branch.
        let mut plain = !self.rows.is_addressed();
        let mut terms = self.batch.indices.collect(span.lookups.clone(), |index| {
            plain &= (index as u64) < rows;
            Term { row: table.wrapping_add((index as usize).wrapping_mul(row_bytes)), scale: 1.0 }
        });
        if !plain {
            self.batch.for_each_row(span, span.lookups.clone(), |at, row| {
                // SAFETY: the rows were checked for this device and this many lookups.
                terms[at - first].row =
                    row.map_or(std::ptr::null(), |row| unsafe { self.rows.row(start + row * row_bytes, at) });
            });
        }
        if let Some(weights) = self.weights {
            terms.iter_mut().zip(&weights[first..]).for_each(|(term, &weight)| term.scale = weight);
        }
        terms
    }
}
