//! Rows of U8 and state of BF16 on the CPU.
//!
//! The optimizers know neither. A round's rows are decoded into a buffer of F32 that stays in L1, updated there, and
//! encoded again, which for U8 needs all of a row's new values anyway.

use super::Update;
use crate::optimizers::{RowRef, Step};
use crate::state::SLOT_NOISE_STEP;
use fbgemm_core::{Context, DType};
use fbgemm_simd::{MAX_LANES, Task, Vector, dispatch, prefetch};
use fbgemm_tbe_common::internal::table_types::{decode_row, encode_row, row_len};
use std::slice;

/// A row's weights, or its share of a momentum slot.
#[derive(Clone, Copy)]
struct Part {
    slot: Option<usize>,
    dtype: DType,
    values: usize,
    is_staged: bool,
}

impl Part {
    #[inline(always)]
    fn address(&self, row: &RowRef) -> *mut u8 {
        self.slot.map_or(row.weights, |slot| row.slots[slot].cast())
    }
}

/// The buffer of one task, for one table.
pub(super) struct Staging {
    parts: Vec<Part>,
    buffer: Vec<f32>,
    /// The rows of a round, as the optimizer gets them.
    staged: Vec<RowRef>,
}

impl Staging {
    /// For rounds of this many rows, unless the optimizer can work on them where they are.
    pub(super) fn new(update: &Update<'_>, dim: usize, rows: usize) -> Option<Self> {
        let has_codes = update.dtype == DType::U8;
        if !has_codes && update.state.narrow_slots == 0 {
            return None;
        }
        let mut parts = vec![Part { slot: None, dtype: update.dtype, values: dim, is_staged: has_codes }];
        let element_states = update.kind.element_states();
        for slot in 0..element_states + usize::from(update.kind.has_row_state()) {
            let dtype = update.state.slot_dtype(slot);
            let values = if slot < element_states { dim } else { 1 };
            parts.push(Part { slot: Some(slot), dtype, values, is_staged: dtype != DType::F32 });
        }
        let staged = parts.iter().filter(|part| part.is_staged);
        let per_row: usize = staged.map(|part| part.values.next_multiple_of(MAX_LANES)).sum();
        Some(Self { parts, buffer: vec![0.0; rows * per_row + MAX_LANES], staged: Vec::with_capacity(rows) })
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, row: &RowRef) {
        for part in &self.parts {
            // The processor's own prefetcher follows a longer row.
            prefetch(part.address(row), row_len(part.dtype, part.values.min(512)) * part.dtype.size());
        }
    }

    /// Calls `update` with the first `count` rows as F32, and prefetches as many after them. `update` returns a bit for
    /// each row that it has left as it was, as does this.
    ///
    /// # Safety
    /// The rows must be of the update and the table that this was made for, and `count` at most its round. Nothing else
    /// may touch the first `count`.
    pub(super) unsafe fn around(
        &mut self,
        context: &Context,
        step: &Step<'_>,
        rows: &[RowRef],
        count: usize,
        update: impl FnOnce(&[RowRef]) -> u32,
    ) -> u32 {
        dispatch(context, Decode { staging: self, rows, count });
        let skipped = update(&self.staged);
        dispatch(context, Encode { staging: self, step, rows, skipped });
        skipped
    }
}

/// Made only by `around`, whose promise it carries, as is [`Encode`].
struct Decode<'a> {
    staging: &'a mut Staging,
    rows: &'a [RowRef],
    count: usize,
}

impl Task for Decode<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        let Self { staging, rows, count } = self;
        // Vectors that straddle cache lines would make each load wait for the store before it.
        let mut free = staging.buffer.as_mut_ptr().map_addr(|address| address.next_multiple_of(4 * MAX_LANES));
        staging.staged.clear();
        for row in &rows[..count] {
            let mut staged = *row;
            for part in staging.parts.iter().filter(|part| part.is_staged) {
                // SAFETY: the row has this part, and the buffer has room for those of a round.
                unsafe { decode_row::<V>(part.dtype, part.address(row), slice::from_raw_parts_mut(free, part.values)) };
                match part.slot {
                    Some(slot) => staged.slots[slot] = free,
                    None => staged.weights = free.cast(),
                }
                free = free.wrapping_add(part.values.next_multiple_of(MAX_LANES));
            }
            staging.staged.push(staged);
        }
    }
}

struct Encode<'a> {
    staging: &'a Staging,
    step: &'a Step<'a>,
    rows: &'a [RowRef],
    skipped: u32,
}

impl Task for Encode<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        for (i, (row, staged)) in self.rows.iter().zip(&self.staging.staged).enumerate() {
            // Encoding has the most arithmetic to do while the rows arrive.
            if let Some(later) = self.rows.get(i + self.staging.staged.len()) {
                self.staging.prefetch(later);
            }
            if self.skipped >> i & 1 != 0 {
                continue;
            }
            // SAFETY: the key is that of a row.
            let row_key = unsafe { self.step.noise_key(row.key) };
            for part in self.staging.parts.iter().filter(|part| part.is_staged) {
                let offset = part.slot.map_or(0, |slot| SLOT_NOISE_STEP.wrapping_mul(slot as u32 + 1));
                let key = row_key.map(|key| key.wrapping_add(offset));
                // SAFETY: `Decode` has put this part of the row there, and nothing else touches the row.
                unsafe {
                    let values = slice::from_raw_parts(part.address(staged).cast(), part.values);
                    encode_row::<V>(part.dtype, values, key, part.address(row));
                }
            }
        }
    }
}
