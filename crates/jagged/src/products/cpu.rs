//! A task takes bands of a few hundred rows, and multiplies each on its own thread, a K-tile at a time.

use super::{Operand, Product};
use fbgemm_core::{Context, DType, Result};
use fbgemm_segments::Operator;
use fbgemm_simd::gemm::{Gemm, Matrix};
use std::ops::Range;

/// The most rows of a band and terms of a slice, and the multiplications that a task should have.
const BAND: usize = 256;
const SLICE: usize = 512;
const SHARE: usize = 1 << 21;

/// The rows from `first` on of the result for one segment and head.
struct Band {
    segment: usize,
    start: usize,
    length: usize,
    head: usize,
    first: usize,
    height: usize,
}

impl Band {
    /// These rows and columns of an operand. The columns of both factors run along K.
    fn tile(&self, dtype: DType, of: Operand, rows: Range<usize>, columns: Range<usize>) -> Matrix {
        let first = of.per_segment.map_or(self.start * of.pitch, |each| self.segment * each) + self.head * of.per_head;
        let stored = |rows: Range<usize>, columns: Range<usize>| {
            let data = of.data.wrapping_add((first + rows.start * of.pitch + columns.start) * dtype.size());
            Matrix::row_major(data, dtype, rows.len(), columns.len(), of.pitch)
        };
        if of.across { stored(columns, rows).transposed() } else { stored(rows, columns) }
    }

    /// # Safety
    /// The band must be of a checked segment, and nothing else may be using its rows of the result.
    unsafe fn multiply(&self, context: &Context, p: &Product<'_>, gemm: &mut Gemm, buffer: &mut Vec<f32>) {
        let (rows, terms) =
            if p.jagged_terms { (p.rows, p.terms.min(self.length)) } else { (p.rows.min(self.length), p.terms) };
        let live = if terms == 0 { 0 } else { rows.saturating_sub(self.first).min(self.height) };
        let live_rows = self.first..self.first + live;
        let result = self.tile(p.dtype, p.result, live_rows.clone(), 0..p.columns);
        let accumulators = result.as_f32(buffer);
        // SAFETY: the caller's promise, and the operands have room for the product's extents.
        unsafe {
            for k in (0..terms).step_by(SLICE).take_while(|_| live > 0) {
                let k_tile = k..terms.min(k + SLICE);
                let a = self.tile(p.dtype, p.left, live_rows.clone(), k_tile.clone());
                let b = self.tile(p.dtype, p.right, 0..p.columns, k_tile).transposed();
                gemm.multiply(context, a, b, accumulators, k > 0);
            }
            accumulators.store(context, result);
            for row in live..self.height {
                result.row(row).write_bytes(0, p.columns * p.dtype.size());
            }
        }
    }
}

pub(super) fn run(op: &Operator<'_>, product: &Product<'_>) -> Result<()> {
    let offsets = product.offsets.checked(op)?;
    let jagged = product.result.per_segment.is_none();
    if product.columns == 0 {
        return Ok(());
    }
    if jagged {
        // SAFETY: a jagged result is new, and has the offsets' rows.
        unsafe { offsets.zero_outside(product.result.data, product.result.pitch * product.dtype.size()) };
    }
    // Bands in order, and where each task's begin.
    let mut bands = Vec::new();
    let mut borders = vec![0];
    let mut work = 0usize;
    for segment in 0..offsets.segments() {
        let start = offsets.start(segment);
        let length = offsets.range(segment).len();
        let rows = if jagged { length } else { product.rows };
        let terms = if product.jagged_terms { length } else { product.terms };
        for first in (0..rows).step_by(BAND) {
            let height = BAND.min(rows - first);
            bands.push(Band { segment, start, length, head: 0, first, height });
            // Thin products are bound by memory, which the extra rows, columns and terms stand for.
            work +=
                ((height + 8) * product.heads).saturating_mul(product.columns + 8).saturating_mul(terms + 8).min(SHARE);
            if work >= SHARE {
                borders.push(bands.len());
                work = 0;
            }
        }
    }
    borders.push(bands.len());
    op.parallel_for(borders.len() - 1, &|task| {
        let mut gemm = Gemm::default();
        let mut buffer = Vec::new();
        for band in &bands[borders[task]..borders[task + 1]] {
            // SAFETY: the offsets are checked, and bands and heads are disjoint parts of the result.
            (0..product.heads)
                .for_each(|head| unsafe { Band { head, ..*band }.multiply(op, product, &mut gemm, &mut buffer) });
        }
    });
    Ok(())
}
