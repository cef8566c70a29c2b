//! A batch as CPU kernels walk it: offsets sorted, and the bags cut into spans of even work.

use super::Checked;
use crate::bounds::BoundsErrors;
use crate::plan::{Feature, Pooling};
use fbgemm_core::internal::validate::Dense;
use fbgemm_core::internal::{HostInts, each_int, lists};
use fbgemm_core::{Context, DType, Result, Tensor};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

/// A span's rows and output stay in L2 between its passes over the columns.
const SPAN_ELEMENTS: usize = 1 << 17;
const SPAN_LOOKUPS: Range<usize> = 64..4096;

/// As the slice's method, on all of the context's threads.
pub(crate) fn is_sorted<T: PartialOrd + Sync>(context: &Context, list: &[T]) -> bool {
    let sorted = AtomicBool::new(true);
    context.parallel_ranges(list.len().saturating_sub(1), 1 << 16, &|pairs| {
        let later = &list[pairs.start + 1..];
        // Without an early exit this vectorises.
        let in_order = list[pairs].iter().zip(later).fold(true, |in_order, (a, b)| in_order & (a <= b));
        sorted.fetch_and(in_order, Ordering::Relaxed);
    });
    sorted.into_inner()
}

/// Consecutive bags of one feature.
pub struct Span<'a> {
    pub feature: &'a Feature,
    pub feature_index: usize,
    pub bags: Range<usize>,
    pub lookups: Range<usize>,
    /// Where the first bag's pooled output starts, and the step to the next bag's, in elements.
    pub output: usize,
    pub output_stride: usize,
}

/// One bag of a span.
pub struct Bag {
    pub index: usize,
    pub lookups: Range<usize>,
    /// Where its pooled output starts, and what pooling multiplies its sum by.
    pub output: usize,
    pub scale: f32,
}

/// A checked batch on the CPU.
pub struct HostBatch<'a> {
    pub checked: &'a Checked<'a>,
    pub indices: HostInts<'a>,
    pub weights: Option<&'a [f32]>,
    pub bounds_errors: BoundsErrors,
    given_offsets: HostInts<'a>,
    repaired_offsets: Option<Tensor>,
}

impl<'a> HostBatch<'a> {
    pub fn new(context: &Context, checked: &'a Checked<'a>) -> Result<Self> {
        let offsets = HostInts::new(checked.offsets.view())?;
        let bags = checked.bags;
        let end = checked.lookups as i64;
        let least_last = if checked.plan.allows_padding() { 0 } else { end };
        let is_in_range = offsets.get(0) >= 0 && (least_last..=end).contains(&offsets.get(bags));
        let needs_repair = !is_in_range || !each_int!(offsets, |list| is_sorted(context, list));
        let bounds_errors = BoundsErrors::default();
        let mut repaired_offsets = needs_repair.then(|| context.zeros(DType::I64, &[bags + 1])).transpose()?;
        if let Some(repaired) = &mut repaired_offsets {
            let repaired = repaired.view_mut().into_slice::<i64>()?;
            let mut prefix_max = 0;
            offsets.for_each(0..bags + 1, |bag, given| {
                let least = if bag == bags { prefix_max.max(least_last) } else { prefix_max };
                prefix_max = given.clamp(least, end);
                repaired[bag] = prefix_max;
                if prefix_max != given {
                    bounds_errors.offset(bag, given, prefix_max);
                }
            });
        }
        let weights = checked.weights.as_ref().map(Dense::view).map(|view| view.as_slice()).transpose()?;
        let indices = HostInts::new(checked.indices.view())?;
        Ok(Self { checked, indices, weights, bounds_errors, given_offsets: offsets, repaired_offsets })
    }

    /// The offsets after repair: sorted, and ending at the number of lookups unless padding is allowed.
    pub fn offsets(&self) -> HostInts<'_> {
        let repaired = self.repaired_offsets.as_ref().and_then(|tensor| HostInts::new(tensor.view()).ok());
        repaired.unwrap_or(self.given_offsets)
    }

    pub(crate) fn into_repaired_offsets(self) -> Option<Tensor> {
        self.repaired_offsets
    }

    /// The lookups before the first offset and those after the last, which belong to no bag.
    pub fn stray_lookups(&self) -> [Range<usize>; 2] {
        let offsets = self.offsets();
        [0..offsets.get(0) as usize, offsets.get(self.checked.bags) as usize..self.checked.lookups]
    }

    #[inline(always)]
    pub fn for_each_bag(&self, span: &Span<'_>, mut visit: impl FnMut(Bag)) {
        let offsets = self.offsets();
        let mean = self.checked.plan.pooling() == Pooling::Mean;
        for (i, index) in span.bags.clone().enumerate() {
            let lookups = offsets.get(index) as usize..offsets.get(index + 1) as usize;
            let scale = if mean { 1.0 / lookups.len().max(1) as f32 } else { 1.0 };
            visit(Bag { index, lookups, output: span.output + i * span.output_stride, scale });
        }
    }

    /// Calls `visit` with the position of each lookup in `lookups` and the row that it means, if any.
    #[inline(always)]
    pub fn for_each_row(&self, span: &Span<'_>, lookups: Range<usize>, mut visit: impl FnMut(usize, Option<usize>)) {
        let rows = span.feature.table.rows;
        self.indices.for_each(
            lookups,
            #[inline(always)]
            |at, index| {
                let row = if (index as u64) < rows as u64 {
                    Some(index as usize)
                } else if index == -1 {
                    None
                } else {
                    self.bounds_errors.index(span.feature_index, at, index, rows);
                    (rows > 0).then_some(0)
                };
                visit(at, row);
            },
        );
    }

    /// Spans of even work that together hold every bag once, in the order of the batch.
    pub(crate) fn spans(&self, context: &Context) -> Result<Vec<Span<'a>>> {
        let checked = self.checked;
        let offsets = self.offsets();
        let offset = |bag: usize| offsets.get(bag) as usize;
        // An empty bag costs about as much as a lookup, since it is written too.
        let work_before = |bag: usize| offset(bag) + bag;
        let share = work_before(checked.bags) / (4 * context.threads());

        let mut spans = Vec::new();
        for segment_index in 0..checked.plan.feature_count() * checked.ranks {
            let segment = checked.segment(segment_index);
            let feature_index = segment_index / checked.ranks;
            let feature = &checked.plan.features()[feature_index];
            let grain = share.min(SPAN_ELEMENTS / feature.table.dim).clamp(SPAN_LOOKUPS.start, SPAN_LOOKUPS.end);
            let first = segment.first_bag as usize;
            let output_stride = checked.output_stride(feature.table.dim);
            let mut start = first;
            let last = first + segment.bags as usize;
            while start < last {
                let mut end = start + 1;
                let mut high = last.min(start + grain);
                while end < high {
                    let middle = end.midpoint(high);
                    if work_before(middle) < work_before(start) + grain { end = middle + 1 } else { high = middle }
                }
                let lookups = offset(start)..offset(end);
                let output = segment.output + (start - first) * output_stride;
                lists::reserve(&mut spans, 1)?;
                spans.push(Span { feature, feature_index, bags: start..end, lookups, output, output_stride });
                start = end;
            }
        }
        Ok(spans)
    }

    /// Runs `task` in parallel on spans that together hold every bag once, and returns one of its errors.
    pub fn for_each_span(&self, context: &Context, task: &(dyn Fn(&Span<'_>) -> Result<()> + Sync)) -> Result<()> {
        let checked = self.checked;
        let spans = self.spans(context)?;
        // Waking threads takes longer than a few hundred lookups.
        let is_small = (checked.lookups + checked.bags) * checked.plan.max_dim() < 1 << 15;
        let per_task = if is_small { spans.len().max(1) } else { 1 };
        let failure = OnceLock::new();
        context.parallel_ranges(spans.len(), per_task, &|range| {
            if let Err(error) = spans[range].iter().try_for_each(task) {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}
