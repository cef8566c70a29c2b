//! The memory whose size follows the number of slots.

use super::params::{MAX_SLOTS, SlotEntry, TableInfo};
use crate::bags::layout::Layout;
use crate::hash::sizing::Budget;
use fbgemm_core::{Context, DType, Error, ErrorKind, Result, Tensor};
use fbgemm_tbe_common::internal::table_types::parameter_bytes;
use fbgemm_tbe_common::{BoundsCheck, Plan};

/// To the kernels of a step these are whole tables, one for each class, whose rows are the slots.
pub struct Slots {
    pub plan: Plan,
    /// The weights, and each slot of the optimizer's state.
    pub parts: Vec<Tensor>,
    pub row_ids: Option<Tensor>,
    /// The optimizers that a store takes never read the largest count.
    pub max_counter: Tensor,
    pub(super) entries: Tensor,
    pub(super) index: Tensor,
    pub(super) free: Tensor,
    pub(super) capacities: Tensor,
    pub(super) tables: Tensor,
}

impl Slots {
    /// Free slots, this many for each class.
    pub(super) fn new(context: &Context, layout: &Layout, budget: &Budget, capacities: &[usize]) -> Result<Self> {
        let slots = capacities.iter().sum::<usize>();
        if slots >= MAX_SLOTS {
            let message = format_args!("the cache needs {slots} rows, and its limit is {}", MAX_SLOTS - 1);
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let whole = &layout.plan;
        let classes = budget.classes.iter().zip(capacities);
        let plan = classes
            .fold(Plan::builder(), |plan, (class, &rows)| plan.table(rows, class.dim))
            .features(whole.feature_tables().into_iter().map(|table| budget.table_classes[table]))
            .table_dtype(whole.table_dtype())
            .output_dtype(whole.output_dtype())
            .pooling(whole.pooling())
            .bounds_check(BoundsCheck::None)
            .build()?;
        let mut parts = Vec::new();
        for part in &layout.parts {
            let len = if part.per_element { plan.values() + slots * parameter_bytes(part.dtype) } else { slots };
            parts.push(context.zeros(part.dtype, &[len])?);
        }
        let is_rounded = layout.parts.iter().any(|part| part.dtype != DType::F32);
        let mut made = Self {
            parts,
            row_ids: is_rounded.then(|| context.zeros(DType::I64, &[slots])).transpose()?,
            max_counter: context.zeros(DType::F32, &[1])?,
            entries: context.zeros(DType::U8, &[slots * size_of::<SlotEntry>()])?,
            index: context.zeros(DType::I32, &[2 * slots + 1])?,
            free: context.zeros(DType::I32, &[slots])?,
            capacities: context.copy(&capacities.iter().map(|&rows| rows as i64).collect::<Vec<_>>())?,
            tables: context.zeros(DType::U8, &[whole.tables().len() * size_of::<TableInfo>()])?,
            plan,
        };
        made.describe_tables(context, layout, budget)?;
        Ok(made)
    }

    /// Tells the device where each table's rows are, and how they start.
    pub(super) fn describe_tables(&mut self, context: &Context, layout: &Layout, budget: &Budget) -> Result<()> {
        let [half_range, middle] = layout.init.half_range_and_middle();
        let mut tables = Vec::new();
        for (table, &class) in layout.plan.table_layouts().iter().zip(&budget.table_classes) {
            let slots = self.plan.table_layouts()[class];
            tables.push(TableInfo {
                class_start: slots.start,
                first_row: table.first_row as u64,
                first_element: table.start as u64,
                seed: layout.init.values,
                half_range,
                middle,
                class_number: class as u32,
                first_slot: slots.first_row as u32,
                dim: table.dim as u32,
                growing: layout.growing.into(),
            });
        }
        context.copy_into(bytemuck::cast_slice::<_, u8>(&tables), &mut self.tables)
    }

    /// Copies the first `counts` slots of each class. The index is then out of date.
    pub(super) fn copy_from(&mut self, context: &Context, layout: &Layout, old: &Self, counts: &[usize]) -> Result<()> {
        let classes = old.plan.table_layouts().iter().zip(self.plan.table_layouts());
        for ((from, to), &count) in classes.zip(counts) {
            let copy = |old: &Tensor, new: &mut Tensor, [from, to, len]: [usize; 3]| {
                context.copy_into(old.view().narrow(0, from, len)?, new.view_mut().slice(to, len)?)
            };
            let rows = [from.first_row, to.first_row, count];
            for ((part, old), new) in layout.parts.iter().zip(&old.parts).zip(&mut self.parts) {
                let elements = [from.start_in(part.dtype), to.start_in(part.dtype), count * part.len(from.dim)];
                copy(old, new, if part.per_element { elements } else { rows })?;
            }
            if let (Some(old), Some(new)) = (&old.row_ids, &mut self.row_ids) {
                copy(old, new, rows)?;
            }
            copy(&old.entries, &mut self.entries, rows.map(|rows| rows * size_of::<SlotEntry>()))?;
            copy(&old.free, &mut self.free, rows)?;
        }
        Ok(())
    }
}
