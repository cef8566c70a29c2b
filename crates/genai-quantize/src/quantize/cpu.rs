//! A task takes whole rows, each through a buffer of `f32`.

use super::plan::{Pass, QuantizePlan, ScaleLayout};
use super::rule::{Scaler, ValueRange, round_stochastically};
use super::source::{Input, Prologue};
use super::stacked::Stack;
use fbgemm_core::internal::random::mix;
use fbgemm_core::{Context, DType, Result};
use fbgemm_segments::check::{index, within};
use fbgemm_segments::{Ints, Operator};
use fbgemm_simd::{narrow, widen};
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};

const ELEMENTS_PER_TASK: usize = 1 << 15;

/// # Safety
/// The input must be live on the CPU and have this row, and both buffers must have its width.
unsafe fn read_row(
    context: &Context,
    input: &Input<'_>,
    row: usize,
    values: &mut [f32],
    gate: &mut [f32],
) -> Result<()> {
    let rows = &input.rows;
    if let Some(valid) = &input.valid
        && (row % rows.rows_per_count) as i64 >= valid.host()?.get(row / rows.rows_per_count)
    {
        values.fill(0.0);
        return Ok(());
    }
    let dtype = rows.element_type.float().unwrap_or(DType::F32);
    // SAFETY: the caller's promise, and the gathered indices are checked.
    unsafe {
        let Some(gather) = &input.gather else {
            widen(context, dtype, rows.values.add(row * rows.pitch * dtype.size()), values);
            if rows.prologue.has_gate() {
                widen(context, dtype, rows.factors.add(row * rows.factor_row_stride * dtype.size()), gate);
            }
            if rows.prologue == Prologue::SiluMul {
                values.iter_mut().zip(gate).for_each(|(value, gate)| *value = *value / (1.0 + (-*value).exp()) * *gate);
            }
            return Ok(());
        };
        let token = index(gather.tokens.name(), row, gather.tokens.host()?.get(row), rows.tokens)?;
        let expert = index(gather.experts.name(), row, gather.experts.host()?.get(row), rows.experts)?;
        let score =
            rows.factor_type.read(rows.factors, token * rows.factor_row_stride + expert * rows.factor_column_stride);
        widen(context, dtype, rows.values.add(token * rows.pitch * dtype.size()), values);
        values.iter_mut().for_each(|value| *value *= score);
    }
    Ok(())
}

/// Divides each block of `columns` by its root mean square, and multiplies by the weights.
fn normalize(values: &mut [f32], weights: &[f32], columns: usize, epsilon: f32) {
    for (block, weights) in values.chunks_mut(columns).zip(weights.chunks(columns)) {
        let squares: f32 = block.iter().map(|value| value * value).sum();
        let factor = 1.0 / (squares / columns as f32 + epsilon).sqrt();
        block.iter_mut().zip(weights).for_each(|(value, weight)| *value = *value * factor * weight);
    }
}

/// Stores scaled values from element `first` on.
///
/// # Safety
/// The codes must have these elements, and nothing else may be using them.
unsafe fn store_codes(context: &Context, plan: &QuantizePlan, first: usize, values: &mut [f32]) {
    let encode = plan.code_type.encoder();
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(dtype) = plan.stored_type.float() {
            return narrow(context, values, dtype, plan.codes.add(first * dtype.size()));
        }
        if let Some(&seed) = plan.seed.as_ref() {
            let each = values.iter_mut().zip(first as u64..);
            each.for_each(|(value, at)| *value = round_stochastically(plan.code_type, *value, mix(seed, at)));
        }
        if plan.stored_type.packing() == 2 {
            let pairs = values.chunks_exact(2).zip(first / 2..);
            pairs.for_each(|(pair, at)| plan.codes.add(at).write(encode(pair[0]) | encode(pair[1]) << 4));
        } else {
            values.iter().zip(first..).for_each(|(&value, at)| plan.codes.add(at).write(encode(value)));
        }
    }
}

/// The first row of each group, then that of the rows which no group has, and then the number of rows.
fn group_starts(sizes: Option<&Ints<'_>>, rows: usize) -> Result<Vec<usize>> {
    let mut starts = vec![0];
    if let Some(sizes) = sizes {
        for group in 0..sizes.len() {
            let size = within(sizes.name(), group, sizes.host()?.get(group), 0, rows - starts[group])?;
            starts.push(starts[group] + size);
        }
    }
    starts.push(rows);
    Ok(starts)
}

/// What the chunks of a row share.
#[derive(Clone, Copy)]
struct Row {
    index: usize,
    /// The number that the scale rule is given.
    given: f32,
    /// Its row among the swizzled scales of a stack.
    stacked_at: Option<usize>,
}

impl Row {
    /// # Safety
    /// As for `run`.
    unsafe fn new(plan: &QuantizePlan, stack: Option<&Stack<'_>>, index: usize) -> Result<Self> {
        // SAFETY: the pointer is null, or has one number, or has one for each group of the stack.
        let given = |at: usize| if plan.given.is_null() { 1.0 } else { unsafe { plan.given.add(at).read() } };
        let Some(stack) = stack else { return Ok(Self { index, given: given(0), stacked_at: None }) };
        let group = stack.group_of(index)?;
        let is_swizzled = plan.scale_layout == ScaleLayout::Swizzled;
        let stacked_at = is_swizzled.then(|| stack.scale_row(group, index)).transpose()?;
        Ok(Self { index, given: stack.global_index(group).map_or(0.0, given), stacked_at })
    }
}

/// Does the plan's pass over the chunk that begins at this row and column. That scales it, unless it finds the amax.
///
/// # Safety
/// As for `run`, and no other task may have this row.
unsafe fn scale_chunk(plan: &QuantizePlan, group_starts: &[usize], row: Row, column: usize, chunk: &mut [f32]) {
    let Row { index: row, given, stacked_at } = row;
    let block_row = row / plan.block_rows;
    let block_column = column / plan.block_columns;
    // SAFETY: a plan of two passes has an amax for each block, which tasks reach only through atomics.
    let amax = || unsafe { AtomicU32::from_ptr(plan.amax.add(block_row * plan.blocks_per_row + block_column)) };
    let range = match plan.pass {
        Pass::UseAmax => ValueRange { low: 0.0, high: f32::from_bits(amax().load(Ordering::Relaxed)) },
        _ => ValueRange::of(chunk),
    };
    if plan.pass == Pass::FindAmax {
        amax().fetch_max(range.amax().abs().to_bits(), Ordering::Relaxed);
        return;
    }
    // SAFETY: the caller's promise.
    let scaler = Scaler::new(plan, range, unsafe { plan.read_upper_bound() }, given);
    if let Some(scale_row) = stacked_at {
        // SAFETY: the row is checked to be among the scales, which are bytes. The caller's lists may give it to several
        // tasks, so all of them write atomically.
        let scale = unsafe { AtomicU8::from_ptr(plan.scales.add(plan.scale_index(scale_row, block_column))) };
        scale.store(plan.scale_type.encoder()(scaler.scale), Ordering::Relaxed);
    } else if !plan.scales.is_null()
        && row == block_row * plan.block_rows
        && column == block_column * plan.block_columns
    {
        let at = if plan.scale_layout == ScaleLayout::ByGroup {
            let next_group = group_starts.partition_point(|&start| start <= row);
            let first = group_starts[next_group - 1];
            let size = group_starts[next_group] - first;
            first * plan.blocks_per_row + block_column * size + row - first
        } else {
            plan.scale_index(block_row, block_column)
        };
        // SAFETY: there is a scale for each block, and only the block's first chunk writes it.
        unsafe {
            plan.scale_type.write(plan.scales, at, scaler.scale);
            if !plan.zeros.is_null() {
                plan.zeros.add(at).write(scaler.zero);
            }
        }
    }
    chunk.iter_mut().for_each(|value| *value = scaler.apply(*value));
    if plan.stored_type.float().is_some() {
        let encode = plan.code_type.encoder();
        let decode = plan.code_type.values();
        chunk.iter_mut().for_each(|value| *value = decode[usize::from(encode(*value))] * scaler.step());
    }
}

/// # Safety
/// The input and the plan must describe live memory on the CPU, and results that nothing else uses.
pub(super) unsafe fn run(
    op: &Operator<'_>,
    input: &Input<'_>,
    plan: &QuantizePlan,
    sizes: Option<&Ints<'_>>,
    stack: Option<&Stack<'_>>,
) -> Result<()> {
    let width = input.rows.width;
    let group_starts = group_starts(sizes, input.rows.count)?;
    // Floats are only converted.
    let scaled_chunks = if plan.code_type.float().is_some() { 0 } else { plan.chunks_per_row };
    // SAFETY: the caller's promise. A task writes its own rows' codes, and the scales of the blocks that begin there.
    op.try_ranges(input.rows.count, ELEMENTS_PER_TASK.div_ceil(width.max(1)), &|rows| unsafe {
        let mut values = vec![0.0; width];
        let mut gate = vec![0.0; width];
        for row in rows {
            read_row(op, input, row, &mut values, &mut gate)?;
            if input.rows.prologue == Prologue::RmsNorm {
                normalize(&mut values, &gate, plan.block_columns, input.rows.epsilon);
            }
            let shared = Row::new(plan, stack, row)?;
            for (index, chunk) in values.chunks_mut(plan.chunk_length).take(scaled_chunks).enumerate() {
                scale_chunk(plan, &group_starts, shared, index * plan.chunk_length, chunk);
            }
            if plan.pass != Pass::FindAmax && !plan.codes.is_null() {
                store_codes(op, plan, row * width, &mut values);
            }
        }
        Ok(())
    })
}
