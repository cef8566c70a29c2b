//! Sorting a batch's lookups on the CPU, one table at a time.
//!
//! A table's rows have fewer bits than the keys of all tables, so they take fewer passes. Most tables are sorted by one
//! thread, whose cache holds their lookups. Only one with more than a thread's share is sorted by all threads.

use super::{GradientRow, Saved, SavedHeader, has_row_per_lookup};
use crate::Pooling;
use crate::batch::{HostBatch, Span};
use fbgemm_core::internal::backend::Shared;
use fbgemm_core::internal::lists;
use fbgemm_core::internal::sort::{Key, Pair, RadixSort, sort_on_this_thread};
use fbgemm_core::{Context, Result};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Waking threads takes longer than sorting this many lookups.
const FEW_LOOKUPS: usize = 1 << 11;
/// Threads share no table that has at most this many.
const SHARED_ABOVE: usize = 1 << 16;

/// The lookups of one table.
struct TableLookups<'a> {
    /// In the order of the batch.
    spans: &'a [Span<'a>],
    /// Where they start among the sorted lookups, until those that mean no row are moved to the end.
    start: usize,
    count: usize,
    without_row: AtomicUsize,
}

impl TableLookups<'_> {
    /// Each span, with the number of lookups in those before it.
    fn numbered_spans(&self) -> impl Iterator<Item = (usize, &Span<'_>)> {
        self.spans.iter().scan(0, |end, span| Some((std::mem::replace(end, *end + span.lookups.len()), span)))
    }

    /// The bits of a row's number in the table, and of the number of rows, which stands for none.
    fn bits(&self) -> u32 {
        self.spans[0].feature.table.rows.max(1).ilog2() + 1
    }
}

/// Writes the parts of a new `Saved`, which nothing else can reach yet.
struct Sorter<'a, K> {
    batch: &'a HostBatch<'a>,
    gradient_rows: Shared<GradientRow>,
    keys: Shared<K>,
    positions: Shared<u32>,
}

/// Writes every part of `saved`.
///
/// # Safety
/// It must be new, and made for this batch, with keys of this type.
pub(super) unsafe fn sort<K: Key>(
    context: &Context,
    batch: &HostBatch<'_>,
    saved: &Saved<'_>,
    step: i64,
) -> Result<()> {
    let offsets = saved.layout.byte_offsets();
    let sorter = Sorter::<K> {
        batch,
        gradient_rows: Shared(saved.pointer(offsets.gradient_rows)),
        keys: Shared(saved.pointer(offsets.keys)),
        positions: Shared(saved.pointer(offsets.positions)),
    };
    // A table without rows has the same first row as the next.
    let table_of = |span: &Span<'_>| (span.feature.table.first_row, span.feature.table.rows);
    let mut spans = batch.spans(context)?;
    spans.sort_unstable_by_key(|span| (table_of(span), span.bags.start));
    let mut tables = Vec::new();
    let mut start = 0;
    for spans in spans.chunk_by(|a, b| table_of(a) == table_of(b)) {
        let count = spans.iter().map(|span| span.lookups.len()).sum();
        tables.push(TableLookups { spans, start, count, without_row: AtomicUsize::new(0) });
        start += count;
    }

    let lookups = saved.layout.lookups;
    let share = SHARED_ABOVE.max(lookups / context.threads());
    let (shared, mut single): (Vec<_>, Vec<_>) = tables.iter().partition(|table| table.count > share);
    shared.into_iter().try_for_each(|table| sorter.sort_together(context, table))?;
    // The last tasks are the shortest.
    single.sort_unstable_by_key(|table| std::cmp::Reverse(table.count));
    let per_task = if lookups + batch.checked.bags < FEW_LOOKUPS { single.len().max(1) } else { 1 };
    let failure = OnceLock::new();
    context.parallel_ranges(single.len(), per_task, &|range| {
        if let Err(error) = single[range].iter().try_for_each(|table| sorter.sort_alone(table)) {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)?;
    // SAFETY: the caller's promise, and every table has been sorted.
    unsafe {
        sorter.finish(&tables);
        saved.pointer::<SavedHeader>(0).write(SavedHeader { step, refused: 0 });
    }
    Ok(())
}

impl<K: Key> Sorter<'_, K> {
    fn sort_alone(&self, table: &TableLookups<'_>) -> Result<()> {
        let mut pairs = lists::with_capacity::<Pair<K>>(2 * table.count)?;
        let buffers = [0, table.count].map(|start| Shared(pairs.as_mut_ptr().wrapping_add(start)));
        // SAFETY: each buffer has room for the table's lookups, and its spans fill the first.
        unsafe {
            for (before, span) in table.numbered_spans() {
                self.write_span(table, span, buffers[0].at(before));
            }
            sort_on_this_thread(buffers, table.count, table.bits(), self.store(table));
        }
        Ok(())
    }

    fn sort_together(&self, context: &Context, table: &TableLookups<'_>) -> Result<()> {
        let sort = RadixSort::<K>::new(context, table.count)?;
        let input = sort.input();
        let spans: Vec<_> = table.numbered_spans().collect();
        context.parallel_for(spans.len(), &|i| {
            let (before, span) = spans[i];
            // SAFETY: the input has room for the table's lookups, which its spans tile.
            unsafe { self.write_span(table, span, input.at(before)) };
        });
        // SAFETY: the spans have filled the input.
        unsafe { sort.run_into(context, table.bits(), self.store(table)) };
        Ok(())
    }

    /// What puts the table's sorted pairs in their place. It must get each slot below the table's count at most once.
    fn store(&self, table: &TableLookups<'_>) -> impl Fn(usize, Pair<K>) + Copy + Sync + use<K> {
        let first_row = table.spans[0].feature.table.first_row;
        let keys = Shared(self.keys.at(table.start));
        let positions = Shared(self.positions.at(table.start));
        // SAFETY: the tables' ranges are disjoint and inside the lists, and a sort gives each slot to one pair.
        move |slot, pair| unsafe {
            keys.at(slot).write(K::new(first_row + pair.key.get()));
            positions.at(slot).write(pair.value);
        }
    }

    /// Writes the span's gradient rows, and the row and the position of each of its lookups.
    ///
    /// # Safety
    /// `pairs` must have room for those. No other thread may have the span.
    unsafe fn write_span(&self, table: &TableLookups<'_>, span: &Span<'_>, pairs: *mut Pair<K>) {
        let batch = self.batch;
        let layout = span.feature.table;
        let per_lookup = has_row_per_lookup(batch.checked);
        let pooled = batch.checked.plan.pooling() != Pooling::None;
        let gradient_rows = self.gradient_rows.0;
        let pairs = pairs.wrapping_sub(span.lookups.start);
        let mut without_row = 0;
        batch.for_each_bag(span, |bag| {
            if !per_lookup {
                // SAFETY: each bag is in one span.
                unsafe { gradient_rows.add(bag.index).write(GradientRow::new(bag.output, bag.scale)) };
            }
            // SAFETY: offsets are sorted, so each lookup is in one bag.
            batch.for_each_row(span, bag.lookups, |at, row| unsafe {
                without_row += usize::from(row.is_none());
                let value = if per_lookup { at } else { bag.index } as u32;
                pairs.wrapping_add(at).write(Pair { key: K::new(row.unwrap_or(layout.rows)), value });
                if per_lookup {
                    let scale = batch.weights.map_or(bag.scale, |weights| bag.scale * weights[at]);
                    let start = if pooled { bag.output } else { at * layout.dim };
                    gradient_rows.add(at).write(GradientRow::new(start, scale));
                }
            });
        });
        table.without_row.fetch_add(without_row, Ordering::Relaxed);
    }

    /// Closes the gaps of the lookups that mean no row, and puts those last, with the ones that are in no bag.
    ///
    /// # Safety
    /// All tables must have been sorted.
    unsafe fn finish(&self, tables: &[TableLookups<'_>]) {
        let checked = self.batch.checked;
        let mut end = 0;
        // SAFETY: the tables' ranges are inside the lists, and move only towards their start. Lookups in no bag have a
        // gradient row each if lookups do.
        unsafe {
            for table in tables {
                let kept = table.count - table.without_row.load(Ordering::Relaxed);
                if end < table.start {
                    self.keys.at(end).copy_from(self.keys.at(table.start), kept);
                    self.positions.at(end).copy_from(self.positions.at(table.start), kept);
                }
                end += kept;
            }
            for at in end..checked.lookups {
                self.keys.at(at).write(K::new(checked.plan.rows()));
                self.positions.at(at).write(0);
            }
            if has_row_per_lookup(checked) {
                for stray in self.batch.stray_lookups() {
                    self.gradient_rows.at(stray.start).write_bytes(0, stray.len());
                }
            }
        }
    }
}
