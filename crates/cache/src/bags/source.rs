//! Tables in a store, as a source of rows for the training step.
//!
//! A batch runs on small tables with copies of its distinct rows, which its update then writes back.

use super::layout::{Layout, Part};
use crate::distinct::{Distinct, host_context, on_host};
use crate::store::Store;
use fbgemm_core::internal::lists;
use fbgemm_core::{Context, DType, Device, Error, Result, Tensor, View};
use fbgemm_tbe_common::{Batch, BoundsCheck, Plan, Saved};
use fbgemm_tbe_training::{Access, Backward, Hold, ReadRows, Reading, Slots, WriteRows, Writing};
use fbgemm_tbe_training_backward::Slot;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

/// The rows of a module, and their optimizer state.
pub(super) struct StoredRows {
    pub layout: Layout,
    pub store: Store,
    /// Changes whenever a row does.
    pub version: u64,
    identity: u64,
}

fn next_version() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed)
}

/// Copies of some rows of every table.
struct Block {
    /// A flat tensor on the device for each part that was asked for.
    parts: Vec<Tensor>,
    /// How many of the rows do not exist yet.
    absent: usize,
    /// The module's version when they were made.
    version: u64,
}

/// The hold of a forward call, or of several that were merged.
pub(super) struct Compact {
    module: u64,
    /// That of the small tables.
    pub plan: Plan,
    ids: Vec<Vec<i64>>,
    /// Merged calls have none.
    batch: Option<CompactBatch>,
    /// Whoever uses it takes it, so that an update which fails leaves no changed copies behind.
    block: Mutex<Option<Block>>,
}

/// A batch in terms of the small tables.
struct CompactBatch {
    indices: Tensor,
    offsets: Tensor,
    sizes: Option<Vec<usize>>,
}

fn foreign() -> Error {
    Error::invalid("pending", "from a forward call of this module", "from one of another")
}

impl Compact {
    pub fn of(hold: Option<&Hold>) -> Result<&Self> {
        hold.and_then(|hold| hold.downcast_ref()).ok_or_else(foreign)
    }

    pub fn batch<'a>(&'a self, weights: Option<View<'a>>) -> Result<Batch<'a>> {
        let CompactBatch { indices, offsets, sizes } = self.batch.as_ref().ok_or_else(foreign)?;
        Ok(Batch::from_parts(indices.view(), offsets.view(), weights, sizes.as_deref()))
    }

    fn replace_block(&self, block: Option<Block>) -> Option<Block> {
        std::mem::replace(&mut self.block.lock().unwrap_or_else(PoisonError::into_inner), block)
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
        Ok(Compact { module: self.identity, plan, ids, batch, block: Mutex::new(None) })
    }

    fn own<'a>(&self, hold: Option<&'a Hold>) -> Result<&'a Compact> {
        Compact::of(hold).and_then(|compact| if compact.module == self.identity { Ok(compact) } else { Err(foreign()) })
    }

    /// Takes current copies of a hold's rows, with at least their first `parts` parts.
    fn take_block(&mut self, context: &Context, compact: &Compact, parts: usize) -> Result<Block> {
        match compact.replace_block(None) {
            Some(block) if block.version == self.version && block.parts.len() >= parts => Ok(block),
            _ => self.gather(context, &compact.ids, parts),
        }
    }

    /// The first `parts` parts of these rows.
    fn gather(&mut self, context: &Context, ids: &[Vec<i64>], parts: usize) -> Result<Block> {
        let host = host_context(context);
        let layout = &self.layout;
        let mut absent = 0;
        let tensor = |part: &Part| {
            let lengths = ids.iter().zip(layout.plan.tables()).map(|(ids, table)| ids.len() * part.width(table.dim));
            host.zeros(part.dtype, &[lengths.sum()])
        };
        let mut tensors = layout.parts[..parts].iter().map(tensor).collect::<Result<Vec<_>>>()?;
        let mut rest = tensors.iter_mut().map(|tensor| tensor.view_mut().into_bytes()).collect::<Result<Vec<_>>>()?;
        for (table, ids) in ids.iter().enumerate() {
            let ranges = layout.ranges(table);
            absent += self.store.read(&host, (table, ids), &|t, id, row| layout.fresh(t, id, row), |at, row| {
                for (bytes, range) in rest.iter_mut().zip(&ranges) {
                    bytes[at * range.len()..][..range.len()].copy_from_slice(&row[range.clone()]);
                }
            })?;
            rest = rest.into_iter().zip(ranges).map(|(bytes, range)| &mut bytes[ids.len() * range.len()..]).collect();
        }
        if context.device() != Device::Cpu {
            tensors = tensors.iter().map(|tensor| context.copy(tensor)).collect::<Result<_>>()?;
        }
        Ok(Block { parts: tensors, absent, version: self.version })
    }

    /// Writes back what `gather` gave for all parts.
    fn scatter(&mut self, context: &Context, ids: &[Vec<i64>], block: &Block) -> Result<()> {
        let tensors = block.parts.iter().map(|part| on_host(context, part.view())).collect::<Result<Vec<_>>>()?;
        let mut rest = tensors.iter().map(|tensor| tensor.view().as_bytes()).collect::<Result<Vec<_>>>()?;
        self.touch();
        let host = host_context(context);
        for (table, ids) in ids.iter().enumerate() {
            let ranges = self.layout.ranges(table);
            // Every byte is replaced, so new rows need no first values.
            self.store.write(&host, (table, ids), &|_, _, _| {}, |at, row| {
                for (bytes, range) in rest.iter().zip(&ranges) {
                    row[range.clone()].copy_from_slice(&bytes[at * range.len()..][..range.len()]);
                }
            })?;
            rest = rest.into_iter().zip(ranges).map(|(bytes, range)| &bytes[ids.len() * range.len()..]).collect();
        }
        Ok(())
    }

    /// What each row's rounding noise depends on. Rows of F32 are never rounded.
    fn row_ids(&self, context: &Context, compact: &Compact) -> Result<Option<Tensor>> {
        if compact.plan.table_dtype() == DType::F32 {
            return Ok(None);
        }
        let mut names = lists::with_capacity(compact.plan.rows())?;
        for (table, ids) in compact.ids.iter().enumerate() {
            names.extend(ids.iter().map(|&id| self.layout.name(table, id) as i64));
        }
        context.copy(&names).map(Some)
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
            Access::Again(hold) => hold.cloned().ok_or_else(foreign)?,
            Access::Lookup | Access::Forward => {
                let Distinct { ids, indices, offsets } =
                    Distinct::new(context, &self.layout.plan, batch, self.layout.growing)?;
                let sizes = sizes.map(<[usize]>::to_vec);
                Arc::new(self.compact(ids, Some(CompactBatch { indices, offsets, sizes }))?)
            }
        };
        let compact = self.own(Some(&hold))?;
        let parts = if matches!(access, Access::Lookup) { 1 } else { self.layout.parts.len() };
        let block = self.take_block(context, compact, parts)?;
        let mut copies = self.layout.parts.iter().zip(&block.parts);
        let prev_iter = copies.find(|(part, _)| part.slot == Some(Slot::PrevIter)).map(|(_, values)| values.view());
        let result = read(Reading::new(&compact.plan, compact.batch(weights)?, (&block.parts[0]).into(), prev_iter))?;
        compact.replace_block(Some(block));
        Ok((result, matches!(access, Access::Forward).then_some(hold)))
    }
}

impl WriteRows for &mut StoredRows {
    fn merge(&mut self, context: &Context, batches: &[Backward<'_>]) -> Result<(Saved<'static>, Tensor)> {
        let parts = batches.iter().map(|(saved, _)| self.own(saved.hold())).collect::<Result<Vec<_>>>()?;
        let mut ids = Vec::new();
        for table in 0..self.layout.plan.tables().len() {
            let mut union = lists::with_capacity(parts.iter().map(|part| part.ids[table].len()).sum())?;
            parts.iter().for_each(|part| union.extend_from_slice(&part.ids[table]));
            union.sort_unstable();
            union.dedup();
            ids.push(union);
        }
        let all = self.compact(ids, None)?;

        let mut renumbered = Vec::new();
        for (part, (saved, _)) in parts.iter().zip(batches) {
            let mut keys = lists::with_capacity(part.plan.rows())?;
            for ((own, union), table) in part.ids.iter().zip(&all.ids).zip(all.plan.table_layouts()) {
                keys.extend(own.iter().map(|id| (table.first_row + union.partition_point(|other| other < id)) as u32));
            }
            renumbered.push(saved.renumbered(context, &all.plan, &keys)?);
        }
        let batches: Vec<_> = renumbered.iter().zip(batches).map(|(saved, (_, gradient))| (saved, *gradient)).collect();
        let (saved, gradient) = Saved::merge(context, &all.plan, &batches)?;
        Ok((saved.with_hold(Some(Arc::new(all))), gradient))
    }

    fn write(self, context: &Context, saved: &Saved<'_>, update: impl FnOnce(Writing<'_>) -> Result<()>) -> Result<()> {
        let compact = self.own(saved.hold())?;
        let mut block = self.take_block(context, compact, self.layout.parts.len())?;
        self.store.reserve(block.absent)?;
        let row_ids = self.row_ids(context, compact)?;
        // The optimizers that a store takes never read the largest count.
        let mut max_counter = context.zeros(DType::F32, &[1])?;

        let (weights, states) = block.parts.split_at_mut(1);
        let mut slots = Slots::default();
        slots.set(Slot::MaxCounter, &mut max_counter);
        for (slot, values) in self.layout.parts.iter().filter_map(|part| part.slot).zip(states) {
            slots.set(slot, values);
        }
        let writing = Writing::new(&compact.plan, saved, (&mut weights[0]).into(), slots);
        update(writing.with_row_ids(row_ids.as_ref().map(Tensor::view)))?;
        self.scatter(context, &compact.ids, &block)
    }
}
