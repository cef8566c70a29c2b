//! One row, as the CPU's optimizers see it.

use super::{Settings, power};
use crate::Slot;
use crate::state::{ROW_SLOTS, StatePointers};
use fbgemm_core::DType;
use fbgemm_core::internal::random::mix;
use fbgemm_simd::{Rounder, Vector, load, store};
use fbgemm_tbe_common::internal::table_types::{load_values, store_values};
use std::cell::Cell;
use std::marker::PhantomData;

/// What is the same for all rows of an update.
pub(crate) struct Step<'a> {
    pub(crate) state: &'a StatePointers,
    /// The type of the rows that optimizers get. Those of U8 are staged as F32.
    pub(crate) dtype: DType,
    pub(super) settings: &'a Settings,
    pub(super) number: i64,
    pub(super) lr: f32,
    pub(super) bias_corrections: [f32; 2],
    pub(super) max_count: f32,
    rounding_seed: Option<u64>,
}

impl<'a> Step<'a> {
    /// # Safety
    /// `state` must be on the CPU and still borrowed.
    pub(crate) unsafe fn new(state: &'a StatePointers, settings: &'a Settings, dtype: DType, number: i64) -> Self {
        // SAFETY: each pointer is null or has been checked for one element.
        let read = |value: *const f32| unsafe { value.as_ref() }.copied();
        // SAFETY: as above.
        let rounding_seed = unsafe { state.progress.rounding_seed() }.filter(|_| state.stochastic_rounding != 0);
        Self {
            state,
            dtype,
            settings,
            number,
            lr: read(state.learning_rate).unwrap_or(0.0),
            bias_corrections: settings.bias_corrections(number),
            max_count: read(state.max_counter).map_or(1.0, |count| count.max(1.0)),
            rounding_seed,
        }
    }

    /// What the rounding noise of the row with this key depends on beside the column, if there is any.
    ///
    /// # Safety
    /// The key must be that of a row.
    #[inline(always)]
    pub(crate) unsafe fn noise_key(&self, key: usize) -> Option<u32> {
        let seed = self.rounding_seed?;
        let ids = self.state.row_ids;
        // SAFETY: there are no ids, or one for each key.
        let id = if ids.is_null() { key as u64 } else { unsafe { ids.add(key).read() } };
        Some(mix(seed, id) as u32)
    }

    /// The steps from a row's last to this. A row without any has had its last just before.
    #[inline(always)]
    pub(super) fn steps_since(&self, last_step: f32) -> f32 {
        if last_step == 0.0 { 1.0 } else { self.number.saturating_sub(last_step as i64) as f32 }
    }
}

impl Settings {
    /// What Adam multiplies its two moments by after this many updates.
    pub(super) fn bias_corrections(&self, updates: i64) -> [f32; 2] {
        [self.hyper.beta1, self.hyper.beta2].map(|beta| (1.0 / (1.0 - power(beta.into(), updates.max(1)))) as f32)
    }
}

/// Where a row, its gradient and its state are.
#[derive(Clone, Copy)]
pub(crate) struct RowRef {
    pub(crate) gradient: *const f32,
    pub(crate) weights: *mut u8,
    /// Indexed by `Slot`. Those that the optimizer does not have are null. It never gets those of BF16, which are staged.
    pub(crate) slots: [*mut f32; ROW_SLOTS],
    pub(crate) dim: usize,
    /// The linear index: among the rows of all tables.
    pub(crate) key: usize,
}

impl RowRef {
    /// # Safety
    /// The row must lie in the step's state, whose first `STATES` momentum slots must have a value per element, and
    /// nothing else may touch it while the result lives.
    #[inline(always)]
    pub(super) unsafe fn borrow<'a, V, const STATES: usize>(&'a self, step: &'a Step<'a>) -> Row<'a, V, STATES> {
        // SAFETY: a slot that is not null and not one of the first `STATES` has a value per row.
        let own = |slot: usize| unsafe { self.slots[slot].cast::<Cell<f32>>().as_ref() };
        Row {
            pointers: *self,
            step,
            squares: if STATES <= Slot::Momentum2 as usize { own(STATES) } else { None },
            prev_iter: own(Slot::PrevIter as usize),
            count: own(Slot::RowCounter as usize),
            vector: PhantomData,
        }
    }
}

/// One vector of a row's gradient, weights and moments.
#[derive(Clone, Copy)]
pub(super) struct Elements<V> {
    pub(super) grad: V,
    pub(super) weight: V,
    pub(super) moments: [V; 2],
}

/// A row with `STATES` moments per element. The state per row is there if the optimizer has it.
pub(super) struct Row<'a, V, const STATES: usize> {
    pointers: RowRef,
    step: &'a Step<'a>,
    squares: Option<&'a Cell<f32>>,
    pub(super) prev_iter: Option<&'a Cell<f32>>,
    pub(super) count: Option<&'a Cell<f32>>,
    vector: PhantomData<V>,
}

impl<V: Vector, const STATES: usize> Row<'_, V, STATES> {
    /// Replaces the row's one sum of squares with `change` of it, and returns the result.
    #[inline(always)]
    pub(super) fn change_squares(&self, change: impl FnOnce(f32) -> f32) -> f32 {
        let new = change(self.squares.map_or(0.0, Cell::get));
        if let Some(squares) = self.squares {
            squares.set(new);
        }
        new
    }

    /// The sum over the row of the squares of `value`.
    #[inline(always)]
    pub(super) fn sum_squares(&self, value: impl Fn(Elements<V>) -> V) -> f32 {
        // Four sums keep the additions independent.
        let mut sums = [V::splat(0.0); 4];
        let dim = self.pointers.dim;
        let mut column = 0;
        while column + sums.len() * V::LANES <= dim {
            for sum in &mut sums {
                let value = value(self.load(self.step.dtype, column, V::LANES));
                *sum = value.mul_add(value, *sum);
                column += V::LANES;
            }
        }
        let mut sum = sums[0] + sums[1] + (sums[2] + sums[3]);
        while column < dim {
            let count = V::LANES.min(dim - column);
            let value = value(self.load(self.step.dtype, column, count)).first(count);
            sum = value.mul_add(value, sum);
            column += V::LANES;
        }
        sum.sum()
    }

    #[inline(always)]
    pub(super) fn mean_square(&self, value: impl Fn(Elements<V>) -> V) -> f32 {
        self.sum_squares(value) / self.pointers.dim as f32
    }

    #[inline(always)]
    pub(super) fn norm(&self, value: impl Fn(Elements<V>) -> V) -> f32 {
        self.sum_squares(value).sqrt()
    }

    /// Stores the weights and moments that `change` returns.
    #[inline(always)]
    pub(super) fn update(self, change: impl Fn(Elements<V>) -> Elements<V>) {
        let dtype = self.step.dtype;
        // SAFETY: `RowRef::borrow`'s caller vouches for the row.
        let noise_key = if dtype == DType::F32 { None } else { unsafe { self.step.noise_key(self.pointers.key) } };
        let mut rounder = Rounder::new(noise_key.unwrap_or(0));
        let whole = self.pointers.dim / V::LANES * V::LANES;
        // With these two as constants, a loop has far fewer instructions.
        match (dtype, noise_key) {
            (DType::F16, Some(_)) => self.update_vectors(DType::F16, Some(&mut rounder), whole, &change),
            (DType::BF16, Some(_)) => self.update_vectors(DType::BF16, Some(&mut rounder), whole, &change),
            (DType::F8E4M3, Some(_)) => self.update_vectors(DType::F8E4M3, Some(&mut rounder), whole, &change),
            (DType::F32, _) => self.update_vectors(DType::F32, None, whole, &change),
            _ => self.update_vectors(dtype, None, whole, &change),
        }
        if whole < self.pointers.dim {
            self.update_vector(dtype, noise_key.and(Some(&mut rounder)), whole, self.pointers.dim - whole, &change);
        }
    }

    /// Updates the whole vectors before `end`.
    #[inline(always)]
    fn update_vectors(
        &self,
        dtype: DType,
        mut rounder: Option<&mut Rounder<V>>,
        end: usize,
        change: &impl Fn(Elements<V>) -> Elements<V>,
    ) {
        let mut column = 0;
        while column < end {
            self.update_vector(dtype, rounder.as_deref_mut(), column, V::LANES, change);
            column += V::LANES;
        }
    }

    /// Updates `count` columns, which must be inside the row. `dtype` must be the step's.
    #[inline(always)]
    fn update_vector(
        &self,
        dtype: DType,
        rounder: Option<&mut Rounder<V>>,
        column: usize,
        count: usize,
        change: &impl Fn(Elements<V>) -> Elements<V>,
    ) {
        let RowRef { weights, slots, .. } = self.pointers;
        let elements = change(self.load(dtype, column, count));
        // SAFETY: `update` passes columns inside the row, which `RowRef::borrow`'s caller vouches for.
        unsafe {
            store_values(elements.weight, dtype, rounder, weights.add(column * dtype.size()), count);
            for (moment, slot) in elements.moments.into_iter().zip(slots).take(STATES) {
                store(moment, DType::F32, slot.add(column).cast(), count);
            }
        }
    }

    #[inline(always)]
    fn load(&self, dtype: DType, column: usize, count: usize) -> Elements<V> {
        let pointers = self.pointers;
        let mut moments = [V::splat(0.0); 2];
        // SAFETY: callers pass the step's type, and columns inside the row, which `RowRef::borrow`'s caller vouches for.
        unsafe {
            for (moment, slot) in moments.iter_mut().zip(pointers.slots).take(STATES) {
                *moment = load(DType::F32, slot.add(column).cast(), count);
            }
            let grad = load(DType::F32, pointers.gradient.add(column).cast(), count);
            let weight = match dtype {
                DType::F8E4M3 => load_values(DType::F8E4M3, pointers.weights, column + count, column),
                _ => load(dtype, pointers.weights.add(column * dtype.size()), count),
            };
            Elements { grad, weight, moments }
        }
    }
}

/// A closure over [`Elements`]. It must be inlined to be compiled with the vector type's instructions.
macro_rules! inlined {
    (|$elements:ident| $body:expr) => {
        std::convert::identity(
            #[inline(always)]
            |$elements: Elements<V>| $body,
        )
    };
}

pub(super) use inlined;
