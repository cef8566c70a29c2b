//! A task takes a tile of the result. It decodes both operands to `f32`, a slice of the sum at a time, for `gemm`.

use super::layout::{Grouping, Layout, Operand, Scaling};
use super::{W, Work, X};
use crate::formats::{Kind, from_table, micro_index};
use fbgemm_core::{Context, DType, Result};
use fbgemm_segments::Operator;
use fbgemm_segments::check::{Violation, within};
use fbgemm_simd::gemm::{Gemm, Matrix};
use fbgemm_simd::{narrow, widen};
use std::ops::Range;

/// The most rows and features of a tile, and places of a slice.
const ROWS: usize = 256;
const FEATURES: usize = 128;
const SLICE: usize = 512;

/// One group's share, and where its micro scales of `x` and `w` begin.
struct Part {
    group: usize,
    rows: Range<usize>,
    places: Range<usize>,
    micro: [usize; 2],
}

/// Every group's share, once all are known to lie inside the operands.
fn parts(work: &Work<'_>) -> Result<Vec<Part>> {
    let Layout { x, w, grouping, depth, .. } = work.layout;
    let mut start = 0;
    let mut padded = 0;
    let part = |group: usize| {
        let mut rows = 0..x.lines;
        let mut places = 0..depth;
        if let Some(sizes) = &work.sizes {
            let cut = if grouping == Grouping::Deep { &mut places } else { &mut rows };
            let low = if work.layout.ends == 1 { start } else { 0 };
            let size = within(sizes.name(), group, sizes.host()?.get(group), low, low + cut.end - start)? - low;
            *cut = start..start + size;
            start = if grouping == Grouping::Padded { 0 } else { cut.end };
        }
        let blocks = |of: &Operand| places.len().div_ceil(of.block_places).next_multiple_of(4);
        let mut micro = [x, w].map(|of| group * of.scales.group);
        if grouping == Grouping::Deep {
            micro = [x, w].map(|of| padded * of.lines.next_multiple_of(128));
            padded += blocks(&x);
        } else if grouping == Grouping::Stacked {
            if let Some(starts) = &work.scale_rows {
                padded = within(starts.name(), group, starts.host()?.get(group), 0, x.scale_count)?;
            }
            micro[0] = padded.saturating_mul(blocks(&x));
            padded += rows.len().next_multiple_of(128);
        }
        for (name, of, first, lines) in [(X[2], x, micro[0], rows.len()), (W[2], w, micro[1], w.lines)] {
            let size = lines.next_multiple_of(128) * blocks(&of);
            if of.scaling == Scaling::Micro && size > 0 && first.saturating_add(size) > of.scale_count {
                return Err(Violation::Rows.error(name, 0, first.saturating_add(size) as i64, of.scale_count as i64));
            }
        }
        Ok(Part { group, rows, places, micro })
    };
    (0..work.layout.groups).map(part).collect()
}

/// The elements of a line from `first` on, with the scales that change along it. `side` is 0 for `x`.
///
/// # Safety
/// The line and the places must be the part's.
unsafe fn decode(context: &Context, of: &Operand, part: &Part, side: usize, line: usize, first: usize, to: &mut [f32]) {
    let codes = of.codes;
    let kind = of.codes.kind;
    let group = part.group;
    // SAFETY: the caller's promise, and the operand's checks.
    unsafe {
        let start = codes.data.add(codes.index(group, line, 0) * kind.size());
        let nibble = |place: usize| {
            let (byte, half) = match kind {
                Kind::E2M1 | Kind::Int4 => (start.add(place / 2 * codes.place), place % 2),
                _ => {
                    let at = kind.shuffled_index(of.lines, line, place);
                    (codes.data.add(group * codes.group + at / 2), at % 2)
                }
            };
            byte.read() >> (4 * half) & 15
        };
        let values = kind.values();
        let each = to.iter_mut().zip(first..);
        match kind.float() {
            Some(dtype) if codes.place == 1 => widen(context, dtype, start.add(2 * first), to),
            Some(_) => each.for_each(|(to, place)| *to = kind.read(start, place * codes.place)),
            None if kind.packing() == 2 => each.for_each(|(to, place)| *to = values[usize::from(nibble(place))]),
            None => each.for_each(|(to, place)| *to = values[usize::from(start.add(place * codes.place).read())]),
        }
        let mut place = first - part.places.start;
        let mut rest = to;
        while of.scaling != Scaling::None && !rest.is_empty() {
            let block = place / of.block_places;
            let scales = of.scales;
            let run;
            (run, rest) = rest.split_at_mut(rest.len().min((block + 1) * of.block_places - place));
            place += run.len();
            let within = line - if side == 0 { part.rows.start } else { 0 };
            let at = match of.scaling {
                Scaling::BlocksByGroup => part.rows.start * scales.line + block * part.rows.len() + within,
                Scaling::Micro => {
                    part.micro[side] + micro_index(within, block, part.places.len().div_ceil(of.block_places))
                }
                _ => scales.index(group, line / of.block_lines, block),
            };
            if of.scaling == Scaling::Tables {
                let table = scales.data.cast::<[u8; 8]>().add(at).read();
                run.iter_mut().for_each(|value| *value = from_table(table, *value as i8 as u8 & 15));
            } else {
                let scale = scales.kind.read(scales.data, at);
                let zero = of.zeros.get(group, line, block, 0.0);
                run.iter_mut().for_each(|value| *value = *value * scale + zero);
            }
        }
    }
}

/// The address of an element of a group's result.
fn output(p: &Layout, group: usize, row: usize, feature: usize) -> *mut u8 {
    let matrix = if p.grouping == Grouping::Stacked { 0 } else { group };
    p.out.wrapping_add(((matrix * p.x.lines + row) * p.w.lines + feature) * p.out_kind.size())
}

/// # Safety
/// The rows and features must be the part's, and nothing else may be using them in the result.
unsafe fn multiply(context: &Context, p: &Layout, part: &Part, rows: Range<usize>, features: Range<usize>) {
    let height = rows.len();
    let width = features.len();
    let group = part.group;
    let slice = SLICE.min(part.places.len());
    let [mut sums, mut x, mut w, mut before] =
        [height * width, height * slice, width * slice, width].map(|len| vec![0.0; len]);
    let dtype = p.out_kind.float().unwrap_or(DType::F32);
    // SAFETY: the caller's promise, and the buffers have these extents.
    unsafe {
        for first in part.places.clone().step_by(SLICE) {
            let count = slice.min(part.places.end - first);
            for (side, (of, lines, buffer)) in
                [(&p.x, &rows, &mut x), (&p.w, &features, &mut w)].into_iter().enumerate()
            {
                let each = lines.clone().zip(buffer.chunks_mut(count));
                each.for_each(|(line, to)| decode(context, of, part, side, line, first, to));
            }
            let a = Matrix::row_major(x.as_ptr().cast(), DType::F32, height, count, count);
            let b = Matrix::row_major(w.as_ptr().cast(), DType::F32, width, count, count).transposed();
            let c = Matrix::row_major(sums.as_mut_ptr().cast(), DType::F32, height, width, width);
            Gemm::default().multiply(context, a, b, c, true);
        }
        let overall = p.overall.get(group, 0, 0, 1.0);
        let terms = |line| (p.w.outer.get(group, line, 0, 1.0) * overall * p.factor, p.bias.get(group, line, 0, 0.0));
        let terms: Vec<_> = features.clone().map(terms).collect();
        for (row, sums) in rows.zip(sums.chunks_mut(width)) {
            let of_row = p.x.outer.get(group, row, 0, 1.0);
            let to = output(p, group, row, features.start);
            if p.adds == 1 {
                widen(context, dtype, to, &mut before);
            }
            for ((sum, (scale, bias)), before) in sums.iter_mut().zip(&terms).zip(&before) {
                *sum = *sum * of_row * scale + bias + before;
            }
            narrow(context, sums, dtype, to);
        }
    }
}

/// # Safety
/// The layout must describe live memory on the CPU, and a result that nothing else uses.
pub(super) unsafe fn run(op: &Operator<'_>, work: &mut Work<'_>) -> Result<()> {
    let p = &work.layout;
    let parts = parts(work)?;
    for matrix in (0..p.matrices()).filter(|_| p.adds == 0) {
        let last = if p.grouping == Grouping::Stacked { parts.last() } else { parts.get(matrix) };
        let used = last.map_or(0, |part| part.rows.end);
        // SAFETY: these are the matrix's last rows.
        unsafe { output(p, matrix, used, 0).write_bytes(0, (p.x.lines - used) * p.w.lines * p.out_kind.size()) };
    }
    let bands: Vec<_> =
        parts.iter().flat_map(|part| part.rows.clone().step_by(ROWS).map(move |row| (part, row))).collect();
    let across = p.w.lines.div_ceil(FEATURES);
    op.parallel_for(bands.len() * across, &|task| {
        let (part, row) = bands[task / across];
        let feature = task % across * FEATURES;
        // SAFETY: the parts are checked, and each task has its own tile.
        unsafe {
            multiply(op, p, part, row..part.rows.end.min(row + ROWS), feature..p.w.lines.min(feature + FEATURES))
        };
    });
    Ok(())
}
