//! A task takes bands of a few hundred rows, and multiplies each on its own thread, a K-tile at a time.

use super::{Bmm, Major, Operand};
use fbgemm_core::{Context, DType, Result};
use fbgemm_segments::Operator;
use fbgemm_simd::gemm::{Gemm, Matrix};
use std::ops::Range;

/// The most rows of a band.
const M_TILE: usize = 256;
const K_TILE: usize = 512;
/// The multiply-adds that a task should have.
const TASK_WORK: usize = 1 << 21;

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
    /// These rows and columns of an operand. The columns of both A and B run along K.
    fn tile(&self, dtype: DType, operand: Operand, rows: Range<usize>, columns: Range<usize>) -> Matrix {
        let first = operand.per_segment.map_or(self.start * operand.pitch, |per_segment| self.segment * per_segment)
            + self.head * operand.per_head;
        let stored = |rows: Range<usize>, columns: Range<usize>| {
            let data = operand.data.wrapping_add((first + rows.start * operand.pitch + columns.start) * dtype.size());
            Matrix::row_major(data, dtype, rows.len(), columns.len(), operand.pitch)
        };
        if operand.major == Major::Mn { stored(columns, rows).transposed() } else { stored(rows, columns) }
    }

    /// # Safety
    /// The band must be of a checked segment, and nothing else may be using its rows of the result.
    unsafe fn multiply(&self, context: &Context, p: &Bmm<'_>, gemm: &mut Gemm, buffer: &mut Vec<f32>) {
        let m = if p.jagged_k { p.m } else { p.m.min(self.length) };
        let k_len = if p.jagged_k { p.k.min(self.length) } else { p.k };
        let live = if k_len == 0 { 0 } else { m.saturating_sub(self.first).min(self.height) };
        let live_rows = self.first..self.first + live;
        let result = self.tile(p.dtype, p.c, live_rows.clone(), 0..p.n);
        let accumulators = result.as_f32(buffer);
        // SAFETY: the caller's promise, and the operands have room for the GEMM's extents.
        unsafe {
            for k in (0..k_len).step_by(K_TILE).take_while(|_| live > 0) {
                let k_tile = k..k_len.min(k + K_TILE);
                let a = self.tile(p.dtype, p.a, live_rows.clone(), k_tile.clone());
                let b = self.tile(p.dtype, p.b, 0..p.n, k_tile).transposed();
                gemm.multiply(context, a, b, accumulators, k > 0);
            }
            accumulators.store(context, result);
            for row in live..self.height {
                result.row(row).write_bytes(0, p.n * p.dtype.size());
            }
        }
    }
}

pub(super) fn run(op: &Operator<'_>, bmm: &Bmm<'_>) -> Result<()> {
    let offsets = bmm.offsets.checked(op)?;
    let jagged = bmm.c.per_segment.is_none();
    if bmm.n == 0 {
        return Ok(());
    }
    if jagged {
        // SAFETY: a jagged result is new, and has the offsets' rows.
        unsafe { offsets.zero_outside(bmm.c.data, bmm.c.pitch * bmm.dtype.size()) };
    }
    // Bands in order, and where each task's begin.
    let mut bands = Vec::new();
    let mut task_starts = vec![0];
    let mut work = 0usize;
    for segment in 0..offsets.segments() {
        let start = offsets.start(segment);
        let length = offsets.range(segment).len();
        let rows = if jagged { length } else { bmm.m };
        let k_len = if bmm.jagged_k { length } else { bmm.k };
        for first in (0..rows).step_by(M_TILE) {
            let height = M_TILE.min(rows - first);
            bands.push(Band { segment, start, length, head: 0, first, height });
            // Thin GEMMs are bound by memory, which the 8 added to M, N and K stands for.
            work += ((height + 8) * bmm.heads).saturating_mul(bmm.n + 8).saturating_mul(k_len + 8).min(TASK_WORK);
            if work >= TASK_WORK {
                task_starts.push(bands.len());
                work = 0;
            }
        }
    }
    task_starts.push(bands.len());
    op.parallel_for(task_starts.len() - 1, &|task| {
        let mut gemm = Gemm::default();
        let mut buffer = Vec::new();
        for band in &bands[task_starts[task]..task_starts[task + 1]] {
            for head in 0..bmm.heads {
                // SAFETY: the offsets are checked, and bands and heads are disjoint parts of the result.
                unsafe { Band { head, ..*band }.multiply(op, bmm, &mut gemm, &mut buffer) };
            }
        }
    });
    Ok(())
}
