//! The lookup on the CPU: each task checks the indices of a span, and then sums their rows.

use crate::{Call, NAME};
use fbgemm_core::backend::Shared;
use fbgemm_core::{Context, Result};
use fbgemm_tbe_common::batch::{HostBatch, Span};
use fbgemm_tbe_common::sum::{Sums, Term};
use fbgemm_tbe_common::{Pooling, Resolver, Saved};

pub(crate) fn run(context: &Context, call: Call<'_>) -> Result<Option<Saved<'static>>> {
    let (batch, plan) = (HostBatch::new(context, call.batch)?, call.batch.plan);
    let weights = call.weights.map(|weights| weights.as_slice()).transpose()?;
    let output = Shared(call.output.data::<u8>());
    if plan.pooling() == Pooling::None {
        // SAFETY: the output has a row for each lookup, and the stray ones come first.
        unsafe {
            output.at(0).write_bytes(0, batch.stray_lookups() * plan.output_width() * plan.output_dtype().size())
        };
    }
    batch.for_each_span(context, &|span| look_up(context, &batch, span, &call.rows, weights, &output));
    batch.repairs.finish(NAME, plan.bounds_check(), call.warning)?;

    let step = call.step.map(|step| step.as_slice::<i64>()).transpose()?.map_or(1, |step| step[0]);
    call.save.then(|| Saved::from_host_batch(context, &batch, step)).transpose()
}

fn look_up(
    context: &Context,
    batch: &HostBatch<'_>,
    span: &Span<'_>,
    rows: &Resolver,
    weights: Option<&[f32]>,
    output: &Shared<u8>,
) {
    let (plan, table, first) = (batch.checked.plan, span.feature.table, span.lookups.start);
    let (start, row_bytes) = (table.start * plan.table_dtype().size(), table.dim * plan.table_dtype().size());
    let mut terms = vec![Term { row: std::ptr::null(), scale: 1.0 }; span.lookups.len()];
    batch.for_each_row(span, span.lookups.clone(), |at, row| {
        if let Some(row) = row {
            // SAFETY: the rows were checked for this device and this many lookups.
            terms[at - first].row = unsafe { rows.row(start + row * row_bytes, at) };
        }
    });
    if let Some(weights) = weights {
        terms.iter_mut().zip(&weights[first..]).for_each(|(term, &weight)| term.scale = weight);
    }

    let (borders, place, output_stride) = if plan.pooling() == Pooling::None {
        ((0..=terms.len() as u32).collect(), first * table.dim, table.dim)
    } else {
        let mut borders = vec![0; span.bags.len() + 1];
        let offsets = span.bags.start..span.bags.end + 1;
        batch.offsets().for_each(offsets, |bag, offset| borders[bag - span.bags.start] = offset as u32 - first as u32);
        (borders, span.output, span.output_stride)
    };
    let sums = Sums {
        dtype: plan.table_dtype(),
        dim: table.dim,
        terms: &terms,
        borders: &borders,
        mean: plan.pooling() == Pooling::Mean,
        output: output.at(place * plan.output_dtype().size()),
        output_dtype: plan.output_dtype(),
        output_stride,
    };
    // SAFETY: every term is a row of the table, and no other span has these bags or these lookups.
    unsafe { sums.compute(context) };
}
