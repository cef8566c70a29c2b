//! The bytes of a stored row: its weights, and then each slot of the optimizer's state.

use fbgemm_core::internal::random::mix;
use fbgemm_core::{DType, Error, Result};
use fbgemm_tbe_common::Plan;
use fbgemm_tbe_common::internal::table_types::{parameter_bytes, row_len, write_row};
use fbgemm_tbe_training::{Extent, Training};
use fbgemm_tbe_training_backward::{Algorithm, Optimizer, RateMode, Slot};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::ops::Range;

/// How rows are initialised. The fields' names are part of the stored format.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Init {
    /// The seed of the initial values.
    pub values: u64,
    /// The seed of stochastic rounding.
    pub rounding: u64,
    pub low: f32,
    pub high: f32,
}

impl Init {
    pub fn half_range_and_middle(&self) -> [f32; 2] {
        [(self.high - self.low) / 2.0, self.low.midpoint(self.high)]
    }
}

/// The weights, or one slot of the optimizer's state.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    pub slot: Option<Slot>,
    pub dtype: DType,
    pub per_element: bool,
}

impl Part {
    pub fn len(&self, dim: usize) -> usize {
        if self.per_element { row_len(self.dtype, dim) } else { 1 }
    }
}

#[derive(Debug)]
pub(crate) struct Layout {
    pub plan: Plan,
    pub parts: Vec<Part>,
    pub growing: bool,
    pub init: Init,
}

/// An error unless the optimizer works on each row alone.
pub(super) fn check_optimizer(optimizer: &Optimizer) -> Result<()> {
    let refuse = |what: &str| {
        let sentence = format_args!("`optimizer` has {what}, but stored tables need one that works on each row alone");
        Err(Error::bad_argument("optimizer", sentence))
    };
    if optimizer.averages() {
        return refuse("a moving average or an ensemble");
    }
    if optimizer.counter.is_some_and(|counter| counter.rate_mode != RateMode::Equal) {
        return refuse("a learning rate that follows counts");
    }
    Training::check_optimizer(optimizer)
}

/// The weights, and the slots that the optimizer has for each row.
pub(super) fn parts(dtype: DType, optimizer: &Optimizer) -> Vec<Part> {
    let mut parts = vec![Part { slot: None, dtype, per_element: true }];
    for (slot, extent) in optimizer.slots() {
        if extent != Extent::Whole {
            parts.push(Part {
                slot: Some(slot),
                dtype: optimizer.slot_dtype(slot),
                per_element: extent == Extent::Element,
            });
        }
    }
    parts
}

impl Layout {
    pub fn new(plan: Plan, optimizer: &Optimizer, growing: bool, init: Init) -> Result<Self> {
        check_optimizer(optimizer)?;
        if !(0.0..f32::INFINITY).contains(&(init.high - init.low)) {
            let found = format_args!("from {} to {}", init.low, init.high);
            return Err(Error::invalid("init_uniform", "a finite range", found));
        }
        Ok(Self { parts: parts(plan.table_dtype(), optimizer), plan, growing, init })
    }

    /// Where each part lies in a row of this table.
    pub fn ranges(&self, table: usize) -> Vec<Range<usize>> {
        let dim = self.plan.tables()[table].dim;
        let mut end = 0;
        let range = |part: &Part| {
            let start = end;
            end += part.len(dim) * part.dtype.size();
            start..end
        };
        self.parts.iter().map(range).collect()
    }

    pub fn row_bytes(&self) -> Vec<usize> {
        (0..self.plan.tables().len()).map(|table| self.ranges(table).last().map_or(0, |last| last.end)).collect()
    }

    /// All that must be the same for a directory to be read.
    pub fn describe(&self, algorithm: Algorithm) -> Value {
        let tables =
            self.plan.tables().iter().map(|t| json!({"rows": (!self.growing).then_some(t.rows), "dim": t.dim}));
        let slot = |part: &Part| match part.dtype {
            DType::F32 => part.slot.map(|slot| slot.name().to_owned()),
            dtype => part.slot.map(|slot| format!("{} of {dtype}", slot.name())),
        };
        let slots: Vec<_> = self.parts.iter().filter_map(slot).collect();
        let tables: Vec<_> = tables.collect();
        json!({"tables": tables, "dtype": self.plan.table_dtype(), "algorithm": algorithm, "slots": slots})
    }

    /// Writes a row that has never been updated. Tables of fixed size start as `EmbeddingBags` with the same seed does.
    pub fn initialize(&self, table: usize, id: i64, row: &mut [u8]) {
        let layout = self.plan.table_layouts()[table];
        let dtype = self.plan.table_dtype();
        let values = self.init.values;
        let seed = if self.growing { mix(values, row_id(true, table, 0, id)) } else { values };
        let first_element = if self.growing { 0 } else { (layout.start + id as usize * layout.dim) as u64 };
        let (weights, state) = row.split_at_mut(row_len(dtype, layout.dim) * dtype.size());
        initial_weights(dtype, seed, first_element, self.init.half_range_and_middle(), weights);
        state.fill(0);
    }
}

/// The number that seeds a row's stochastic rounding. In tables of fixed size it is the row's linear index.
pub(crate) fn row_id(growing: bool, table: usize, first_row: u64, id: i64) -> u64 {
    if growing { mix(mix(3, table as u64), id as u64) } else { first_row + id as u64 }
}

/// Draws the elements from number `first_element` on.
pub(crate) fn initial_weights(dtype: DType, seed: u64, first_element: u64, range: [f32; 2], weights: &mut [u8]) {
    let [half_range, middle] = range;
    let value_at = |column: usize| {
        // Uniform in [-1, 1).
        let uniform = (mix(seed, first_element + column as u64) >> 40) as f32 / (1 << 23) as f32 - 1.0;
        uniform * half_range + middle
    };
    write_row(dtype, weights.len() / dtype.size() - parameter_bytes(dtype), value_at, weights);
}
