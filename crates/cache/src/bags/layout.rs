//! The bytes of a stored row: its weights, and then each slot of the optimizer's state.

use fbgemm_core::internal::random::mix;
use fbgemm_core::{DType, Error, Result, bf16, f16};
use fbgemm_tbe_common::Plan;
use fbgemm_tbe_training::{Extent, Training};
use fbgemm_tbe_training_backward::{Algorithm, Optimizer, RateMode, Slot};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::ops::Range;

/// What rows start from.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Start {
    /// The seeds of the first values and of the rounding noise.
    pub values: u64,
    pub rounding: u64,
    pub low: f32,
    pub high: f32,
}

/// The weights, or a slot.
#[derive(Clone, Copy, Debug)]
pub(super) struct Part {
    pub slot: Option<Slot>,
    pub dtype: DType,
    per_element: bool,
}

impl Part {
    pub fn width(&self, dim: usize) -> usize {
        if self.per_element { dim } else { 1 }
    }
}

#[derive(Debug)]
pub(super) struct Layout {
    pub plan: Plan,
    pub parts: Vec<Part>,
    pub growing: bool,
    pub start: Start,
}

/// An error unless the optimizer works on each row alone.
pub(super) fn check_optimizer(optimizer: &Optimizer) -> Result<()> {
    let by_largest = |counter: fbgemm_tbe_training_backward::Counter| counter.rate_mode != RateMode::Equal;
    if optimizer.moving_average.is_some() || optimizer.counter.is_some_and(by_largest) {
        let found =
            if optimizer.moving_average.is_some() { "a moving average" } else { "one whose rate follows counts" };
        return Err(Error::invalid("optimizer", "one that works on each row alone", found));
    }
    Training::check_optimizer(optimizer)
}

/// The weights, and the slots that the optimizer has for each row.
pub(super) fn parts(dtype: DType, optimizer: &Optimizer) -> Vec<Part> {
    let slots = optimizer.slots().filter(|&(_, extent)| extent != Extent::Whole);
    let slots = slots.map(|(slot, extent)| Part {
        slot: Some(slot),
        dtype: DType::F32,
        per_element: extent == Extent::Element,
    });
    [Part { slot: None, dtype, per_element: true }].into_iter().chain(slots).collect()
}

impl Layout {
    pub fn new(plan: Plan, optimizer: &Optimizer, growing: bool, start: Start) -> Result<Self> {
        check_optimizer(optimizer)?;
        if !(0.0..f32::INFINITY).contains(&(start.high - start.low)) {
            let found = format_args!("from {} to {}", start.low, start.high);
            return Err(Error::invalid("init_uniform", "a finite range", found));
        }
        Ok(Self { parts: parts(plan.table_dtype(), optimizer), plan, growing, start })
    }

    /// Where each part lies in a row of this table.
    pub fn ranges(&self, table: usize) -> Vec<Range<usize>> {
        let dim = self.plan.tables()[table].dim;
        let mut end = 0;
        let range = |part: &Part| {
            let start = end;
            end += part.width(dim) * part.dtype.size();
            start..end
        };
        self.parts.iter().map(range).collect()
    }

    pub fn row_bytes(&self) -> Vec<usize> {
        (0..self.plan.tables().len()).map(|table| self.ranges(table).last().map_or(0, |last| last.end)).collect()
    }

    /// All that must be the same for a folder to be read.
    pub fn describe(&self, algorithm: Algorithm) -> Value {
        let tables =
            self.plan.tables().iter().map(|t| json!({"rows": (!self.growing).then_some(t.rows), "dim": t.dim}));
        let slots: Vec<_> = self.parts.iter().filter_map(|part| part.slot.map(Slot::name)).collect();
        let tables: Vec<_> = tables.collect();
        json!({"tables": tables, "dtype": self.plan.table_dtype(), "algorithm": algorithm, "slots": slots})
    }

    /// What a row's rounding noise depends on. In tables of fixed size it is the row's number among all.
    pub fn name(&self, table: usize, id: i64) -> u64 {
        match self.growing {
            true => mix(mix(3, table as u64), id as u64),
            false => self.plan.table_layouts()[table].first_row as u64 + id as u64,
        }
    }

    /// Writes a row that has never been updated. Tables of fixed size start as `EmbeddingBags` with the same seed does.
    pub fn fresh(&self, table: usize, id: i64, row: &mut [u8]) {
        let place = self.plan.table_layouts()[table];
        let dtype = self.plan.table_dtype();
        let Start { values, low, high, .. } = self.start;
        let (key, first) = match self.growing {
            true => (mix(values, self.name(table, id)), 0),
            false => (values, (place.start + id as usize * place.dim) as u64),
        };
        let (weights, state) = row.split_at_mut(place.dim * dtype.size());
        for (element, bytes) in (first..).zip(weights.chunks_exact_mut(dtype.size())) {
            let unit = (mix(key, element) >> 40) as f32 / (1 << 23) as f32 - 1.0;
            let value = unit * ((high - low) / 2.0) + low.midpoint(high);
            match dtype {
                DType::F16 => bytes.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
                DType::BF16 => bytes.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
                _ => bytes.copy_from_slice(&value.to_le_bytes()),
            }
        }
        state.fill(0);
    }
}
