//! A task takes whole rows, each through a buffer of `f32`.

use super::layout::{Layout, Order, Pass};
use super::rule::{Scaler, round_at_random};
use super::source::{GATED, Input};
use crate::formats::Kind;
use fbgemm_core::internal::random::mix;
use fbgemm_core::{Context, DType, Result};
use fbgemm_segments::check::{index, within};
use fbgemm_segments::{Ints, Operator};
use fbgemm_simd::{narrow, widen};
use std::sync::atomic::{AtomicU32, Ordering};

/// The elements that a task should have.
const SHARE: usize = 1 << 15;

/// # Safety
/// The input must be live on the CPU and have this row, and both buffers must have its width.
unsafe fn read(context: &Context, input: &Input<'_>, row: usize, values: &mut [f32], gate: &mut [f32]) -> Result<()> {
    let rows = &input.rows;
    if let Some(valid) = &input.valid
        && (row % rows.rows_per_count) as i64 >= valid.host()?.get(row / rows.rows_per_count)
    {
        values.fill(0.0);
        return Ok(());
    }
    let dtype = rows.kind.float().unwrap_or(DType::F32);
    // SAFETY: the caller's promise, and the picks are checked.
    unsafe {
        let Some([tokens, experts]) = &input.picks else {
            widen(context, dtype, rows.values.add(row * rows.pitch * dtype.size()), values);
            if rows.step == GATED {
                widen(context, dtype, rows.other.add(row * rows.other_strides[0] * dtype.size()), gate);
                values.iter_mut().zip(gate).for_each(|(value, gate)| *value = *value / (1.0 + (-*value).exp()) * *gate);
            }
            return Ok(());
        };
        let token = index(tokens.name(), row, tokens.host()?.get(row), rows.tokens)?;
        let expert = index(experts.name(), row, experts.host()?.get(row), rows.experts)?;
        let score = rows.other_kind.read(rows.other, token * rows.other_strides[0] + expert * rows.other_strides[1]);
        widen(context, dtype, rows.values.add(token * rows.pitch * dtype.size()), values);
        values.iter_mut().for_each(|value| *value *= score);
    }
    Ok(())
}

/// Stores scaled values from element `at` on.
///
/// # Safety
/// The codes must have these elements, and nothing else may be using them.
unsafe fn store(context: &Context, to: &Layout, at: usize, values: &mut [f32]) {
    let encode = to.code_kind.encoder();
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(dtype) = to.stored_kind.float() {
            return narrow(context, values, dtype, to.codes.add(at * dtype.size()));
        }
        if let Some(&seed) = to.seed.as_ref() {
            let each = values.iter_mut().zip(at as u64..);
            each.for_each(|(value, at)| *value = round_at_random(to.code_kind, *value, mix(seed, at)));
        }
        if to.stored_kind.packing() == 2 {
            let pairs = values.chunks_exact(2).zip(at / 2..);
            pairs.for_each(|(pair, at)| to.codes.add(at).write(encode(pair[0]) | encode(pair[1]) << 4));
        } else {
            values.iter().zip(at..).for_each(|(&value, at)| to.codes.add(at).write(encode(value)));
        }
    }
}

/// # Safety
/// The input and the layout must describe live memory on the CPU, and results that nothing else uses.
pub(super) unsafe fn run(op: &Operator<'_>, input: &Input<'_>, to: &Layout, sizes: Option<&Ints<'_>>) -> Result<()> {
    let rows = input.rows.rows;
    let width = input.rows.width;
    let mut starts = vec![0];
    for (sizes, group) in sizes.into_iter().flat_map(|sizes| (0..sizes.len()).map(move |group| (sizes, group))) {
        starts.push(starts[group] + within(sizes.name(), group, sizes.host()?.get(group), 0, rows - starts[group])?);
    }
    starts.push(rows);
    // SAFETY: the caller's promise. A task writes its own rows' codes, and the scales of the blocks that begin there.
    op.try_ranges(rows, SHARE.div_ceil(width.max(1)), &|range| unsafe {
        let bound = *to.bound.as_ref().unwrap_or(&f32::INFINITY);
        let given = *to.given.as_ref().unwrap_or(&1.0);
        let mut values = vec![0.0; width];
        let mut gate = vec![0.0; width];
        for row in range {
            read(op, input, row, &mut values, &mut gate)?;
            for column in (0..to.stretches).map(|stretch| stretch * to.length).filter(|_| to.code_kind > Kind::BF16) {
                let stretch = &mut values[column..width.min(column + to.length)];
                let down = row / to.block[0];
                let across = column / to.block[1];
                let most = || AtomicU32::from_ptr(to.maxima.add(down * to.across + across));
                let (low, high) = match to.pass {
                    Pass::UseMaxima => (0.0, f32::from_bits(most().load(Ordering::Relaxed))),
                    _ => stretch
                        .iter()
                        .fold((f32::INFINITY, f32::NEG_INFINITY), |(low, high), &v| (low.min(v), high.max(v))),
                };
                if to.pass == Pass::FindMaxima {
                    most().fetch_max(high.max(-low).max(0.0).abs().to_bits(), Ordering::Relaxed);
                    continue;
                }
                let scaler = Scaler::new(to, low, high, bound, given);
                if !to.scales.is_null() && row == down * to.block[0] && column == across * to.block[1] {
                    let group = starts.partition_point(|&start| start <= row);
                    let first = starts[group - 1];
                    let size = starts[group] - starts[group - 1];
                    let by_group = first * to.across + across * size + row - first;
                    let at = if to.order == Order::ByGroup { by_group } else { to.scale_index(down, across) };
                    to.scale_kind.write(to.scales, at, scaler.scale);
                    if !to.zeros.is_null() {
                        to.zeros.add(at).write(scaler.zero);
                    }
                }
                stretch.iter_mut().for_each(|value| *value = scaler.apply(*value));
                if to.stored_kind.float().is_some() {
                    let encode = to.code_kind.encoder();
                    let decode = to.code_kind.values();
                    stretch.iter_mut().for_each(|value| *value = decode[usize::from(encode(*value))] * scaler.step());
                }
            }
            if to.pass != Pass::FindMaxima && !to.codes.is_null() {
                store(op, to, row * width, &mut values);
            }
        }
        Ok(())
    })
}
