//! One row, as the CPU's rules see it.

use super::{Settings, power};
use crate::Slot;
use crate::state::{Pointers, ROW_SLOTS};
use fbgemm_core::DType;
use fbgemm_core::internal::random::mix;
use fbgemm_simd::{Vector, load, round_stochastically, store};
use std::cell::Cell as Mutable;
use std::marker::PhantomData;

/// What is the same for all rows of an update.
pub(crate) struct Step<'a> {
    pub(crate) state: &'a Pointers,
    pub(crate) dtype: DType,
    pub(super) settings: &'a Settings,
    pub(super) number: i64,
    pub(super) rate: f32,
    pub(super) corrections: [f32; 2],
    pub(super) max_count: f32,
    noise: Option<u64>,
}

impl<'a> Step<'a> {
    /// # Safety
    /// `state` must be on the CPU and still borrowed.
    pub(crate) unsafe fn new(state: &'a Pointers, settings: &'a Settings, dtype: DType, number: i64) -> Self {
        // SAFETY: each pointer is null or has been checked for this many elements.
        let (rate, max_count, seed, counter) = unsafe {
            let progress = state.progress;
            (
                state.learning_rate.as_ref(),
                state.max_counter.as_ref(),
                progress.seed.as_ref(),
                progress.counter.as_ref(),
            )
        };
        let rounding = counter.filter(|_| state.rounds != 0);
        Self {
            state,
            dtype,
            settings,
            number,
            rate: rate.copied().unwrap_or(0.0),
            corrections: settings.corrections(number),
            max_count: max_count.map_or(1.0, |count| count.max(1.0)),
            noise: rounding.map(|counter| mix(seed.copied().unwrap_or(0), counter.updates.into())),
        }
    }
}

impl Settings {
    /// What Adam multiplies its two moments by after this many updates.
    pub(super) fn corrections(&self, updates: i64) -> [f32; 2] {
        [self.hyper.beta1, self.hyper.beta2].map(|beta| (1.0 / (1.0 - power(beta.into(), updates.max(1)))) as f32)
    }
}

/// Where a row, its gradient and its state are.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) gradient: *const f32,
    pub(crate) weights: *mut u8,
    /// By the numbers of `Slot`. Those that the optimizer does not have are null.
    pub(crate) slots: [*mut f32; ROW_SLOTS],
    pub(crate) dim: usize,
    /// Among the rows of all tables.
    pub(crate) key: usize,
}

impl Place {
    /// # Safety
    /// The place must lie in the step's state, whose first `STATES` momentum slots must have a value per element, and
    /// nothing else may touch it while the result lives.
    #[inline(always)]
    pub(super) unsafe fn row<'a, V, const STATES: usize>(&'a self, step: &'a Step<'a>) -> Row<'a, V, STATES> {
        // SAFETY: a slot that is not null and not one of the first `STATES` has a value per row.
        let own = |slot: usize| unsafe { self.slots[slot].cast::<Mutable<f32>>().as_ref() };
        Row {
            place: self,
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
pub(super) struct Cell<V> {
    pub(super) g: V,
    pub(super) w: V,
    pub(super) m: [V; 2],
}

/// A row with `STATES` moments per element. The state per row is there if the optimizer has it.
pub(super) struct Row<'a, V, const STATES: usize> {
    place: &'a Place,
    step: &'a Step<'a>,
    squares: Option<&'a Mutable<f32>>,
    pub(super) prev_iter: Option<&'a Mutable<f32>>,
    pub(super) count: Option<&'a Mutable<f32>>,
    vector: PhantomData<V>,
}

impl<V: Vector, const STATES: usize> Row<'_, V, STATES> {
    /// Replaces the row's one sum of squares with `change` of it, and returns the result.
    #[inline(always)]
    pub(super) fn change_squares(&self, change: impl FnOnce(f32) -> f32) -> f32 {
        let new = change(self.squares.map_or(0.0, Mutable::get));
        self.squares.inspect(|squares| squares.set(new));
        new
    }

    /// The sum over the row of the squares of `value`.
    #[inline(always)]
    pub(super) fn sum_squares(&self, value: impl Fn(Cell<V>) -> V) -> f32 {
        let mut sum = V::splat(0.0);
        self.for_each(
            #[inline(always)]
            |_, count, cell| {
                let value = if count < V::LANES { value(cell).first(count) } else { value(cell) };
                sum = value.mul_add(value, sum);
            },
        );
        sum.sum()
    }

    #[inline(always)]
    pub(super) fn mean_square(&self, value: impl Fn(Cell<V>) -> V) -> f32 {
        self.sum_squares(value) / self.place.dim as f32
    }

    #[inline(always)]
    pub(super) fn norm(&self, value: impl Fn(Cell<V>) -> V) -> f32 {
        self.sum_squares(value).sqrt()
    }

    /// Stores the weights and moments that `change` returns.
    #[inline(always)]
    pub(super) fn update(self, change: impl Fn(Cell<V>) -> Cell<V>) {
        let Place { weights, slots, key, .. } = *self.place;
        let dtype = self.step.dtype;
        let ids = self.step.state.row_ids;
        // SAFETY: there are no ids, or one for each key.
        let id = || if ids.is_null() { key as u64 } else { unsafe { ids.add(key).read() } };
        let noise = self.step.noise.map(|noise| mix(noise, id()) as u32);
        self.for_each(
            #[inline(always)]
            |column, count, cell| {
                let mut cell = change(cell);
                if let Some(noise) = noise {
                    cell.w = round_stochastically(cell.w, dtype, noise, column);
                }
                // SAFETY: these columns are inside the row, which `Place::row`'s caller vouches for.
                unsafe {
                    store(cell.w, dtype, weights.add(column * dtype.size()), count);
                    for (moment, slot) in cell.m.into_iter().zip(slots).take(STATES) {
                        store(moment, DType::F32, slot.add(column).cast(), count);
                    }
                }
            },
        );
    }

    /// Calls `visit` with each vector's first column, its number of columns, and its values.
    #[inline(always)]
    fn for_each(&self, mut visit: impl FnMut(usize, usize, Cell<V>)) {
        let dim = self.place.dim;
        let mut column = 0;
        while column + V::LANES <= dim {
            visit(column, V::LANES, self.cell(column, V::LANES));
            column += V::LANES;
        }
        if column < dim {
            visit(column, dim - column, self.cell(column, dim - column));
        }
    }

    #[inline(always)]
    fn cell(&self, column: usize, count: usize) -> Cell<V> {
        let place = self.place;
        let dtype = self.step.dtype;
        let mut m = [V::splat(0.0); 2];
        // SAFETY: `for_each` passes columns inside the row, which `Place::row`'s caller vouches for.
        unsafe {
            for (moment, slot) in m.iter_mut().zip(place.slots).take(STATES) {
                *moment = load(DType::F32, slot.add(column).cast(), count);
            }
            let g = load(DType::F32, place.gradient.add(column).cast(), count);
            Cell { g, w: load(dtype, place.weights.add(column * dtype.size()), count), m }
        }
    }
}

/// A closure over cells. It must be inlined to be compiled with the vector type's instructions.
macro_rules! cells {
    (|$cell:ident| $body:expr) => {
        std::convert::identity(
            #[inline(always)]
            |$cell: Cell<V>| $body,
        )
    };
}

pub(super) use cells;
