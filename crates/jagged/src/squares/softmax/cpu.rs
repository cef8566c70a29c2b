//! A task takes a band of a square's rows, or as many of its columns, and works on it in `f32`.

use super::{Axis, Job};
use crate::squares::layout::Square;
use fbgemm_core::Result;
use fbgemm_core::internal::backend::Shared;
use fbgemm_segments::Operator;
use fbgemm_simd::{narrow, widen};

/// Replaces every `step`-th value by its weight, or a weight by its value's gradient.
fn softmax_line(values: &mut [f32], gradient: Option<&[f32]>, step: usize) {
    if let Some(gradient) = gradient {
        let sum: f32 = values.iter().zip(gradient).step_by(step).map(|(y, g)| y * g).sum();
        values.iter_mut().zip(gradient).step_by(step).for_each(|(y, g)| *y *= g - sum);
        return;
    }
    // The lowest finite number, so that minus infinity gives zero.
    let maximum = values.iter().step_by(step).fold(f32::MIN, |maximum, &x| maximum.max(x));
    values.iter_mut().step_by(step).for_each(|x| *x = (*x - maximum).exp());
    let sum: f32 = values.iter().step_by(step).sum();
    values.iter_mut().step_by(step).for_each(|x| *x /= sum);
}

pub(super) fn run(op: &Operator<'_>, job: &Job<'_>) -> Result<()> {
    let dtype = job.values.dtype();
    let result = Shared(job.result.data::<u8>());
    job.squares.for_each_band(op, &|Square { start, side, .. }, lines| {
        if lines.is_empty() {
            return;
        }
        let (first, width) = match job.axis {
            Axis::Rows => (start + lines.start * side, side),
            Axis::Columns => (start + lines.start, lines.len()),
        };
        let byte = |row: usize| (first + row * side) * dtype.size();
        let read = |from: *const u8| {
            let mut band = vec![0.0; lines.len() * side];
            for (row, to) in band.chunks_exact_mut(width).enumerate() {
                // SAFETY: the band lies in a checked square, which both inputs have.
                unsafe { widen(op, dtype, from.add(byte(row)), to) };
            }
            band
        };
        let mut band = read(job.values.as_ptr());
        let gradient = job.gradient.map(|gradient| read(gradient.as_ptr()));
        for line in 0..lines.len() {
            let (range, step) = match job.axis {
                Axis::Rows => (line * side..(line + 1) * side, 1),
                Axis::Columns => (line..band.len(), width),
            };
            softmax_line(&mut band[range.clone()], gradient.as_ref().map(|gradient| &gradient[range]), step);
        }
        for (row, from) in band.chunks_exact(width).enumerate() {
            // SAFETY: the result has that square too, and no other task has these lines of it.
            unsafe { narrow(op, from, dtype, result.at(byte(row))) };
        }
    })
}
