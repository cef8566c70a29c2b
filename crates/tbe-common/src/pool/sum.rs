//! The CPU loop under lookups and updates: scaled sums of scattered rows.
//!
//! Memory latency is the limit. A block of up to eight vectors of a sum stays in registers, while the same columns
//! of later rows are prefetched across the ends of sums. Terms are added in their order.

use crate::table_types::{E4m3, Int8, parameter_bytes};
use fbgemm_core::{Context, DType};
use fbgemm_simd::{Task, Vector, dispatch, load, prefetch_line, store};

/// How many terms ahead to prefetch.
const PREFETCH_DISTANCE: usize = 32;
/// How many sums ahead to prefetch the output.
const OUTPUT_PREFETCH_DISTANCE: usize = 8;
const MAX_VECTORS: usize = 8;

/// One row of a sum. A null row adds nothing.
#[derive(Clone, Copy)]
pub struct Term {
    pub row: *const u8,
    pub scale: f32,
}

/// How a row holds its values.
pub trait RowFormat: Copy {
    /// The size of a value.
    const BITS: usize;
    /// Whether the row starts with an F16 scale and an F16 bias for its values.
    const SCALED: bool = false;
    /// Whether it ends with an F32 scale and an F32 bias instead.
    const SCALED_AT_END: bool = false;

    /// The `count.min(LANES)` values from `column`, a multiple of `LANES`. Must be `#[inline(always)]`.
    ///
    /// # Safety
    /// `values` must point into a row that has them.
    unsafe fn load<V: Vector>(self, values: *const u8, column: usize, count: usize) -> V;
}

#[derive(Clone, Copy)]
struct Floats<const DTYPE: usize>;

impl<const DTYPE: usize> RowFormat for Floats<DTYPE> {
    const BITS: usize = [32, 16, 16][DTYPE];

    #[inline(always)]
    unsafe fn load<V: Vector>(self, values: *const u8, column: usize, count: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { load([DType::F32, DType::F16, DType::BF16][DTYPE], values.add(column * (Self::BITS / 8)), count) }
    }
}

/// Sums of consecutive terms.
#[derive(Clone, Copy)]
pub struct Sums<'a> {
    pub dim: usize,
    /// Terms after the last sum's are only prefetched.
    pub terms: &'a [Term],
    /// Sum `i` has the terms `offsets[i]..offsets[i + 1]`.
    pub offsets: &'a [u32],
    /// Whether to divide each sum by its number of terms.
    pub mean: bool,
    pub output: *mut u8,
    pub output_dtype: DType,
    /// In elements.
    pub output_stride: usize,
}

impl Sums<'_> {
    /// # Safety
    /// Each row must hold `dim` values in this format, and the output must have room for every sum, to which nothing
    /// else has access.
    pub unsafe fn of<F: RowFormat>(self, context: &Context, format: F) {
        dispatch(context, SumsOf { sums: self, format });
    }

    /// # Safety
    /// As for [`Sums::of`], with rows of F32, F16 or BF16.
    pub unsafe fn of_floats(self, context: &Context, dtype: DType) {
        // SAFETY: the caller's promise.
        unsafe {
            match dtype {
                DType::F16 => self.of(context, Floats::<1>),
                DType::BF16 => self.of(context, Floats::<2>),
                _ => self.of(context, Floats::<0>),
            }
        }
    }

    /// # Safety
    /// As for [`Sums::of`], with rows of any type that training tables can have.
    pub unsafe fn of_type(self, context: &Context, dtype: DType) {
        // SAFETY: the caller's promise.
        unsafe {
            match dtype {
                DType::F8E4M3 => self.of(context, E4m3),
                DType::U8 => self.of(context, Int8),
                _ => self.of_floats(context, dtype),
            }
        }
    }
}

/// Made only by `of`, whose promise it carries.
struct SumsOf<'a, F> {
    sums: Sums<'a>,
    format: F,
}

impl<F: RowFormat> Task for SumsOf<'_, F> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        let Self { sums: all, format } = self;
        let mut first = 0;
        let count = all.offsets.len().saturating_sub(1);
        while first < count {
            // The blocks of a wide row follow each other soon, while its page is still open and translated.
            let mut end = count;
            if all.dim > MAX_VECTORS * V::LANES {
                let reach = all.offsets[first] + PREFETCH_DISTANCE as u32;
                end = (first + 1..count).find(|&sum| all.offsets[sum] >= reach).unwrap_or(count);
            }
            let output = all.output.wrapping_add(first * all.output_stride * all.output_dtype.size());
            let round = Self { sums: Sums { offsets: &all.offsets[first..=end], output, ..all }, format };
            let mut column = 0;
            while column < all.dim {
                // Every block but the last is a multiple of four values, so each starts on a byte.
                column += match all.dim - column {
                    left if left >= MAX_VECTORS * V::LANES => round.block::<V, MAX_VECTORS>(column),
                    left if left >= 4 * V::LANES => round.block::<V, 4>(column),
                    left if left > 2 * V::LANES => round.block::<V, 3>(column),
                    left if left > V::LANES => round.block::<V, 2>(column),
                    _ => round.block::<V, 1>(column),
                };
            }
            first = end;
        }
    }
}

/// Prefetches `bytes`, which are at most the constant `limit`, with no branch that depends on their alignment.
#[inline(always)]
fn prefetch_lines(start: *const u8, limit: usize, bytes: usize) {
    (0..limit.div_ceil(64)).for_each(|line| prefetch_line(start.wrapping_add(line * 64)));
    prefetch_line(start.wrapping_add(bytes - 1));
}

impl<F: RowFormat> SumsOf<'_, F> {
    /// `N` vectors of every sum from `column`, of which only the last of up to three can be partial. Returns their
    /// columns.
    #[inline(always)]
    fn block<V: Vector, const N: usize>(&self, column: usize) -> usize {
        let Sums { terms, offsets, mean, output_dtype, .. } = self.sums;
        let count = if N >= 4 { N * V::LANES } else { (self.sums.dim - column).min(N * V::LANES) };
        let output_size = output_dtype.size();
        let lanes = |v: usize| if v + 1 < N || N >= 4 { V::LANES } else { count - (N - 1) * V::LANES };
        let mut output = self.sums.output.wrapping_add(column * output_size);
        let output_stride_bytes = self.sums.output_stride * output_size;
        let header = if F::SCALED { 4 } else { 0 };
        let column_bytes = column * F::BITS / 8;
        let max_bytes = header + (N * V::LANES * F::BITS).div_ceil(8);
        let bytes = header + (count * F::BITS).div_ceil(8);

        for bounds in offsets.windows(2) {
            let start = bounds[0] as usize;
            let end = bounds[1] as usize;
            prefetch_lines(
                output.wrapping_add(OUTPUT_PREFETCH_DISTANCE * output_stride_bytes),
                N * V::LANES * 4,
                count * output_size,
            );
            let mut sums = [V::splat(0.0); N];
            let mut bias_sum = V::splat(0.0);
            for (at, term) in (start..).zip(&terms[start..end]) {
                if let Some(later) = terms.get(at + PREFETCH_DISTANCE) {
                    prefetch_lines(later.row.wrapping_add(column_bytes), max_bytes, bytes);
                    if F::SCALED_AT_END {
                        prefetch_line(later.row.wrapping_add(self.sums.dim + parameter_bytes(DType::U8) - 1));
                    }
                }
                if term.row.is_null() {
                    continue;
                }
                let mut factor = V::splat(term.scale);
                if F::SCALED || F::SCALED_AT_END {
                    // SAFETY: the row starts or ends with these.
                    let [scale, bias] = unsafe {
                        if F::SCALED { V::splat_f16_pair(term.row) } else { Int8::parameters(term.row, self.sums.dim) }
                    };
                    bias_sum = bias.mul_add(factor, bias_sum);
                    factor = scale * factor;
                }
                for (v, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: these columns are below `dim`, which the caller of `of` vouches for.
                    let values: V =
                        unsafe { self.format.load(term.row.add(header + column_bytes), v * V::LANES, lanes(v)) };
                    *sum = values.mul_add(factor, *sum);
                }
            }
            let scale = V::splat(if mean { 1.0 / (end - start).max(1) as f32 } else { 1.0 });
            for (v, sum) in sums.into_iter().enumerate() {
                let sum = if F::SCALED || F::SCALED_AT_END { sum + bias_sum } else { sum };
                // SAFETY: as above, for the output.
                unsafe { store(sum * scale, output_dtype, output.add(v * V::LANES * output_size), lanes(v)) };
            }
            output = output.wrapping_add(output_stride_bytes);
        }
        count
    }
}
