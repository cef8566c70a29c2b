//! What the lookups of training and inference share. `pooling.cuh` is the GPU's loop.

#[cfg(feature = "gpu")]
mod partition;
mod sum;

#[cfg(feature = "gpu")]
pub use partition::{BagPartition, GATHER_THREADS, POOL_THREADS, RowLanes};
pub use sum::{RowFormat, Sums, Term};

use crate::Pooling;
use crate::batch::{HostBatch, Span};
use crate::rows::TableRows;
use fbgemm_core::internal::lists;
use fbgemm_core::{Context, Result, Tensor};

/// A lookup on the CPU: each task checks the indices of a span, and then sums their rows.
pub struct HostLookup<'a> {
    pub batch: &'a HostBatch<'a>,
    pub weights: Option<&'a [f32]>,
    /// Perhaps uninitialised.
    pub output: &'a Tensor,
}

impl HostLookup<'_> {
    /// Writes all of the output, unless it fails. For a feature's index, `table` gives its rows, and `compute` works
    /// out sums of such rows.
    ///
    /// # Safety
    /// The rows must have been checked for the batch. The output must have the batch's shape, and nothing else may use
    /// it.
    pub unsafe fn run(
        &self,
        context: &Context,
        table: &(dyn Fn(usize) -> TableRows + Sync),
        compute: &(dyn Fn(usize, Sums<'_>) + Sync),
    ) -> Result<()> {
        let batch = self.batch;
        let plan = self.batch.checked.plan;
        let output_dtype = self.output.dtype();
        let output = |element: usize| self.output.data::<u8>().wrapping_add(element * output_dtype.size());
        if plan.pooling() == Pooling::None {
            let width = plan.output_width();
            for stray in batch.stray_lookups() {
                // SAFETY: the output has a row for each lookup.
                unsafe { output(stray.start * width).write_bytes(0, stray.len() * width * output_dtype.size()) };
            }
        }
        batch.for_each_span(context, &|span| {
            let terms = self.terms(span, table(span.feature_index))?;
            let dim = span.feature.table.dim;
            let first = span.lookups.start;
            let pooled = plan.pooling() != Pooling::None;
            let offsets = match pooled {
                true => batch
                    .offsets()
                    .collect(span.bags.start..span.bags.end + 1, |offset| offset as u32 - first as u32)?,
                false => lists::collect(0..terms.len() as u32 + 1)?,
            };
            let sums = Sums {
                dim,
                terms: &terms,
                offsets: &offsets,
                mean: plan.pooling() == Pooling::Mean,
                output: output(if pooled { span.output } else { first * dim }),
                output_dtype,
                output_stride: if pooled { span.output_stride } else { dim },
            };
            compute(span.feature_index, sums);
            Ok(())
        })
    }

    fn terms(&self, span: &Span<'_>, table: TableRows) -> Result<Vec<Term>> {
        let first = span.lookups.start;
        let rows = span.feature.table.rows as u64;
        // Indices that are all rows of the table need no branch.
        let mut all_in_bounds = !table.is_addressed();
        let mut terms = self.batch.indices.collect(span.lookups.clone(), |index| {
            all_in_bounds &= (index as u64) < rows;
            Term { row: table.in_buffer(index as usize), scale: 1.0 }
        })?;
        if !all_in_bounds {
            self.batch.for_each_row(span, span.lookups.clone(), |at, row| {
                // SAFETY: the rows were checked for this device and this many lookups.
                terms[at - first].row = row.map_or(std::ptr::null(), |row| unsafe { table.row(row, at) });
            });
        }
        if let Some(weights) = self.weights {
            terms.iter_mut().zip(&weights[first..]).for_each(|(term, &weight)| term.scale = weight);
        }
        Ok(terms)
    }
}
