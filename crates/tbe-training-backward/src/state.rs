//! The tensors that an optimizer reads and writes.

use crate::optimizers::OptimizerKind;
use crate::progress::{Progress, ProgressPointers};
use crate::{Algorithm, Optimizer};
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, Result, View, ViewMut};
use fbgemm_tbe_common::internal::{Plane, Resolver};
use fbgemm_tbe_common::{Plan, RowsMut};
use std::ptr::{null, null_mut};

/// One tensor of optimizer state. It starts as zeros, and covers all tables in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
#[non_exhaustive]
pub enum Slot {
    /// Adagrad's sum of squares, or the first moment.
    Momentum1,
    /// The second moment, or an ensemble's average.
    Momentum2,
    /// Each row's last step, or 0.
    PrevIter,
    /// Each row's count.
    RowCounter,
    /// The largest count plus one, at the last search.
    MaxCounter,
}

/// The slots that have values for each row, which are the first.
pub(crate) const ROW_SLOTS: usize = 4;

/// The key of a slot's rounding noise is its row's, plus this for the slot and for each one before it.
pub(crate) const SLOT_NOISE_STEP: u32 = 0x6A09_E667;

/// What a slot has a value for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// Each element of each table.
    Element,
    /// Each row of each table.
    Row,
    /// All tables together.
    Whole,
}

impl Slot {
    /// Every slot.
    pub const ALL: &[Self] = &[Self::Momentum1, Self::Momentum2, Self::PrevIter, Self::RowCounter, Self::MaxCounter];

    /// The slot's name in checkpoints and errors.
    pub fn name(self) -> &'static str {
        ["momentum1", "momentum2", "prev_iter", "row_counter", "max_counter"][self as usize]
    }
}

impl Optimizer {
    /// The elements that a slot must have, if this optimizer uses it: one per value of the tables, one per row, or just one.
    pub fn slot_len(&self, slot: Slot, plan: &Plan) -> Option<usize> {
        self.extent(slot).map(|extent| match extent {
            Extent::Element => plan.values(),
            Extent::Row => plan.rows(),
            Extent::Whole => 1,
        })
    }

    /// The type that a slot must have.
    pub fn slot_dtype(&self, slot: Slot) -> DType {
        match slot {
            Slot::Momentum1 => self.momentum1_dtype,
            Slot::Momentum2 => self.momentum2_dtype,
            _ => DType::F32,
        }
    }

    /// The types of the two momentum slots, where one that updates leave alone counts as F32.
    pub(crate) fn updated_dtypes(&self) -> [DType; 2] {
        [self.momentum1_dtype, if self.ensemble.is_some() { DType::F32 } else { self.momentum2_dtype }]
    }

    /// A bit for each of those that is BF16.
    pub(crate) fn narrow_slots(&self) -> u32 {
        (0..2).map(|slot| u32::from(self.updated_dtypes()[slot] == DType::BF16) << slot).sum()
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl Optimizer {
    /// What a slot has values for, if this optimizer uses it.
    pub fn extent(&self, slot: Slot) -> Option<Extent> {
        let kind = OptimizerKind::of(self);
        let counts = self.counter.is_some() || self.cow_clip.is_some();
        let is_rmsprop = self.algorithm == Algorithm::RowwiseRmsprop;
        match slot {
            Slot::Momentum2 if self.ensemble.is_some() => Some(Extent::Element),
            Slot::Momentum1 | Slot::Momentum2 if (slot as usize) < kind.element_states() => Some(Extent::Element),
            Slot::Momentum1 | Slot::Momentum2 => {
                (kind.has_row_state() && slot as usize == kind.element_states()).then_some(Extent::Row)
            }
            Slot::PrevIter => (counts || self.global_decay.is_some() || is_rmsprop).then_some(Extent::Row),
            Slot::RowCounter => (counts || self.rowwise_bias_correction).then_some(Extent::Row),
            Slot::MaxCounter => counts.then_some(Extent::Whole),
        }
    }

    /// The slots that this optimizer uses, in their order.
    pub fn slots(&self) -> impl Iterator<Item = (Slot, Extent)> {
        Slot::ALL.iter().filter_map(|&slot| Some((slot, self.extent(slot)?)))
    }
}

/// Borrows the slots of an optimizer's state. Kernels reach their rows as they reach the weights'.
#[derive(Debug, Default)]
pub struct Slots<'a>([Option<RowsMut<'a>>; ROW_SLOTS + 1]);

impl<'a> Slots<'a> {
    /// Adds or replaces a slot.
    pub fn set(&mut self, slot: Slot, values: impl Into<RowsMut<'a>>) {
        self.0[slot as usize] = Some(values.into());
    }

    /// The same slots, for a shorter time.
    pub fn reborrow(&mut self) -> Slots<'_> {
        Slots(self.0.each_mut().map(|slot| slot.as_mut().map(RowsMut::reborrow)))
    }
}

/// Borrows the tables and all else that an update needs. Everything is on the context's device, so that a captured
/// graph replays with current values.
#[derive(Debug)]
#[must_use]
pub struct State<'a> {
    rows: RowsMut<'a>,
    learning_rate: View<'a>,
    rounding: Option<ViewMut<'a>>,
    progress: Option<Progress<'a>>,
    row_ids: Option<View<'a>>,
    slots: Slots<'a>,
}

impl<'a> State<'a> {
    /// The buffer of all tables, and one F32 with the learning rate.
    pub fn new(rows: impl Into<RowsMut<'a>>, learning_rate: impl Into<View<'a>>) -> Self {
        Self {
            rows: rows.into(),
            learning_rate: learning_rate.into(),
            rounding: None,
            progress: None,
            row_ids: None,
            slots: Default::default(),
        }
    }

    /// Adds a slot. Those that [`Optimizer::slot_len`] names are needed, and others are ignored.
    pub fn with_slot(mut self, slot: Slot, values: impl Into<ViewMut<'a>>) -> Self {
        self.slots.set(slot, values.into());
        self
    }

    /// Two I64, which stochastic rounding needs: a seed, and a counter whose low 32 bits each update advances. The
    /// noise of an element depends only on those, its table, its row and its column.
    pub fn with_rounding(mut self, seed_and_counter: impl Into<ViewMut<'a>>) -> Self {
        self.rounding = Some(seed_and_counter.into());
        self
    }

    /// The result may be written through while `self` is borrowed.
    pub(crate) fn pointers(
        &mut self,
        context: &Context,
        plan: &Plan,
        optimizer: &Optimizer,
        lookups: usize,
    ) -> Result<StatePointers> {
        optimizer.check()?;
        validate::storage("learning_rate", &self.learning_rate, DType::F32, 1, context)?;
        let mut slots = [Resolver::NONE; ROW_SLOTS + 1];
        for &slot in Slot::ALL {
            let Some(len) = optimizer.slot_len(slot, plan) else { continue };
            let dtype = optimizer.slot_dtype(slot);
            let values = self.slots.0[slot as usize].as_mut().ok_or_else(|| missing(slot.name(), len, dtype))?;
            let resolver = values.resolver(context, plan, Plane { name: slot.name(), dtype, len }, lookups)?;
            if optimizer.extent(slot) != Some(Extent::Element) && !resolver.is_flat() && !resolver.is_addressed() {
                let sentence =
                    format_args!("`{}` is in two buffers, but state with a value per row needs one", slot.name());
                return Err(Error::bad_argument(slot.name(), sentence));
            }
            slots[slot as usize] = resolver;
        }
        let [row_slots @ .., max_counter] = slots;
        if !max_counter.is_flat() {
            return Err(Error::bad_argument(
                "max_counter",
                "`max_counter` is a list of addresses instead of one element",
            ));
        }
        if let Some(ids) = &self.row_ids {
            validate::storage("row_ids", ids, DType::I64, plan.rows(), context)?;
        }
        let stochastic_rounding = optimizer.rounds_stochastically(plan.table_dtype());
        Ok(StatePointers {
            rows: self.rows.resolver(context, plan, Plane::weights(plan), lookups)?,
            slots: row_slots,
            max_counter: max_counter.tables.cast(),
            learning_rate: self.learning_rate.as_ptr().cast(),
            row_ids: self.row_ids.map_or(null(), |ids| ids.as_ptr().cast()),
            progress: self.progress_pointers(context, stochastic_rounding)?,
            stochastic_rounding: stochastic_rounding.into(),
            narrow_slots: optimizer.narrow_slots(),
        })
    }

    /// Whether the weights, and the slots that have a value per element, start where vector accesses can.
    pub(crate) fn is_aligned(&self, kind: OptimizerKind) -> bool {
        self.rows.is_aligned() && self.slots.0[..kind.element_states()].iter().flatten().all(RowsMut::is_aligned)
    }

    fn progress_pointers(&mut self, context: &Context, stochastic_rounding: bool) -> Result<ProgressPointers> {
        if let Some(progress) = &mut self.progress {
            return progress.pointers(context);
        }
        if !stochastic_rounding {
            return Ok(ProgressPointers::NONE);
        }
        let rounding = self.rounding.as_mut().ok_or_else(|| missing("rounding", 2, DType::I64))?;
        validate::storage("rounding", &rounding.view(), DType::I64, 2, context)?;
        let seed = rounding.as_mut_ptr().cast::<u64>();
        Ok(ProgressPointers { seed, counter: seed.wrapping_add(1).cast(), ..ProgressPointers::NONE })
    }
}

pub(crate) fn missing(name: &str, len: usize, dtype: DType) -> Error {
    Error::bad_argument(name, format_args!("`{name}` is missing, and the optimizer needs {len} of {dtype} there"))
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl<'a> State<'a> {
    /// All slots at once.
    pub fn with_slots(self, slots: Slots<'a>) -> Self {
        Self { slots, ..self }
    }

    /// Makes the update count its own step, in place of the one that its forward call has saved.
    pub fn with_progress(self, progress: Progress<'a>) -> Self {
        Self { progress: Some(progress), ..self }
    }

    /// An I64 for each row, which its rounding noise depends on instead of its number: for copies of other tables'
    /// rows.
    pub fn with_row_ids(self, row_ids: Option<View<'a>>) -> Self {
        Self { row_ids, ..self }
    }
}

/// Checked state. What the optimizer does not use is null.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
pub(crate) struct StatePointers {
    pub(crate) rows: Resolver,
    /// Indexed by `Slot`.
    pub(crate) slots: [Resolver; ROW_SLOTS],
    pub(crate) max_counter: *mut f32,
    pub(crate) learning_rate: *const f32,
    /// What rounding noise depends on, if not on the keys.
    pub(crate) row_ids: *const u64,
    pub(crate) progress: ProgressPointers,
    /// Whether what is not F32 is rounded stochastically. There is a counter then.
    pub(crate) stochastic_rounding: u32,
    /// A bit for each slot that an update writes as BF16.
    pub(crate) narrow_slots: u32,
}

// SAFETY: holding addresses is harmless on any thread; using them takes an `unsafe` block.
unsafe impl Sync for StatePointers {}

impl StatePointers {
    /// For an update that has no state.
    pub(crate) fn only(rows: Resolver) -> Self {
        Self {
            rows,
            slots: [Resolver::NONE; ROW_SLOTS],
            max_counter: null_mut(),
            learning_rate: null(),
            row_ids: null(),
            progress: ProgressPointers::NONE,
            stochastic_rounding: 0,
            narrow_slots: 0,
        }
    }

    pub(crate) fn slot(&self, slot: Slot) -> &Resolver {
        &self.slots[slot as usize]
    }

    /// The type of a slot that an update writes, by its index.
    #[inline(always)]
    pub(crate) fn slot_dtype(&self, slot: usize) -> DType {
        if self.narrow_slots >> slot & 1 == 0 { DType::F32 } else { DType::BF16 }
    }
}
