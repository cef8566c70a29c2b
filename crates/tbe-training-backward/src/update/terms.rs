//! Where the CPU finds the gradient of each lookup.
//!
//! A feature's rows of the gradient lie a whole sample apart, and with the usual dims that puts all of them in a few
//! sets of each cache. So a task that reads a few rows many times first copies them next to each other.

use crate::gradient::Gradient;
use fbgemm_core::internal::lists;
use fbgemm_core::{Context, DType};
use fbgemm_simd::prefetch;
use fbgemm_tbe_common::internal::pool::{Sums, Term};
use fbgemm_tbe_common::internal::saved::{GradientRow, HostSaved};
use std::ops::Range;

/// The most bytes that are copied, which must stay in L2.
const PACKED_BYTES: usize = 1 << 19;
/// The fewest reads of a row, on average, that repay its copy.
const PACKED_READS: usize = 3;
/// How many rows ahead to prefetch.
const PREFETCH_DISTANCE: usize = 8;
const CACHE_LINE: usize = 64;
const ABSENT: Term = Term { row: std::ptr::null(), scale: 0.0 };

/// The gradients of some sorted lookups in one table.
pub(super) struct Terms<'a> {
    context: &'a Context,
    gradient: &'a Gradient<'a>,
    saved: &'a HostSaved<'a>,
    dim: usize,
    packed: Option<Packed>,
}

/// Copies of consecutive gradient rows.
struct Packed {
    first_position: u32,
    terms: Vec<Term>,
    _rows: Vec<u8>,
}

impl<'a> Terms<'a> {
    pub(super) fn new(
        context: &'a Context,
        gradient: &'a Gradient<'a>,
        saved: &'a HostSaved<'a>,
        dim: usize,
        lookups: Range<usize>,
    ) -> Self {
        let in_place = Self { context, gradient, saved, dim, packed: None };
        Self { packed: in_place.pack(&saved.positions[lookups]), ..in_place }
    }

    pub(super) fn dim(&self) -> usize {
        self.dim
    }

    /// The gradient of each of these lookups, which must be among those that `self` was made for. One that does not lie
    /// inside the gradient is null.
    pub(super) fn of(&self, lookups: Range<usize>) -> Vec<Term> {
        let positions = self.saved.positions[lookups].iter();
        if let Some(Packed { first_position, terms, .. }) = &self.packed {
            return positions.map(|position| terms[(position - first_position) as usize]).collect();
        }
        let rows = self.saved.gradient_rows;
        let locate = self.locator();
        positions.map(move |&position| rows.get(position as usize).map_or(ABSENT, &locate)).collect()
    }

    /// Writes the sum of the terms between each two offsets.
    ///
    /// # Safety
    /// The terms must come from [`Self::of`], and `to` must have room for the sums.
    pub(super) unsafe fn sum(&self, terms: &[Term], offsets: &[u32], to: *mut f32) {
        let dim = self.dim;
        let sums =
            Sums { dim, terms, offsets, mean: false, output: to.cast(), output_dtype: DType::F32, output_stride: dim };
        // SAFETY: each term is inside the gradient or its copies, which `self` keeps. The rest is the caller's promise.
        unsafe { sums.of_floats(self.context, self.gradient.dtype()) }
    }

    #[inline(always)]
    fn locator(&self) -> impl Fn(&GradientRow) -> Term + use<> {
        let gradient = self.gradient.params();
        let element_size = self.gradient.dtype().size();
        let dim = self.dim;
        move |row| match gradient.locate(row.start, dim) {
            Some(start) => Term { row: gradient.data.wrapping_add(start * element_size), scale: row.scale },
            None => ABSENT,
        }
    }

    /// Copies the rows from the least of these positions to the greatest, if that is worth it and there is room.
    fn pack(&self, positions: &[u32]) -> Option<Packed> {
        let first = positions.iter().fold(u32::MAX, |least, &position| least.min(position));
        let last = positions.iter().fold(0, |greatest, &position| greatest.max(position));
        let rows = self.saved.gradient_rows.get(first as usize..=last as usize)?;
        let row_bytes = self.dim * self.gradient.dtype().size();
        if rows.len() * PACKED_READS > positions.len() || rows.len() * row_bytes > PACKED_BYTES {
            return None;
        }
        let mut terms = lists::collect(rows.iter().map(self.locator())).ok()?;
        let mut copies = lists::with_capacity::<u8>(rows.len() * row_bytes + CACHE_LINE).ok()?;
        let start = copies.as_mut_ptr().map_addr(|address| address.next_multiple_of(CACHE_LINE));
        for i in 0..terms.len() {
            if let Some(later) = terms.get(i + PREFETCH_DISTANCE) {
                prefetch(later.row, row_bytes);
            }
            if terms[i].row.is_null() {
                continue;
            }
            // SAFETY: the row lies inside the gradient, and the list has room for all rows after a line's start.
            unsafe { start.add(i * row_bytes).copy_from_nonoverlapping(terms[i].row, row_bytes) };
            terms[i].row = start.wrapping_add(i * row_bytes);
        }
        Some(Packed { first_position: first, terms, _rows: copies })
    }
}
