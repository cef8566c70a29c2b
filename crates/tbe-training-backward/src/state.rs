//! The tensors that an optimizer reads and writes.

use crate::Optimizer;
use crate::rules::Rule;
use fbgemm_core::internal::validate;
use fbgemm_core::{Context, DType, Error, Result, View, ViewMut};
use fbgemm_tbe_common::internal::Resolver;
use fbgemm_tbe_common::{Plan, RowsMut};
use std::ptr::null_mut;

/// One F32 tensor of optimizer state. It starts as zeros, and covers all tables in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Slot {
    /// Adagrad's sum of squares, or the first moment.
    Momentum1,
    /// The second moment.
    Momentum2,
    /// Each row's last step, or 0.
    PrevIter,
    /// Each row's count.
    RowCounter,
    /// The largest count plus one, at the last search.
    MaxCounter,
}

const SLOTS: usize = 5;

impl Slot {
    /// Every slot.
    pub const ALL: &[Self] = &[Self::Momentum1, Self::Momentum2, Self::PrevIter, Self::RowCounter, Self::MaxCounter];

    /// The slot's name in checkpoints and errors.
    pub fn name(self) -> &'static str {
        ["momentum1", "momentum2", "prev_iter", "row_counter", "max_counter"][self as usize]
    }
}

impl Optimizer {
    /// The elements that a slot must have, if this optimizer uses it: one per element, one per row, or just one.
    pub fn slot_len(&self, slot: Slot, plan: &Plan) -> Option<usize> {
        let (rule, counts) = (Rule::of(self), self.counter.is_some() || self.cow_clip.is_some());
        match slot {
            Slot::Momentum1 | Slot::Momentum2 if (slot as usize) < rule.element_states() => Some(plan.elements()),
            Slot::Momentum1 | Slot::Momentum2 => {
                (rule.has_row_state() && slot as usize == rule.element_states()).then(|| plan.rows())
            }
            Slot::PrevIter => (counts || self.global_decay.is_some()).then(|| plan.rows()),
            Slot::RowCounter => (counts || self.rowwise_bias_correction).then(|| plan.rows()),
            Slot::MaxCounter => counts.then_some(1),
        }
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
    names: Option<View<'a>>,
    slots: [Option<ViewMut<'a>>; SLOTS],
}

impl<'a> State<'a> {
    /// The buffer of all tables, and one F32 with the learning rate.
    pub fn new(rows: impl Into<RowsMut<'a>>, learning_rate: impl Into<View<'a>>) -> Self {
        Self {
            rows: rows.into(),
            learning_rate: learning_rate.into(),
            rounding: None,
            names: None,
            slots: Default::default(),
        }
    }

    /// Adds a slot. Those that [`Optimizer::slot_len`] names are needed, and others are ignored.
    pub fn with_slot(mut self, slot: Slot, values: impl Into<ViewMut<'a>>) -> Self {
        self.slots[slot as usize] = Some(values.into());
        self
    }

    /// Two I64, which stochastic rounding needs: a seed, and a counter that each update advances. The noise of an
    /// element depends only on those, its table, its row and its column.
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
    ) -> Result<Pointers> {
        optimizer.check()?;
        validate::storage("learning_rate", &self.learning_rate, DType::F32, 1, context)?;
        let needed = |name: &str, view: &mut Option<ViewMut<'_>>, dtype, len: Option<usize>| match (view, len) {
            (_, None) => Ok(null_mut()),
            (None, Some(len)) => Err(Error::invalid(name, format_args!("{len} elements of {dtype}"), "missing")),
            (Some(view), Some(len)) => {
                validate::storage(name, &view.view(), dtype, len, context).map(|()| view.as_mut_ptr())
            }
        };
        let mut slots = [null_mut(); SLOTS];
        for (i, &slot) in Slot::ALL.iter().enumerate() {
            slots[i] = needed(slot.name(), &mut self.slots[i], DType::F32, optimizer.slot_len(slot, plan))?.cast();
        }
        self.names.iter().try_for_each(|names| validate::storage("names", names, DType::I64, plan.rows(), context))?;
        let rounds = optimizer.stochastic_rounding && plan.table_dtype() != DType::F32;
        let [momentum1, momentum2, prev_iter, row_counter, max_counter] = slots;
        Ok(Pointers {
            rows: self.rows.resolver(context, plan, lookups)?,
            learning_rate: self.learning_rate.as_ptr().cast(),
            rounding: needed("rounding", &mut self.rounding, DType::I64, rounds.then_some(2))?.cast(),
            momentum: [momentum1, momentum2],
            prev_iter,
            row_counter,
            max_counter,
            names: self.names.map_or(std::ptr::null(), |names| names.as_ptr().cast()),
        })
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl<'a> State<'a> {
    /// An I64 for each row, which its rounding noise depends on instead of its number: for copies of other tables' rows.
    pub fn with_names(self, names: View<'a>) -> Self {
        Self { names: Some(names), ..self }
    }
}

/// Checked state: `State` in `rules.cuh`. What the optimizer does not use is null.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Pointers {
    pub(crate) rows: Resolver,
    pub(crate) learning_rate: *const f32,
    pub(crate) rounding: *mut u64,
    pub(crate) momentum: [*mut f32; 2],
    pub(crate) prev_iter: *mut f32,
    pub(crate) row_counter: *mut f32,
    pub(crate) max_counter: *mut f32,
    pub(crate) names: *const u64,
}

// SAFETY: holding addresses is harmless on any thread; using them takes an `unsafe` block.
unsafe impl Sync for Pointers {}

impl Pointers {
    /// For a rule that has no state.
    pub(crate) fn only(rows: Resolver) -> Self {
        let none = null_mut();
        Self {
            rows,
            learning_rate: none,
            rounding: null_mut(),
            momentum: [none; 2],
            prev_iter: none,
            row_counter: none,
            max_counter: none,
            names: std::ptr::null(),
        }
    }
}
