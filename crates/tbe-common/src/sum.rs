//! The CPU loop under both passes: scaled sums of scattered rows.
//!
//! Memory latency is the limit. A block of up to eight vectors of a sum stays in registers, while the same columns
//! of later rows are prefetched across the borders of sums. Terms are added in their order.

use fbgemm_core::{Context, DType};
use fbgemm_simd::{Task, Vector, dispatch, load, prefetch_line, store};

/// How many terms ahead to prefetch.
const AHEAD: usize = 16;
/// How many sums ahead to prefetch the output.
const OUTPUT_AHEAD: usize = 8;
const MAX_VECTORS: usize = 8;

/// One row of a sum. A null row adds nothing.
#[derive(Clone, Copy)]
pub struct Term {
    pub row: *const u8,
    pub scale: f32,
}

/// Sums of consecutive terms.
#[derive(Clone, Copy)]
pub struct Sums<'a> {
    pub dtype: DType,
    pub dim: usize,
    /// Terms after the last sum's are only prefetched.
    pub terms: &'a [Term],
    /// Sum `i` has the terms `borders[i]..borders[i + 1]`.
    pub borders: &'a [u32],
    /// Whether to divide each sum by its number of terms.
    pub mean: bool,
    pub output: *mut u8,
    pub output_dtype: DType,
    /// In elements.
    pub output_stride: usize,
}

impl Sums<'_> {
    /// # Safety
    /// Each row must hold `dim` elements of `dtype`, and the output must have room for every sum, to which nothing
    /// else has access.
    pub unsafe fn compute(self, context: &Context) {
        match self.dtype {
            DType::F16 => dispatch(context, Typed::<1>(self)),
            DType::BF16 => dispatch(context, Typed::<2>(self)),
            _ => dispatch(context, Typed::<0>(self)),
        }
    }
}

/// Made only by `compute`, whose promise it carries.
struct Typed<'a, const DTYPE: usize>(Sums<'a>);

impl<const DTYPE: usize> Task for Typed<'_, DTYPE> {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        for column in (0..self.0.dim).step_by(MAX_VECTORS * V::LANES) {
            let count = (self.0.dim - column).min(MAX_VECTORS * V::LANES);
            match count.div_ceil(V::LANES) {
                1 => self.block::<V, 1>(column, count),
                2 => self.block::<V, 2>(column, count),
                3 => self.block::<V, 3>(column, count),
                4 => self.block::<V, 4>(column, count),
                5 => self.block::<V, 5>(column, count),
                6 => self.block::<V, 6>(column, count),
                7 => self.block::<V, 7>(column, count),
                _ => self.block::<V, 8>(column, count),
            }
        }
    }
}

/// Prefetches `bytes`, which are at most the constant `limit`, with no branch that depends on their alignment.
#[inline(always)]
fn prefetch_lines(start: *const u8, limit: usize, bytes: usize) {
    for line in 0..=limit.div_ceil(64) {
        prefetch_line(start.wrapping_add((line * 64).min(bytes - 1)));
    }
}

impl<const DTYPE: usize> Typed<'_, DTYPE> {
    /// Columns `column..column + count` of every sum. Only the last of the `N` vectors can be partial.
    #[inline(always)]
    fn block<V: Vector, const N: usize>(&self, column: usize, count: usize) {
        let Sums { terms, borders, mean, output_dtype, .. } = self.0;
        let dtype = [DType::F32, DType::F16, DType::BF16][DTYPE];
        let (size, output_size) = (dtype.size(), output_dtype.size());
        let lanes = |v: usize| if v + 1 < N { V::LANES } else { count - (N - 1) * V::LANES };
        let (mut output, output_step) =
            (self.0.output.wrapping_add(column * output_size), self.0.output_stride * output_size);

        for border in borders.windows(2) {
            let (start, end) = (border[0] as usize, border[1] as usize);
            prefetch_lines(output.wrapping_add(OUTPUT_AHEAD * output_step), N * V::LANES * 4, count * output_size);
            let mut sums = [V::splat(0.0); N];
            for (at, term) in (start..).zip(&terms[start..end]) {
                if let Some(later) = terms.get(at + AHEAD) {
                    prefetch_lines(later.row.wrapping_add(column * size), N * V::LANES * size, count * size);
                }
                if term.row.is_null() {
                    continue;
                }
                for (v, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: these columns are below `dim`, which `compute`'s caller vouches for.
                    let values: V = unsafe { load(dtype, term.row.add((column + v * V::LANES) * size), lanes(v)) };
                    *sum = values.mul_add(V::splat(term.scale), *sum);
                }
            }
            let scale = V::splat(if mean { 1.0 / (end - start).max(1) as f32 } else { 1.0 });
            for (v, sum) in sums.into_iter().enumerate() {
                // SAFETY: as above, for the output.
                unsafe { store(sum * scale, output_dtype, output.add(v * V::LANES * output_size), lanes(v)) };
            }
            output = output.wrapping_add(output_step);
        }
    }
}
