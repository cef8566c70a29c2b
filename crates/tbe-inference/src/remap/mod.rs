//! Pruned tables: from the rows that a table had to those that it has kept.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod hash;

pub use hash::hash_map_insert;

use fbgemm_core::internal::{on_device, validate};
use fbgemm_core::{Context, Error, Result, Tensor, View};
use fbgemm_segments::{Ints, Operator};
use fbgemm_tbe_common::internal::batch::Checked;
use fbgemm_tbe_common::{Batch, BoundsCheck, Plan, PlanBuilder};

const NAME: &str = "remap";

/// Says for each table which row an index has now, or -1 if that row was pruned.
///
/// Table `t` has the entries from `offsets[t]` to `offsets[t + 1]`. A table with none was not pruned, and keeps its
/// indices. All lists are I32 or I64, independently.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Remapping<'a> {
    hashed: bool,
    entries: View<'a>,
    offsets: View<'a>,
    features: Option<&'a [usize]>,
    original_rows: Option<View<'a>>,
    bounds_check: BoundsCheck,
}

impl<'a> Remapping<'a> {
    /// A table's entry `i` is the row of index `i`.
    pub fn array(entries: impl Into<View<'a>>, offsets: impl Into<View<'a>>) -> Self {
        let entries = entries.into();
        let offsets = offsets.into();
        Self { hashed: false, entries, offsets, features: None, original_rows: None, bounds_check: BoundsCheck::Fatal }
    }

    /// `entries` is `[slots, 2]`, as [`hash_map_insert`] has filled it. An index that is not there was pruned.
    pub fn hash_map(entries: impl Into<View<'a>>, offsets: impl Into<View<'a>>) -> Self {
        Self { hashed: true, ..Self::array(entries, offsets) }
    }

    /// Names the table of each feature. The default is a feature per table.
    pub fn with_features(self, tables: &'a [usize]) -> Self {
        Self { features: Some(tables), ..self }
    }

    /// The rows that each feature's table had before pruning. Other indices are bad, as are those beyond an array,
    /// and the batch's offsets must end at its last index, as a lookup's do.
    pub fn with_original_rows(self, rows: impl Into<View<'a>>) -> Self {
        Self { original_rows: Some(rows.into()), ..self }
    }

    /// What bad indices and offsets lead to. A bad index stands for index 0. The default is [`BoundsCheck::Fatal`].
    pub fn with_bounds_check(self, bounds_check: BoundsCheck) -> Self {
        Self { bounds_check, ..self }
    }
}

/// A remapping whose types and shapes are checked.
struct Map<'a> {
    hashed: bool,
    entries: Ints<'a>,
    offsets: Ints<'a>,
    /// The entries of all tables.
    count: usize,
}

impl<'a> Map<'a> {
    fn new(op: &Operator<'_>, hashed: bool, entries: View<'a>, offsets: View<'a>) -> Result<Self> {
        let name = if hashed { "hash_table" } else { "index_remappings" };
        let offsets_name = if hashed { "hash_table_offsets" } else { "index_remappings_offsets" };
        let count = if hashed { entries.len() / 2 } else { entries.len() };
        if !entries.is_empty() {
            let shape: &[usize] = if hashed { &[count, 2] } else { &[count] };
            validate::shape(name, &entries, shape)?;
        }
        let entries = Ints::new(op, name, entries)?;
        let offsets = Ints::offsets(op, offsets_name, offsets)?;
        Ok(Self { hashed, entries, offsets, count })
    }

    fn tables(&self) -> usize {
        self.offsets.len() - 1
    }

    /// What batches are checked against. Each table has one row, so that a feature's `first_row` is its table.
    fn plan(&self, features: Option<&[usize]>, modes: PlanBuilder) -> Result<Plan> {
        if self.tables() == 0 {
            return Err(Error::invalid(self.offsets.name(), "at least 2 long", "1 long"));
        }
        let plan = (0..self.tables()).fold(modes, |plan, _| plan.table(1, 1));
        let plan = if let Some(tables) = features { plan.features(tables.iter().copied()) } else { plan };
        plan.build().map_err(|error| error.called_as(NAME))
    }
}

/// The row that each index of a batch has now, in the type of the indices. Look these up with the same offsets.
///
/// Indices after the closing offset are padding, and give -1.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_tbe_inference::{Batch, Remapping, remap};
///
/// // The first table has kept its rows 0 and 2, and the second all of its rows.
/// let (context, remapping) = (Context::cpu(), Remapping::array(&[0i32, -1, 1], &[0i64, 3, 3]));
/// let rows = remap(&context, &remapping, &Batch::new(&[2i32, 1, 7], &[0i32, 2, 3]))?;
/// assert_eq!(context.to_vec::<i32>(&rows)?, [1, -1, 7]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
///
/// # Errors
/// If a list's type, shape or device does not fit, or the bounds check is `Fatal` and fails.
#[doc(alias = "pruned_array_lookup", alias = "pruned_hashmap_lookup")]
pub fn remap(context: &Context, remapping: &Remapping<'_>, batch: &Batch<'_>) -> Result<Tensor> {
    Operator::run(context, NAME, |op| {
        let map = Map::new(op, remapping.hashed, remapping.entries, remapping.offsets)?;
        let modes = Plan::builder().bounds_check(remapping.bounds_check);
        let modes = if remapping.original_rows.is_none() { modes.allow_padding() } else { modes };
        let plan = map.plan(remapping.features, modes)?;
        let batch = Checked::new(op, &plan, batch)?;
        let limits = remapping.original_rows.map(|rows| Ints::vector(op, "original_rows", rows)).transpose()?;
        if let Some(limits) = &limits {
            limits.require_len(plan.feature_count())?;
        }
        // SAFETY: both back ends write every lookup, or the tensor is dropped unread.
        let rows = unsafe { op.uninit(batch.indices.view().dtype(), &[batch.lookups])? };
        on_device!(lookups(op, &map, &batch, limits.as_ref(), &rows))?;
        Ok(rows)
    })
}

/// The row that index `indices[i]` of table `tables[i]` has now. A bad table or index is an error.
///
/// # Errors
/// If a list's type, shape or device does not fit, or a table or an index is bad.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_tbe_inference::{Remapping, remap_rows};
///
/// let context = Context::cpu();
/// let rows = remap_rows(&context, &Remapping::array(&[0, -1, 1], &[0, 3, 3]), &[0, 0, 1], &[2, 1, 7])?;
/// assert_eq!(context.to_vec::<i32>(&rows)?, [1, -1, 7]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "pruned_array_lookup_from_row_idx")]
pub fn remap_rows<'a, 'b>(
    context: &Context,
    remapping: &Remapping<'_>,
    tables: impl Into<View<'a>>,
    indices: impl Into<View<'b>>,
) -> Result<Tensor> {
    let tables = tables.into();
    let indices = indices.into();
    Operator::run(context, "remap_rows", |op| {
        let map = Map::new(op, remapping.hashed, remapping.entries, remapping.offsets)?;
        let tables = Ints::vector(op, "update_table_indices", tables)?;
        let indices = Ints::vector(op, "update_row_indices", indices)?;
        tables.require_len(indices.len())?;
        // SAFETY: both back ends write every row, or the tensor is dropped unread.
        let rows = unsafe { op.uninit(indices.dtype(), &[indices.len()])? };
        on_device!(rows(op, &map, &tables, &indices, &rows))?;
        Ok(rows)
    })
}
