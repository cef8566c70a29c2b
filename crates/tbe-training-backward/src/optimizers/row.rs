//! One row, as the CPU's optimizers see it.

use super::{Settings, power};
use crate::Slot;
use crate::state::{ROW_SLOTS, StatePointers};
use fbgemm_core::DType;
use fbgemm_core::internal::random::mix;
use fbgemm_simd::{Vector, load, round_stochastically, store};
use std::cell::Cell;
use std::marker::PhantomData;

/// What is the same for all rows of an update.
pub(crate) struct Step<'a> {
    pub(crate) state: &'a StatePointers,
    /// The type of the rows that optimizers get. Those of bytes are staged as F32.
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
            pointers: self,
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
    pointers: &'a RowRef,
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
        let mut sum = V::splat(0.0);
        self.for_each(
            #[inline(always)]
            |_, count, elements| {
                let value = if count < V::LANES { value(elements).first(count) } else { value(elements) };
                sum = value.mul_add(value, sum);
            },
        );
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
        let RowRef { weights, slots, key, .. } = *self.pointers;
        let dtype = self.step.dtype;
        // SAFETY: `RowRef::borrow`'s caller vouches for the row.
        let rounding_seed = if dtype == DType::F32 { None } else { unsafe { self.step.noise_key(key) } };
        self.for_each(
            #[inline(always)]
            |column, count, elements| {
                let mut elements = change(elements);
                if let Some(rounding_seed) = rounding_seed {
                    elements.weight = round_stochastically(elements.weight, dtype, rounding_seed, column);
                }
                // SAFETY: these columns are inside the row, which `RowRef::borrow`'s caller vouches for.
                unsafe {
                    store(elements.weight, dtype, weights.add(column * dtype.size()), count);
                    for (moment, slot) in elements.moments.into_iter().zip(slots).take(STATES) {
                        store(moment, DType::F32, slot.add(column).cast(), count);
                    }
                }
            },
        );
    }

    /// Calls `visit` with each vector's first column, its number of columns, and its values.
    #[inline(always)]
    fn for_each(&self, mut visit: impl FnMut(usize, usize, Elements<V>)) {
        let dim = self.pointers.dim;
        let mut column = 0;
        while column + V::LANES <= dim {
            visit(column, V::LANES, self.load(column, V::LANES));
            column += V::LANES;
        }
        if column < dim {
            visit(column, dim - column, self.load(column, dim - column));
        }
    }

    #[inline(always)]
    fn load(&self, column: usize, count: usize) -> Elements<V> {
        let pointers = self.pointers;
        let dtype = self.step.dtype;
        let mut moments = [V::splat(0.0); 2];
        // SAFETY: `for_each` passes columns inside the row, which `RowRef::borrow`'s caller vouches for.
        unsafe {
            for (moment, slot) in moments.iter_mut().zip(pointers.slots).take(STATES) {
                *moment = load(DType::F32, slot.add(column).cast(), count);
            }
            let grad = load(DType::F32, pointers.gradient.add(column).cast(), count);
            Elements { grad, weight: load(dtype, pointers.weights.add(column * dtype.size()), count), moments }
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
