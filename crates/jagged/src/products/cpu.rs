//! A task takes bands of a few hundred rows, and hands each to `gemm` on its own thread. That works on `f32`, so
//! narrower types pass through buffers, a slice of the sum at a time.

use super::{Operand, Product};
use fbgemm_core::{Context, DType, Result};
use fbgemm_segments::Operator;
use fbgemm_simd::{Task, Vector, dispatch, load, store};
use gemm_common::Parallelism;

/// The most rows of a band and terms of a slice, and the multiplications that a task should have.
const BAND: usize = 256;
const SLICE: usize = 512;
const SHARE: usize = 1 << 21;

/// Rows of `width` elements, `pitch` elements apart.
#[derive(Clone, Copy)]
struct Block {
    data: *mut u8,
    dtype: DType,
    pitch: usize,
    height: usize,
    width: usize,
}

impl Block {
    /// Room for the same elements as `f32`: the block itself if it has that type, and else the buffer.
    fn as_floats(self, buffer: &mut Vec<f32>) -> Self {
        if self.dtype == DType::F32 {
            return self;
        }
        buffer.resize(buffer.len().max(self.height * self.width), 0.0);
        Self { data: buffer.as_mut_ptr().cast(), dtype: DType::F32, pitch: self.width, ..self }
    }

    /// # Safety
    /// Both blocks must be valid and of one size, and nothing else may be using `to`.
    unsafe fn convert(self, context: &Context, to: Self) {
        if self.dtype != to.dtype {
            dispatch(context, Convert(self, to));
        }
    }
}

/// Only [`Block::convert`] makes one.
struct Convert(Block, Block);

impl Convert {
    #[inline(always)]
    fn run_as<V: Vector>(&self, from: DType, to: DType) {
        for row in 0..self.0.height {
            for column in (0..self.0.width).step_by(V::LANES) {
                let at =
                    |block: Block, dtype: DType| block.data.wrapping_add((row * block.pitch + column) * dtype.size());
                let rest = self.0.width - column;
                // SAFETY: both blocks have this row, and `rest` elements from this column on.
                unsafe { store(load::<V>(from, at(self.0, from), rest), to, at(self.1, to), rest) };
            }
        }
    }
}

impl Task for Convert {
    type Output = ();

    #[inline(always)]
    fn run<V: Vector>(self) {
        match (self.0.dtype, self.1.dtype) {
            (DType::F16, _) => self.run_as::<V>(DType::F16, DType::F32),
            (DType::BF16, _) => self.run_as::<V>(DType::BF16, DType::F32),
            (_, DType::F16) => self.run_as::<V>(DType::F32, DType::F16),
            _ => self.run_as::<V>(DType::F32, DType::BF16),
        }
    }
}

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
    /// `lines` by `places` elements of an operand, from those on. The result's rows are lines.
    fn block(&self, dtype: DType, of: Operand, [line, lines]: [usize; 2], [place, places]: [usize; 2]) -> Block {
        let matrix = of.per_segment.map_or(self.start * of.pitch, |each| self.segment * each) + self.head * of.per_head;
        let (row, height, column, width) =
            if of.across { (place, places, line, lines) } else { (line, lines, place, places) };
        let data = of.data.wrapping_add((matrix + row * of.pitch + column) * dtype.size());
        Block { data, dtype, pitch: of.pitch, height, width }
    }

    /// # Safety
    /// The band must be of a checked segment, and nothing else may be using its rows of the result.
    unsafe fn multiply(&self, context: &Context, p: &Product<'_>, [for_left, for_right, for_sums]: &mut [Vec<f32>; 3]) {
        let (rows, terms) =
            if p.jagged_terms { (p.rows, p.terms.min(self.length)) } else { (p.rows.min(self.length), p.terms) };
        let live = if terms == 0 { 0 } else { rows.saturating_sub(self.first).min(self.height) };
        let result = self.block(p.dtype, p.result, [self.first, live], [0, p.columns]);
        let sums = result.as_floats(for_sums);
        let size = p.dtype.size();
        // The steps from line to line and from place to place.
        let steps =
            |block: Block, of: Operand| if of.across { (1, block.pitch as isize) } else { (block.pitch as isize, 1) };
        // SAFETY: the caller's promise, and the operands have room for the product's extents.
        unsafe {
            for place in (0..terms).step_by(SLICE).take_while(|_| live > 0) {
                let places = SLICE.min(terms - place);
                let left = self.block(p.dtype, p.left, [self.first, live], [place, places]);
                let right = self.block(p.dtype, p.right, [0, p.columns], [place, places]);
                let a = left.as_floats(for_left);
                let b = right.as_floats(for_right);
                left.convert(context, a);
                right.convert(context, b);
                let (a_line, a_place) = steps(a, p.left);
                let (b_line, b_place) = steps(b, p.right);
                // It is fastest on results that lie by columns, so it gets the transpose of everything.
                #[rustfmt::skip]
                gemm_f32::gemm::f32::get_gemm_fn()(
                    p.columns, live, places,
                    sums.data.cast(), sums.pitch as isize, 1, place > 0,
                    b.data.cast(), b_place, b_line,
                    a.data.cast(), a_line, a_place,
                    1.0, 1.0, false, false, false, Parallelism::None,
                );
            }
            sums.convert(context, result);
            (live..self.height)
                .for_each(|row| result.data.add(row * result.pitch * size).write_bytes(0, p.columns * size));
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
        let mut buffers = Default::default();
        for band in &bands[borders[task]..borders[task + 1]] {
            // SAFETY: the offsets are checked, and bands and heads are disjoint parts of the result.
            (0..product.heads).for_each(|head| unsafe { Band { head, ..*band }.multiply(op, product, &mut buffers) });
        }
    });
    Ok(())
}
