//! Tables in a store, as a source of rows for the training step.
//!
//! A batch runs on small tables with copies of its distinct rows, which its update then writes back.

use super::layout::{Layout, Part};
use crate::distinct::{Distinct, host_context, on_host};
use crate::store::Store;
use fbgemm_core::internal::{lists, lock};
use fbgemm_core::{Context, DType, Device, Error, Result, Tensor, View};
use fbgemm_tbe_common::{Batch, BoundsCheck, Plan, Saved};
use fbgemm_tbe_training::{Access, Backward, Hold, ReadRows, Reading, Slots, WriteRows, Writing};
use fbgemm_tbe_training_backward::Slot;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

/// The rows of a module, and their optimizer state.
pub(super) struct StoredRows {
    pub layout: Layout,
    pub store: Store,
    /// Changes whenever a row does.
    pub version: u64,
    /// Tells this module's forward calls from those of others.
    identity: u64,
}

fn next_version() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed)
}

/// Copies of some rows of every table.
struct Gathered {
    /// A flat tensor on the device for each part that was asked for.
    parts: Vec<Tensor>,
    /// How many of each table's rows do not exist yet.
    absent: Vec<usize>,
    /// The module's version when they were made.
    version: u64,
}

/// The small tables of a forward call, or of several that were merged. It is that call's [`Hold`].
pub(super) struct Compact {
    module: u64,
    pub plan: Plan,
    ids: Vec<Vec<i64>>,
    /// Merged calls have none.
    batch: Option<CompactBatch>,
    /// Whoever uses it takes it, so that an update which fails leaves no changed copies behind.
    gathered: Mutex<Option<Gathered>>,
}

/// A batch in terms of the small tables.
struct CompactBatch {
    indices: Tensor,
    offsets: Tensor,
    sizes: Option<Vec<usize>>,
}

fn other_module_error() -> Error {
    Error::bad_argument("pending", "`pending` comes from a forward call of another module")
}

impl Compact {
    pub fn of(hold: Option<&Hold>) -> Result<&Self> {
        hold.and_then(|hold| hold.downcast_ref()).ok_or_else(other_module_error)
    }

    pub fn batch<'a>(&'a self, weights: Option<View<'a>>) -> Result<Batch<'a>> {
        let CompactBatch { indices, offsets, sizes } = self.batch.as_ref().ok_or_else(other_module_error)?;
        Ok(Batch::from_parts(indices.view(), offsets.view(), weights, sizes.as_deref()))
    }

    fn replace_gathered(&self, gathered: Option<Gathered>) -> Option<Gathered> {
        std::mem::replace(&mut lock(&self.gathered), gathered)
    }
}

impl StoredRows {
    pub fn new(layout: Layout, store: Store) -> Self {
        Self { layout, store, version: next_version(), identity: next_version() }
    }

    /// Notes that rows are about to change, so that copies of them are made anew.
    pub fn touch(&mut self) {
        self.version = next_version();
    }

    /// Brings a batch's rows from the disk into RAM, as far as they fit.
    pub fn prefetch(&mut self, context: &Context, batch: &Batch<'_>) -> Result<()> {
        let distinct = Distinct::new(context, &self.layout.plan, batch, self.layout.growing)?;
        self.gather(context, &distinct.ids, 0).map(drop)
    }

    fn compact(&self, ids: Vec<Vec<i64>>, batch: Option<CompactBatch>) -> Result<Compact> {
        let plan = self.layout.plan.with_rows(ids.iter().map(Vec::len)).bounds_check(BoundsCheck::Ignore).build()?;
        Ok(Compact { module: self.identity, plan, ids, batch, gathered: Mutex::new(None) })
    }

    fn compact_of<'a>(&self, hold: Option<&'a Hold>) -> Result<&'a Compact> {
        let compact = Compact::of(hold)?;
        if compact.module != self.identity {
            return Err(other_module_error());
        }
        Ok(compact)
    }

    /// Takes current copies of a hold's rows, with at least their first `parts` parts.
    fn take_gathered(&mut self, context: &Context, compact: &Compact, parts: usize) -> Result<Gathered> {
        match compact.replace_gathered(None) {
            Some(gathered) if gathered.version == self.version && gathered.parts.len() >= parts => Ok(gathered),
            _ => self.gather(context, &compact.ids, parts),
        }
    }

    /// The first `parts` parts of these rows.
    fn gather(&mut self, context: &Context, ids: &[Vec<i64>], parts: usize) -> Result<Gathered> {
        let host = host_context(context);
        let layout = &self.layout;
        let mut absent = vec![0; ids.len()];
        let tensor = |part: &Part| {
            let lengths = ids.iter().zip(layout.plan.tables()).map(|(ids, table)| ids.len() * part.len(table.dim));
            host.zeros(part.dtype, &[lengths.sum()])
        };
        let mut tensors = layout.parts[..parts].iter().map(tensor).collect::<Result<Vec<_>>>()?;
        let mut rest = tensors.iter_mut().map(|tensor| tensor.view_mut().into_bytes()).collect::<Result<Vec<_>>>()?;
        for (table, ids) in ids.iter().enumerate() {
            let ranges = layout.ranges(table);
            absent[table] =
                self.store.read(&host, table, ids, &|t, id, row| layout.initialize(t, id, row), |position, row| {
                    for (bytes, range) in rest.iter_mut().zip(&ranges) {
                        bytes[position * range.len()..][..range.len()].copy_from_slice(&row[range.clone()]);
                    }
                })?;
            rest = rest.into_iter().zip(ranges).map(|(bytes, range)| &mut bytes[ids.len() * range.len()..]).collect();
        }
        if context.device() != Device::Cpu {
            tensors = tensors.iter().map(|tensor| context.copy(tensor)).collect::<Result<_>>()?;
        }
        Ok(Gathered { parts: tensors, absent, version: self.version })
    }

    /// Writes back what `gather` gave for all parts.
    fn scatter(&mut self, context: &Context, ids: &[Vec<i64>], gathered: &Gathered) -> Result<()> {
        let tensors = gathered.parts.iter().map(|part| on_host(context, part.view())).collect::<Result<Vec<_>>>()?;
        let mut rest = tensors.iter().map(|tensor| tensor.view().as_bytes()).collect::<Result<Vec<_>>>()?;
        self.touch();
        let host = host_context(context);
        for (table, ids) in ids.iter().enumerate() {
            let ranges = self.layout.ranges(table);
            // Every byte is replaced, so new rows need no initial values.
            self.store.write(&host, table, ids, &|_, _, _| {}, |position, row| {
                for (bytes, range) in rest.iter().zip(&ranges) {
                    row[range.clone()].copy_from_slice(&bytes[position * range.len()..][..range.len()]);
                }
            })?;
            rest = rest.into_iter().zip(ranges).map(|(bytes, range)| &bytes[ids.len() * range.len()..]).collect();
        }
        Ok(())
    }

    /// The ids that seed the rows' stochastic rounding. Rows of F32 are never rounded.
    fn row_ids(&self, context: &Context, compact: &Compact) -> Result<Option<Tensor>> {
        if compact.plan.table_dtype() == DType::F32 {
            return Ok(None);
        }
        let mut row_ids = lists::with_capacity(compact.plan.rows())?;
        for (table, ids) in compact.ids.iter().enumerate() {
            row_ids.extend(ids.iter().map(|&id| self.layout.row_id(table, id) as i64));
        }
        context.copy(&row_ids).map(Some)
    }
}

impl ReadRows for &mut StoredRows {
    fn read<T>(
        self,
        context: &Context,
        batch: &Batch<'_>,
        access: Access<'_>,
        read: impl FnOnce(Reading<'_>) -> Result<T>,
    ) -> Result<(T, Option<Hold>)> {
        let weights = batch.weights();
        let sizes = batch.batch_sizes();
        let hold: Hold = match access {
            Access::Again(hold) => hold.cloned().ok_or_else(other_module_error)?,
            Access::Lookup | Access::Forward => {
                let Distinct { ids, indices, offsets } =
                    Distinct::new(context, &self.layout.plan, batch, self.layout.growing)?;
                let sizes = sizes.map(<[usize]>::to_vec);
                Arc::new(self.compact(ids, Some(CompactBatch { indices, offsets, sizes }))?)
            }
        };
        let compact = self.compact_of(Some(&hold))?;
        let parts = if matches!(access, Access::Lookup) { 1 } else { self.layout.parts.len() };
        let gathered = self.take_gathered(context, compact, parts)?;
        let mut copies = self.layout.parts.iter().zip(&gathered.parts);
        let prev_iter = copies.find(|(part, _)| part.slot == Some(Slot::PrevIter)).map(|(_, values)| values.view());
        let result =
            read(Reading::new(&compact.plan, compact.batch(weights)?, (&gathered.parts[0]).into(), prev_iter))?;
        compact.replace_gathered(Some(gathered));
        Ok((result, matches!(access, Access::Forward).then_some(hold)))
    }
}

impl WriteRows for &mut StoredRows {
    fn merge(&mut self, context: &Context, batches: &[Backward<'_>]) -> Result<(Saved<'static>, Tensor)> {
        let calls = batches.iter().map(|(saved, _)| self.compact_of(saved.hold())).collect::<Result<Vec<_>>>()?;
        let mut ids = Vec::new();
        for table in 0..self.layout.plan.tables().len() {
            let mut union = lists::with_capacity(calls.iter().map(|call| call.ids[table].len()).sum())?;
            for call in &calls {
                union.extend_from_slice(&call.ids[table]);
            }
            union.sort_unstable();
            union.dedup();
            ids.push(union);
        }
        let merged = self.compact(ids, None)?;

        let mut renumbered = Vec::new();
        for (call, (saved, _)) in calls.iter().zip(batches) {
            let mut keys = lists::with_capacity(call.plan.rows())?;
            for ((own, union), table) in call.ids.iter().zip(&merged.ids).zip(merged.plan.table_layouts()) {
                keys.extend(own.iter().map(|id| (table.first_row + union.partition_point(|other| other < id)) as u32));
            }
            renumbered.push(saved.renumbered(context, &merged.plan, &keys)?);
        }
        let batches: Vec<_> = renumbered.iter().zip(batches).map(|(saved, (_, gradient))| (saved, *gradient)).collect();
        let (saved, gradient) = Saved::merge(context, &merged.plan, &batches)?;
        Ok((saved.with_hold(Some(Arc::new(merged))), gradient))
    }

    fn write(self, context: &Context, saved: &Saved<'_>, update: impl FnOnce(Writing<'_>) -> Result<()>) -> Result<()> {
        let compact = self.compact_of(saved.hold())?;
        let mut gathered = self.take_gathered(context, compact, self.layout.parts.len())?;
        self.store.reserve(|table| gathered.absent[table])?;
        let row_ids = self.row_ids(context, compact)?;
        // The optimizers that a store takes never read the largest count.
        let mut max_counter = context.zeros(DType::F32, &[1])?;

        let (weights, states) = gathered.parts.split_at_mut(1);
        let mut slots = Slots::default();
        slots.set(Slot::MaxCounter, &mut max_counter);
        for (slot, values) in self.layout.parts.iter().filter_map(|part| part.slot).zip(states) {
            slots.set(slot, values);
        }
        let writing = Writing::new(&compact.plan, saved, (&mut weights[0]).into(), slots);
        update(writing.with_row_ids(row_ids.as_ref().map(Tensor::view)))?;
        self.scatter(context, &compact.ids, &gathered)
    }
}
