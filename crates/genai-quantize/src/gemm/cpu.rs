//! A task takes a tile of the output. It decodes both operands to `f32`, a K-tile at a time, and multiplies those.

use super::problem::{Grouping, Operand, Problem, Scaling};
use super::{CheckedGemm, W_NAMES, X_NAMES};
use crate::formats::{from_table, micro_index};
use fbgemm_core::{Context, DType, Result};
use fbgemm_segments::Operator;
use fbgemm_segments::check::{Violation, within};
use fbgemm_simd::gemm::{Gemm, Matrix};
use fbgemm_simd::{narrow, widen};
use std::ops::Range;

const TILE_M: usize = 256;
const TILE_N: usize = 128;
const TILE_K: usize = 512;

/// One group's part of an operand.
struct GroupOperand<'a> {
    operand: &'a Operand,
    group: usize,
    rows: Range<usize>,
    k: Range<usize>,
    first_micro_scale: usize,
}

struct Group<'a> {
    x: GroupOperand<'a>,
    w: GroupOperand<'a>,
}

/// Every group, once all are known to lie inside the operands.
fn groups<'a>(gemm: &'a CheckedGemm<'_>) -> Result<Vec<Group<'a>>> {
    let problem = &gemm.problem;
    let mut groups = Vec::with_capacity(problem.groups);
    let mut start = 0;
    // The rows, or blocks along K, that earlier groups have among the padded micro scales.
    let mut padded_before = 0;
    for group in 0..problem.groups {
        let mut m = 0..problem.x.rows;
        let mut k = 0..problem.k;
        if let Some(sizes) = &gemm.sizes {
            let grouped = if problem.grouping == Grouping::AlongK { &mut k } else { &mut m };
            let low = if problem.sizes_are_ends == 1 { start } else { 0 };
            let size = within(sizes.name(), group, sizes.host()?.get(group), low, low + grouped.end - start)? - low;
            *grouped = start..start + size;
            start = if problem.grouping == Grouping::Padded { 0 } else { grouped.end };
        }
        let part = |operand: &'a Operand, rows| {
            let first_micro_scale = group * operand.scales.strides.group;
            GroupOperand { operand, group, rows, k: k.clone(), first_micro_scale }
        };
        let mut x = part(&problem.x, m);
        let mut w = part(&problem.w, 0..problem.w.rows);
        if problem.grouping == Grouping::AlongK {
            x.first_micro_scale = padded_before * x.padded_rows();
            w.first_micro_scale = padded_before * w.padded_rows();
            padded_before += x.padded_blocks();
        } else if problem.grouping == Grouping::AlongM {
            if let Some(starts) = &gemm.scale_rows {
                padded_before = within(starts.name(), group, starts.host()?.get(group), 0, problem.x.scale_count)?;
            }
            x.first_micro_scale = padded_before.saturating_mul(x.padded_blocks());
            padded_before += x.padded_rows();
        }
        x.check_micro_scales(X_NAMES.scales)?;
        w.check_micro_scales(W_NAMES.scales)?;
        groups.push(Group { x, w });
    }
    Ok(groups)
}

impl GroupOperand<'_> {
    /// The rows of its matrix of micro scales.
    fn padded_rows(&self) -> usize {
        self.rows.len().next_multiple_of(128)
    }

    /// The columns of that matrix.
    fn padded_blocks(&self) -> usize {
        self.k.len().div_ceil(self.operand.block_k).next_multiple_of(4)
    }

    fn check_micro_scales(&self, name: &'static str) -> Result<()> {
        let count = self.padded_rows() * self.padded_blocks();
        let end = self.first_micro_scale.saturating_add(count);
        if self.operand.scaling == Scaling::Micro && count > 0 && end > self.operand.scale_count {
            return Err(Violation::Rows.error(name, 0, end as i64, self.operand.scale_count as i64));
        }
        Ok(())
    }

    /// Fills `buffer` with these rows and this range of K, scaled by all that changes along K.
    ///
    /// # Safety
    /// The rows and the range must be the group's, and `buffer` must have room for them.
    unsafe fn decode(&self, context: &Context, rows: Range<usize>, k: Range<usize>, buffer: &mut [f32]) -> Matrix {
        for (row, values) in rows.clone().zip(buffer.chunks_mut(k.len())) {
            // SAFETY: the caller's promise.
            unsafe {
                self.read_codes(context, row, k.start, values);
                if self.operand.scaling != Scaling::None {
                    self.apply_scales(row, k.start, values);
                }
            }
        }
        Matrix::row_major(buffer.as_ptr().cast(), DType::F32, rows.len(), k.len(), k.len())
    }

    /// # Safety
    /// The group must have this row, and as many elements from `first_k` on as `values` has.
    unsafe fn read_codes(&self, context: &Context, row: usize, first_k: usize, values: &mut [f32]) {
        let codes = self.operand.codes;
        let element_type = codes.element_type;
        let k_stride = codes.strides.k;
        let decoded = element_type.values();
        // SAFETY: the caller's promise, and the operand's checks.
        unsafe {
            let start = codes.data.add(codes.index(self.group, row, 0) * element_type.size());
            let nibble = |k: usize| {
                if element_type.is_shuffled() {
                    let at = element_type.shuffled_index(self.operand.rows, row, k);
                    codes.data.add(self.group * codes.strides.group + at / 2).read() >> (at % 2 * 4) & 15
                } else {
                    start.add(k / 2 * k_stride).read() >> (k % 2 * 4) & 15
                }
            };
            let each = values.iter_mut().zip(first_k..);
            match element_type.float() {
                Some(dtype) if k_stride == 1 => widen(context, dtype, start.add(2 * first_k), values),
                Some(_) => each.for_each(|(value, k)| *value = element_type.read(start, k * k_stride)),
                None if element_type.packing() == 2 => {
                    each.for_each(|(value, k)| *value = decoded[usize::from(nibble(k))]);
                }
                None => each.for_each(|(value, k)| *value = decoded[usize::from(start.add(k * k_stride).read())]),
            }
        }
    }

    /// # Safety
    /// As for `read_codes`, and the operand must have scales.
    unsafe fn apply_scales(&self, row: usize, first_k: usize, values: &mut [f32]) {
        let Operand { scales, zeros, block_k, scaling, .. } = *self.operand;
        let row_in_group = row - self.rows.start;
        let mut k = first_k - self.k.start;
        let mut rest = values;
        while !rest.is_empty() {
            let block = k / block_k;
            let (in_block, later) = rest.split_at_mut(rest.len().min((block + 1) * block_k - k));
            rest = later;
            k += in_block.len();
            let at = match scaling {
                Scaling::BlocksByGroup => self.rows.start * scales.strides.row + block * self.rows.len() + row_in_group,
                Scaling::Micro => {
                    self.first_micro_scale + micro_index(row_in_group, block, self.k.len().div_ceil(block_k))
                }
                _ => scales.index(self.group, row / self.operand.block_rows, block),
            };
            // SAFETY: the caller's promise, and the operand's checks found a scale for each block.
            unsafe {
                if scaling == Scaling::Tables {
                    let table = scales.data.cast::<[u8; 8]>().add(at).read();
                    in_block.iter_mut().for_each(|value| *value = from_table(table, *value as i8 as u8 & 15));
                } else {
                    let scale = scales.element_type.read(scales.data, at);
                    let zero = zeros.get(self.group, row, block, 0.0);
                    in_block.iter_mut().for_each(|value| *value = *value * scale + zero);
                }
            }
        }
    }
}

/// The address of an element of a group's output.
fn output(problem: &Problem, group: usize, m: usize, n: usize) -> *mut u8 {
    let matrix = if problem.grouping == Grouping::AlongM { 0 } else { group };
    problem.out.wrapping_add(((matrix * problem.x.rows + m) * problem.w.rows + n) * problem.out_type.size())
}

/// # Safety
/// The tile must be the group's, and nothing else may be using it in the output.
unsafe fn multiply_tile(context: &Context, problem: &Problem, group: &Group<'_>, m: Range<usize>, n: Range<usize>) {
    let group_k = group.x.k.clone();
    let tile_k = TILE_K.min(group_k.len());
    let mut accumulators = vec![0.0f32; m.len() * n.len()];
    let mut x_tile = vec![0.0; m.len() * tile_k];
    let mut w_tile = vec![0.0; n.len() * tile_k];
    let c = Matrix::row_major(accumulators.as_mut_ptr().cast(), DType::F32, m.len(), n.len(), n.len());
    // SAFETY: the caller's promise, and the buffers have these extents.
    unsafe {
        for first_k in group_k.clone().step_by(TILE_K) {
            let k = first_k..group_k.end.min(first_k + TILE_K);
            let x = group.x.decode(context, m.clone(), k.clone(), &mut x_tile);
            let w = group.w.decode(context, n.clone(), k, &mut w_tile);
            Gemm::default().multiply(context, x, w.transposed(), c, true);
        }
        epilogue(context, problem, group.x.group, m, n, &mut accumulators);
    }
}

/// Scales a tile's accumulators, adds the bias, and stores them.
///
/// # Safety
/// As for `multiply_tile`.
unsafe fn epilogue(
    context: &Context,
    problem: &Problem,
    group: usize,
    m: Range<usize>,
    n: Range<usize>,
    accumulators: &mut [f32],
) {
    let dtype = problem.out_type.float().unwrap_or(DType::F32);
    let mut previous = vec![0.0; n.len()];
    // SAFETY: the caller's promise, and each of the scales and the bias is absent or has these rows.
    unsafe {
        let group_scale = problem.group_scales.get(group, 0, 0, 1.0);
        let column_scale = |column| problem.w.row_scales.get(group, column, 0, 1.0) * group_scale * problem.factor;
        let column_scales: Vec<_> = n.clone().map(column_scale).collect();
        let biases: Vec<_> = n.clone().map(|column| problem.bias.get(group, column, 0, 0.0)).collect();
        for (row, values) in m.zip(accumulators.chunks_mut(n.len())) {
            let row_scale = problem.x.row_scales.get(group, row, 0, 1.0);
            let to = output(problem, group, row, n.start);
            if problem.accumulate == 1 {
                widen(context, dtype, to, &mut previous);
            }
            for (((value, scale), bias), previous) in values.iter_mut().zip(&column_scales).zip(&biases).zip(&previous)
            {
                *value = *value * row_scale * scale + bias + previous;
            }
            narrow(context, values, dtype, to);
        }
    }
}

/// # Safety
/// The problem must describe live memory on the CPU, and an output that nothing else uses.
pub(super) unsafe fn run(op: &Operator<'_>, gemm: &CheckedGemm<'_>) -> Result<()> {
    let problem = &gemm.problem;
    let groups = groups(gemm)?;
    if problem.accumulate == 0 {
        for matrix in 0..problem.matrices() {
            let last = if problem.grouping == Grouping::AlongM { groups.last() } else { groups.get(matrix) };
            let used_rows = last.map_or(0, |group| group.x.rows.end);
            let unused_bytes = (problem.x.rows - used_rows) * problem.w.rows * problem.out_type.size();
            // SAFETY: these are the matrix's last rows.
            unsafe { output(problem, matrix, used_rows, 0).write_bytes(0, unused_bytes) };
        }
    }
    let mut m_tiles = Vec::new();
    for group in &groups {
        m_tiles.extend(group.x.rows.clone().step_by(TILE_M).map(|first_m| (group, first_m)));
    }
    let n_tiles = problem.w.rows.div_ceil(TILE_N);
    op.parallel_for(m_tiles.len() * n_tiles, &|task| {
        let (group, first_m) = m_tiles[task / n_tiles];
        let first_n = task % n_tiles * TILE_N;
        let m = first_m..group.x.rows.end.min(first_m + TILE_M);
        let n = first_n..problem.w.rows.min(first_n + TILE_N);
        // SAFETY: the groups are checked, and each task has its own tile.
        unsafe { multiply_tile(op, problem, group, m, n) };
    });
    Ok(())
}
